"""The layer as an `nn.Module`."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from launch.api.experts import Experts, check_values
from launch.api.layer import run_layer
from launch.api.norm import Norm
from launch.api.quantized import Quantized
from launch.api.router import Router
from launch.arguments.checks import expect_integer, expect_type
from launch.arguments.operands import operands_of
from launch.comm.communicator import Communicator
from launch.ops import coverage, flow
from launch.ops.autograd import without_backward
from launch.planning.plan import Plan
from launch.problem.layer import Constraints
from launch.problem.tactic import Tactic

_WEIGHTS, _BIASES = ("w13", "w2"), ("b13", "b2")


def _check_loaded(layer: "MoeLayer", _: object) -> None:
    """Checks the values that `load_state_dict` has brought, as `Experts` would."""
    check_values(layer._parameters | layer._buffers, layer._expert_options)


class MoeLayer(nn.Module):
    """Holds the tensors of `experts` under their fields' names, and the router's as `router_bias`.

    Nothing is copied. `layer(x, logits)` is `fused_moe`, and `layer(x, topk_ids, topk_weights)` is
    `fused_experts`, which needs no router. A backward pass raises.
    """

    w2: Tensor

    def __init__(self, experts: Experts, router: Router | None = None) -> None:
        super().__init__()
        expect_type("experts", experts, Experts)
        for name, tensor in experts._tensors.items():
            if name == "expert_map" and experts.expert_mask is not None:
                self.register_buffer(name, tensor.clone())  # `load_state_dict` may write to it
            elif name not in _WEIGHTS + _BIASES:
                self.register_buffer(name, tensor.detach())
            else:
                parameter = tensor if isinstance(tensor, nn.Parameter) else nn.Parameter(tensor, False)
                self.register_parameter(name, parameter)
        if router is not None:
            expect_type("router", router, Router)
            self.register_buffer("router_bias", None if router.bias is None else router.bias.detach())
        self._expert_options = experts._options
        self._router_options = None if router is None else router._options
        self.register_load_state_dict_post_hook(_check_loaded)

    @property
    def experts(self) -> Experts:
        """Returns the tensors that it holds now, for the other calls."""
        tensors: dict[str, Any] = self._parameters | self._buffers
        tensors.pop("router_bias", None)
        return Experts(**tensors, **self._expert_options._asdict())

    @property
    def router(self) -> Router | None:
        options = self._router_options
        return None if options is None else Router(**options._asdict(), bias=self._buffers["router_bias"])

    def forward(
        self,
        x: Tensor | Quantized,
        *routing: Tensor,
        out: Tensor | None = None,
        out_ids: Tensor | None = None,
        shared: Tensor | None = None,
        num_tokens: Tensor | None = None,
        tactic: Tactic | None = None,
        workspace: Tensor | None = None,
        comm: Communicator | None = None,
        norm: Norm | None = None,
        deterministic: bool = True,
        batch_invariant: bool = False,
    ) -> Any:
        """Runs the layer. The keywords are those of `fused_moe` and `fused_experts`."""
        tensors: dict[str, Any] = {
            **self._parameters,
            **self._buffers,
            "out": out,
            "shared": shared,
            "num_tokens": num_tokens,
            "workspace": workspace,
        }
        bias = tensors.pop("router_bias", None)
        router = self._router_options if len(routing) == 1 else None
        if router is not None:
            tensors.update(logits=routing[0], bias=bias, out_ids=out_ids)
        elif len(routing) == 2 and out_ids is None:
            tensors["topk_ids"], tensors["topk_weights"] = routing
        else:
            raise TypeError("pass topk_ids and topk_weights; logits and out_ids need a layer with a router")
        constraints = Constraints(tactic, deterministic, batch_invariant)
        result = run_layer(x, tensors, self._expert_options, router, constraints, comm, norm)
        if norm is None:
            return without_backward(result, x, *tensors.values())
        sources = [x, *tensors.values(), *norm._tensors.values()]
        rows = [None if part is None else without_backward(part, *sources) for part in result[:2]]
        return result._replace(out=rows[0], residual=rows[1])

    def warm_up(self, max_tokens: int, x: Tensor | Quantized, *routing: Tensor, **keywords: Any) -> None:
        """Compiles and loads every kernel that such a call needs, with 1 to `max_tokens` tokens.

        The other arguments are those of a call, with any number of tokens. Nothing is launched or written.
        """
        expect_integer("max_tokens", max_tokens, 1)
        gpu = flow.gpu_of(operands_of({"w2": self.w2}))
        (problem,) = flow.rehearse(gpu, lambda: self.forward(x, *routing, **keywords)).problems
        plans = list(coverage.plans(gpu, problem, max_tokens))
        largest = max(plans, key=Plan.scratch_bytes)
        flow.check_workspace(largest, operands_of({"workspace": keywords.get("workspace")}))
        flow.load([launch.spec for plan in plans for launch in plan.launches], self.w2.device)

    def extra_repr(self) -> str:
        routing = f", top_k={self._router_options.top_k}" if self._router_options else ""
        shapes = ", ".join(f"{name}={list(getattr(self, name).shape)}" for name in _WEIGHTS)
        return f"{shapes}, {self._expert_options.quant or self.w2.dtype}{routing}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "MoeLayer":
        """Moves every tensor, but does not cast codes, scales or the router's bias."""
        codes = [self._parameters[name] for name in _WEIGHTS if self._expert_options.quant]
        exact = {id(tensor) for tensor in [*codes, *self._buffers.values()]}

        def convert(tensor: Tensor) -> Tensor:
            if id(tensor) in exact and (probe := fn(tensor.new_empty(0))).dtype != tensor.dtype:
                return tensor.to(probe.device)
            return fn(tensor)

        return super()._apply(convert, recurse)
