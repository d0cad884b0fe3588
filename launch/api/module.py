"""The layer as an `nn.Module`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from launch.api.experts import Experts, check_values
from launch.api.layer import run_layer
from launch.api.norm import Norm
from launch.api.quantized import Quantized
from launch.api.router import Router
from launch.arguments.checks import expect_integer, expect_type
from launch.arguments.names import SHARED_PREFIX
from launch.arguments.operands import operands_of
from launch.comm.all_to_all import AllToAll
from launch.comm.communicator import Communicator
from launch.ops import all_to_all as exchange
from launch.ops import coverage, flow
from launch.ops.autograd import without_backward
from launch.planning.plan import Plan
from launch.problem.layer import Constraints
from launch.problem.tactic import Tactic
from launch.problem.weights import EXPERT_TENSORS, ExpertOptions

_WEIGHTS, _BIASES = ("w13", "w2"), ("b13", "b2")
_LINEAR = ("router_weight", "router_weight_bias")


def _check_loaded(layer: "MoeLayer", _: object) -> None:
    """Checks the values that `load_state_dict` has brought, as `Experts` would."""
    for prefix, options in layer._expert_options.items():
        check_values(layer._tensors_of(prefix), options)


class MoeLayer(nn.Module):
    """Holds tensors under their fields' names: after `router_` or `shared_`, unless they are of `experts`.

    Nothing is copied. `layer(x)` and `layer(x, logits)` are `fused_moe`, with and without the router's
    `weight`. `layer(x, topk_ids, topk_weights)` is `fused_experts`, which needs no router. A backward pass
    raises.
    """

    w2: Tensor

    def __init__(
        self,
        experts: Experts,
        router: Router | None = None,
        *,
        shared_expert: Experts | None = None,
        shared_gate: Tensor | None = None,
    ) -> None:
        super().__init__()
        self._expert_options: dict[str, ExpertOptions] = {}  # by the prefix of their tensors' names
        self._hold_experts("experts", "", experts)
        if shared_expert is not None:
            self._hold_experts("shared_expert", SHARED_PREFIX, shared_expert)
        if shared_gate is not None:
            self._hold_parameter("shared_gate", shared_gate)
        if router is not None:
            expect_type("router", router, Router)
            self.register_buffer("router_bias", None if router.bias is None else router.bias.detach())
            for name in _LINEAR:
                if name in router._tensors:
                    self._hold_parameter(name, router._tensors[name])
        self._router_options = None if router is None else router._options
        self.register_load_state_dict_post_hook(_check_loaded)

    def _hold_parameter(self, name: str, tensor: Tensor) -> None:
        expect_type(name, tensor, Tensor)
        self.register_parameter(
            name, tensor if isinstance(tensor, nn.Parameter) else nn.Parameter(tensor, False)
        )

    def _hold_experts(self, argument: str, prefix: str, experts: Experts) -> None:
        expect_type(argument, experts, Experts)
        self._expert_options[prefix] = experts._options
        for name, tensor in experts._tensors.items():
            if name in _WEIGHTS + _BIASES:
                self._hold_parameter(prefix + name, tensor)
            elif name == "expert_map" and experts.expert_mask is not None:
                self.register_buffer(prefix + name, tensor.clone())  # `load_state_dict` may write to it
            else:
                self.register_buffer(prefix + name, tensor.detach())

    def _tensors_of(self, prefix: str) -> dict[str, Any]:
        """Returns the tensors of the routed experts, or of the shared one, by their fields' names."""
        held = self._parameters | self._buffers
        return {name: held[prefix + name] for name in EXPERT_TENSORS if prefix + name in held}

    @property
    def experts(self) -> Experts:
        """Returns the tensors that it holds now, for the other calls."""
        return Experts(**self._tensors_of(""), **self._expert_options[""]._asdict())

    @property
    def shared_expert(self) -> Experts | None:
        options = self._expert_options.get(SHARED_PREFIX)
        return None if options is None else Experts(**self._tensors_of(SHARED_PREFIX), **options._asdict())

    @property
    def router(self) -> Router | None:
        if (options := self._router_options) is None:
            return None
        weight, weight_bias = map(self._parameters.get, _LINEAR)
        return Router(
            **options._asdict(), bias=self._buffers["router_bias"], weight=weight, weight_bias=weight_bias
        )

    def forward(
        self,
        x: Tensor | Quantized,
        *routing: Tensor,
        out: Tensor | None = None,
        out_ids: Tensor | None = None,
        out_weights: Tensor | None = None,
        shared: Tensor | None = None,
        num_tokens: Tensor | None = None,
        tactic: Tactic | None = None,
        workspace: Tensor | None = None,
        comm: Communicator | None = None,
        norm: Norm | None = None,
        deterministic: bool = True,
        batch_invariant: bool = False,
        expert_load: Tensor | None = None,
        all_to_all: AllToAll | None = None,
    ) -> Any:
        """Runs the layer. The keywords are those of `fused_moe` and `fused_experts`."""
        tensors: dict[str, Any] = {
            **self._parameters,
            **self._buffers,
            "out": out,
            "shared": shared,
            "num_tokens": num_tokens,
            "workspace": workspace,
            "expert_load": expert_load,
        }
        bias = tensors.pop("router_bias", None)
        router = self._router_options if len(routing) < 2 else None
        if router is not None:
            logits = routing[0] if routing else None
            tensors.update(logits=logits, bias=bias, out_ids=out_ids, out_weights=out_weights)
        elif len(routing) == 2 and out_ids is None and out_weights is None:
            tensors["topk_ids"], tensors["topk_weights"] = routing
        else:
            raise TypeError(
                "pass topk_ids and topk_weights; logits, out_ids and out_weights need a layer with a router"
            )
        constraints = Constraints(tactic, deterministic, batch_invariant)
        options = self._expert_options
        result = run_layer(
            x, tensors, options[""], router, constraints, comm, norm, options.get(SHARED_PREFIX), all_to_all
        )
        if norm is None:
            return without_backward(result, x, *tensors.values())
        sources = [x, *tensors.values(), *norm._tensors.values()]
        rows = [None if part is None else without_backward(part, *sources) for part in result[:2]]
        return result._replace(out=rows[0], residual=rows[1])

    def warm_up(self, max_tokens: int, x: Tensor | Quantized, *routing: Tensor, **keywords: Any) -> None:
        """Compiles and loads every kernel that such a call needs, with 1 to `max_tokens` tokens.

        The other arguments are those of a call, with any number of tokens. Nothing is launched or written.
        With `all_to_all`, every rank calls this, since it also exchanges their expert maps.
        """
        expect_integer("max_tokens", max_tokens, 1)
        gpu = flow.gpu_of(operands_of({"w2": self.w2}))
        problems = flow.rehearse(gpu, lambda: self.forward(x, *routing, **keywords)).problems
        if all_to_all := keywords.get("all_to_all"):
            plans = exchange.warm_up(gpu, problems, max_tokens, self._tensors_of(""), all_to_all)
        else:
            plans = list(coverage.plans(gpu, problems[0], max_tokens))
        largest = max(plans, key=Plan.scratch_bytes)
        flow.check_workspace(largest, operands_of({"workspace": keywords.get("workspace")}))
        flow.load([launch.spec for plan in plans for launch in plan.launches], self.w2.device)

    def extra_repr(self) -> str:
        routing = f", top_k={self._router_options.top_k}" if self._router_options else ""
        shapes = ", ".join(f"{name}={list(getattr(self, name).shape)}" for name in _WEIGHTS)
        shared = ", with a shared expert" if SHARED_PREFIX in self._expert_options else ""
        return f"{shapes}, {self._expert_options[''].quant or self.w2.dtype}{routing}{shared}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "MoeLayer":
        """Moves every tensor, but does not cast codes, scales, the router's bias or its fp32 weights."""
        quantized = [prefix for prefix, options in self._expert_options.items() if options.quant]
        codes = [self._parameters[prefix + name] for prefix in quantized for name in _WEIGHTS]
        linear = [
            tensor
            for tensor in map(self._parameters.get, _LINEAR)
            if tensor is not None and tensor.dtype == torch.float32
        ]
        exact = {id(tensor) for tensor in [*codes, *linear, *self._buffers.values()]}

        def convert(tensor: Tensor) -> Tensor:
            if id(tensor) in exact and (probe := fn(tensor.new_empty(0))).dtype != tensor.dtype:
                return tensor.to(probe.device)
            return fn(tensor)

        return super()._apply(convert, recurse)
