"""A block's routed experts, or its shared one, however a checkpoint stacks and transposes them."""

import torch
from torch import Tensor

from launch.weights.families import Fields
from launch.weights.load.files import Checkpoint
from launch.weights.load.matrices import Matrix, Parts, read_matrix
from launch.weights.load.names import Module, Projections
from launch.weights.schemes import Scheme


def _check_same_tensors(experts: dict[int | None, Projections], count: int) -> None:
    """Raises unless there is one stack, or else exactly the experts that the config counts, all alike."""
    some = next(module.name for projections in experts.values() for module in projections.values())
    if None in experts and len(experts) > 1:
        raise ValueError(f"it has both stacked experts and single ones, beside {some}")
    if None not in experts and (odd := set(experts) ^ set(range(count))):
        least = min(expert or 0 for expert in odd)
        state = "has" if least in experts else "lacks"
        raise ValueError(f"the config counts {count} experts, but beside {some} it {state} expert {least}")
    named = {
        expert: {(role, key): name for role, module in own.items() for key, name in module.tensors.items()}
        for expert, own in experts.items()
    }
    wanted = {key: name for names in named.values() for key, name in names.items()}
    for expert, names in named.items():
        if lacking := [name for key, name in wanted.items() if key not in names]:
            raise ValueError(f"expert {expert} has no tensor like {lacking[0]}")


class Source:
    """Gives any expert's matrices, as views of the files where they need no conversion.

    Attributes:
        count: The experts.
        roles: The projections that make up "w13" and "w2", in order.
        stated: The format that the config gives them.
    """

    def __init__(
        self, checkpoint: Checkpoint, experts: dict[int | None, Projections], fields: Fields, scheme: Scheme
    ) -> None:
        self._checkpoint, self._experts, self._packing = checkpoint, experts, scheme.packing
        self.count, hidden, width = fields["experts"], fields["hidden"], fields["intermediate"]
        self._shapes = {
            "gate": (width, hidden),
            "up": (width, hidden),
            "gate_up": (2 * width, hidden),
            "down": (hidden, width),
        }
        _check_same_tensors(experts, self.count)
        first = self._projections(0)
        gated = ["gate_up"] if "gate_up" in first else ["gate", "up"]
        self.roles = {"w13": gated if fields.get("gated", True) else ["up"], "w2": ["down"]}
        wanted = [*self.roles["w13"], "down"]
        found = [role for role, module in first.items() if "data" in module.tensors]
        if not set(wanted) == set(found) == set(first):
            names = ", ".join(name for module in first.values() for name in module.tensors.values())
            raise ValueError(f"an expert must have the weights of {', '.join(wanted)}, but it has {names}")
        if fields.get("layout") == "interleaved" and "gate" in first:
            raise ValueError(f"{first['gate'].name} lies apart, but this model interleaves gate and up")
        self.stated = scheme.fields_of([first["down"].name])
        self._is_transposed = None in experts and self._stacks_are_transposed()

    def _projections(self, expert: int) -> Projections:
        return self._experts.get(None) or self._experts[expert]

    def _stacks_are_transposed(self) -> bool:
        """Returns whether the stacks are `[E, K, rows]`. A fused w13 and w2 are never both square."""
        stacks = {
            role: self._checkpoint.tensor(m.tensors["data"]) for role, m in self._projections(0).items()
        }
        rows = {role: (self._shapes[role][0],) for role in stacks}
        is_upright = all(stack.shape[1:2] == rows[role] for role, stack in stacks.items())
        return not is_upright and all(stack.shape[2:] == rows[role] for role, stack in stacks.items())

    def _of_expert(self, role: str, module: Module, key: str, expert: int) -> Tensor:
        tensor = self._checkpoint.tensor(module.tensors[key])
        if None not in self._experts or tensor.numel() == 1:  # ModelOpt has one scale for a whole stack
            return tensor
        if key == "data" and tensor.dim() == 2 and len(tensor) == self.count * self._shapes["up"][0]:
            matrix = tensor.unflatten(0, (self.count, -1))[expert]  # DBRX's, which are all `[E * I, H]`
            return matrix.T if role == "down" else matrix
        if len(tensor) != self.count:
            raise ValueError(
                f"the config counts {self.count} experts, but {module.tensors[key]} stacks {len(tensor)}"
            )
        return tensor[expert].T if self._is_transposed and tensor.dim() == 3 else tensor[expert]

    def matrix(self, role: str, expert: int) -> Matrix:
        module = self._projections(expert)[role]
        keys = [key for key in module.tensors if key != "input_scale"]
        parts: Parts = {key: self._of_expert(role, module, key, expert) for key in keys}
        return read_matrix(module.name, parts, self._shapes[role], self.stated, self._packing)

    def input_scale(self, matrix: str) -> Tensor:
        """Returns the largest static scale of any expert's input to "w13" or "w2"."""
        modules = [own[role] for own in self._experts.values() for role in self.roles[matrix]]
        names = [module.tensors["input_scale"] for module in modules if "input_scale" in module.tensors]
        if len(names) < len(modules):
            raise ValueError(f"the config has static scales, but {modules[0].name} has no input_scale")
        return torch.stack([self._checkpoint.tensor(name).float().max() for name in names]).max().reshape(1)
