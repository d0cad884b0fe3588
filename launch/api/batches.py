"""The experts alone, for rows that arrive in padded batches. Only the servers' plug-ins use this."""

from torch import Tensor

from launch.api.quantized import Quantized, with_input
from launch.arguments.names import Tensors
from launch.ops import flow
from launch.problem.batches import BatchOptions, check_batches
from launch.problem.layer import Constraints
from launch.problem.weights import ExpertOptions


def run_batches(
    x: Tensor | Quantized,
    tensors: Tensors,
    experts: ExpertOptions,
    tokens: int,
    top_k: int,
    constraints: Constraints,
) -> None:
    """Writes expert e's output for `x[e, :counts[e]]` to the same rows of `out`, with no routing weight.

    Args:
        x: Contiguous `[E, capacity, H]`. If it is `Quantized`, its scales are `[E, capacity, blocks]`.
        tensors: The experts' tensors, int32 `counts`, `out` and perhaps `workspace`.
        tokens: How many tokens all ranks have together, each with `top_k` choices. Only speed depends on it.
    """
    tensors, quantized_from = with_input("x", x, tensors)
    flow.execute(check_batches, tensors, BatchOptions(experts, quantized_from, tokens, top_k, constraints))
