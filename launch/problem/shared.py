"""Checks a shared expert, and finds whether it can run in the routed experts' launches."""

import functools
from dataclasses import replace

from cute_kernels.specs.groups import WIDEST_COPY
from cute_kernels.specs.routing import MAX_EXPERTS, MAX_TOP_K
from launch.arguments.names import SHARED_PREFIX
from launch.arguments.operands import FLOATS, Operand, Operands
from launch.formats import DENSE
from launch.problem.activations import Input
from launch.problem.weights import ExpertOptions, Matrix, Weights, check_weights


def check_shared_expert(operands: Operands, options: ExpertOptions, hidden: int) -> Weights:
    shared = check_weights(operands, options, SHARED_PREFIX)
    if shared.w2.experts != 1:
        raise ValueError(f"shared_expert holds {shared.w2.experts} experts; it must hold one")
    if shared.hidden != hidden:
        raise ValueError(f"shared_expert has H={shared.hidden}, but the routed experts have H={hidden}")
    if shared.expert_map:
        raise ValueError(
            "shared_expert has an expert_map; it takes none, as the routed experts' says which rank runs it"
        )
    return shared


def check_shared_gate(operands: Operands, x: Input, has_shared_expert: bool) -> Operand | None:
    if not (gate := operands.get("shared_gate")):
        return None
    if not has_shared_expert:
        raise ValueError("shared_gate scales a shared expert's output, so it needs shared_expert")
    if x.is_quantized:
        raise TypeError("x is Quantized, but shared_gate multiplies it in 16 bits")
    hidden = x.data.shape[1]
    gate.expect_one_of([{"H": hidden}, {"one row": 1, "H": hidden}], FLOATS)
    return gate.expect_dense_last().expect_aligned()


def check_input_apart(x: Input, routed: Weights, shared: Weights) -> None:
    """Raises unless a shared expert that has launches of its own can read x."""
    w13 = shared.w13
    if w13.format is DENSE and w13.data.dtype != x.dtype:
        raise TypeError(f"{w13.data.name} is {w13.data.dtype_name}; it must have the type of x, {x.dtype}")
    if x.is_quantized and (x.scales is None or w13.input_format != routed.w13.input_format):
        raise TypeError(
            "x is Quantized for the routed experts, but shared_expert quantises it in another way, or by "
            "another scale; pass x in 16 bits"
        )


def _layout(matrix: Matrix) -> tuple[object, ...]:
    """Returns all that the kernels take to be the same for every expert of a launch."""
    _, scales, zero_points, global_scales = matrix.stored
    spec = replace(matrix.spec("bfloat16"), weighting=None)
    return (
        (spec, matrix.rows, matrix.depth, matrix.pairs, matrix.limit, matrix.row_pitch),
        matrix.scale_layout._replace(expert_stride=0),
        scales.misalignment % WIDEST_COPY if spec.weights.by_group else None,
        matrix.data.dtype if matrix.format is DENSE else None,
        [part and (part.shape[1:], part.strides[1:]) for part in (zero_points, global_scales)],
    )


@functools.lru_cache(maxsize=1024)
def joined(routed: Weights, shared: Weights, top_k: int, has_gate: bool) -> Weights | None:
    """Returns the routed experts with the shared one among them, or None if it needs launches of its own."""
    pairs = [(routed.w13, shared.w13), (routed.w2, shared.w2)]
    has_room = top_k < MAX_TOP_K and routed.w2.experts < MAX_EXPERTS
    is_alike = all(_layout(theirs) == _layout(own) for theirs, own in pairs)
    # A static scale belongs to its experts, so the two could not share x's codes.
    has_static_scale = any(matrix.input_scale for pair in pairs for matrix in pair)
    weighs_alike = not has_gate or routed.options.weight_on_input == shared.options.weight_on_input
    if has_room and is_alike and weighs_alike and not has_static_scale:
        return replace(
            routed, w13=replace(routed.w13, shared=shared.w13), w2=replace(routed.w2, shared=shared.w2)
        )
    return None
