"""vLLM's `fused_experts`, as a function that needs no vLLM."""

from typing import Any

from torch import Tensor

from launch.api.experts import Experts
from launch.api.layer import run_layer
from launch.api.quantized import Quantized
from launch.formats.recognize import check_blocks_are_unambiguous
from launch.integrations.vllm.arguments import translate
from launch.ops.flow import rehearse
from launch.problem.weights import ExpertOptions
from launch.runtime import driver


def _translate(w1: Tensor, *arguments: Any) -> tuple[dict[str, Any], ExpertOptions]:
    """Translates weights of unknown origin, whose scale blocks may run on through gate and up."""
    tensors, options = translate(w1, *arguments)
    if options.quant == "fp8_block" and options.gated and options.layout != "interleaved":
        check_blocks_are_unambiguous(w1.shape[1])
    return tensors, options


def fused_experts(
    hidden_states: Tensor | Quantized,
    w1: Tensor,
    w2: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    activation: Any = "silu",
    apply_router_weight_on_input: bool = False,
    global_num_experts: int = -1,
    expert_map: Tensor | None = None,
    quant_config: Any = None,
    *,
    out: Tensor | None = None,
    workspace: Tensor | None = None,
) -> Tensor:
    """Takes vLLM's arguments, in its order: the weights come before the ids.

    Args:
        activation: A `MoEActivation`, or its value.
        quant_config: A `FusedMoEQuantConfig`.
        out: Where to write. It may be `hidden_states`, as with SGLang's `inplace`.
        workspace: Scratch of `launch.workspace_size(tokens, as_experts(...), top_k)` bytes.
    """
    tensors, options = _translate(
        w1, w2, activation, apply_router_weight_on_input, global_num_experts, expert_map, quant_config
    )
    tensors.update(topk_ids=topk_ids, topk_weights=topk_weights, out=out, workspace=workspace)
    return run_layer(hidden_states, tensors, options)


def as_experts(
    w1: Tensor,
    w2: Tensor,
    activation: Any = "silu",
    apply_router_weight_on_input: bool = False,
    global_num_experts: int = -1,
    expert_map: Tensor | None = None,
    quant_config: Any = None,
) -> Experts:
    """Returns the same weights as an `Experts`, for `launch`'s own calls."""
    tensors, options = _translate(
        w1, w2, activation, apply_router_weight_on_input, global_num_experts, expert_map, quant_config
    )
    return Experts(**tensors, **options._asdict())


def why_unsupported(*arguments: Any, **keywords: Any) -> str | None:
    """Returns why `fused_experts` would refuse these arguments on the current GPU, or None if it would run.

    Nothing is compiled or launched, and the tensors may be on the meta device.
    """
    try:
        rehearse(driver.current_gpu(), lambda: fused_experts(*arguments, **keywords))
    except (TypeError, ValueError, RuntimeError) as reason:
        return str(reason)
    return None
