"""Plans the two grouped GEMMs and the sum over a token's experts."""

from cute_kernels.specs.base import VECTOR, ceil_div, round_up
from cute_kernels.specs.gemm import SLICE, GemmParams, GemmSpec, Tile
from cute_kernels.specs.rows import ReduceParams, ReduceSpec
from launch.planning.operand import Operand, Operands, optional_dtype
from launch.planning.plan import BoxLayout, Launch, Plan, Ref, Rows, TensorMap
from launch.planning.routing import Sorted
from launch.planning.tactic import Gpu
from launch.planning.weights import ExpertOptions, weight_map

_BAND_BYTES = 16 * 2**20  # of input, kept in L2 while an expert's weights pass over it


def expert_capacity(experts: int) -> int:
    """Coarse, so that most models share their cubins."""
    return round_up(experts, 256)


def _launch(
    spec: GemmSpec,
    gpu: Gpu,
    weights: Operand,
    bias: Operand | None,
    order: Sorted,
    x: Rows,
    out: Rows,
    pairs: tuple[int, int] | None = None,
    limit: float = 0.0,
) -> Launch:
    tile, (experts, channels, depth) = spec.tile, weights.shape
    bias_column_stride, bias_pair_stride = pairs or (1, 0)
    params = GemmParams(
        offsets=order.offsets,
        token_of_row=order.token_of_row or 0,
        weight_of_row=order.weight_of_row or 0,
        x=x.base,
        x_pitch=x.pitch,
        bias=Ref(bias.name) if bias else 0,
        bias_expert_stride=bias.strides[0] if bias else 0,
        bias_column_stride=bias_column_stride,
        bias_pair_stride=bias_pair_stride,
        out=out.base,
        out_pitch=out.pitch,
        experts=experts,
        rows=order.rows,
        columns=channels // 2 if spec.gated else channels,
        depth=depth,
        band=max(1, min(64, _BAND_BYTES // (2 * depth * tile.tokens))),
        limit=limit,
    )
    first = weight_map(weights, tile.channels, pairs)
    second = TensorMap(x.base, BoxLayout((depth, order.rows), (x.pitch,), (SLICE, spec.token_box)))
    most_token_tiles = min(order.rows, experts + order.rows // tile.tokens)
    blocks = min(gpu.sms * tile.blocks_per_sm, most_token_tiles * ceil_div(channels, tile.channels))
    return Launch(spec, blocks, params, (first, first if spec.gather else second))


def add_gemm1(
    plan: Plan,
    gpu: Gpu,
    operands: Operands,
    options: ExpertOptions,
    tile: Tile,
    order: Sorted,
    x: Rows,
    h: Rows,
) -> None:
    w13 = operands["w13"]
    spec = GemmSpec(
        tile=tile,
        dtype=w13.dtype_name,
        expert_capacity=expert_capacity(w13.shape[0]),
        gather=order.token_of_row is not None,
        activation=options.epilogue,
        bias_dtype=optional_dtype(operands, "b13"),
        weighting="before_bias" if order.weight_of_row and options.weight_on_input else None,
    )
    pairs = options.pair_strides(w13.shape[1] // 2) if options.gated else None
    plan.launches.append(
        _launch(spec, gpu, w13, operands.get("b13"), order, x, h, pairs, options.limit or 0.0)
    )


def add_gemm2(
    plan: Plan,
    gpu: Gpu,
    operands: Operands,
    options: ExpertOptions,
    tile: Tile,
    order: Sorted,
    h: Rows,
    out: Rows,
    scatter: bool = False,
) -> None:
    w2 = operands["w2"]
    spec = GemmSpec(
        tile=tile,
        dtype=w2.dtype_name,
        expert_capacity=expert_capacity(w2.shape[0]),
        scatter=scatter,
        bias_dtype=optional_dtype(operands, "b2"),
        weighting="after_bias" if order.weight_of_row and not options.weight_on_input else None,
        early_weights=True,
    )
    # It reads the sort's results without waiting, which is safe only straight after our GEMM1.
    follows_gemm1 = bool(plan.launches) and isinstance(plan.launches[-1].spec, GemmSpec)
    launch = _launch(spec, gpu, w2, operands.get("b2"), order, h, out)
    plan.launches.append(launch._replace(overlap=follows_gemm1))


def add_reduced_gemm2(
    plan: Plan,
    gpu: Gpu,
    operands: Operands,
    options: ExpertOptions,
    tile: Tile,
    order: Sorted,
    top_k: int,
    h: Rows,
    shared: Rows | None,
    out: Rows,
) -> None:
    """GEMM2, then each token's sum. Where that has one term, the GEMM writes the output itself."""
    if top_k == 1 and shared is None:
        add_gemm2(plan, gpu, operands, options, tile, order, h, out, scatter=True)
        return
    w2 = operands["w2"]
    hidden = w2.shape[1]
    rows = Rows(plan.scratch(2 * order.rows * hidden), 2 * hidden)
    add_gemm2(plan, gpu, operands, options, tile, order, h, rows)
    spec = ReduceSpec(w2.dtype_name, top_k, shared is not None)
    shared_base, shared_pitch = shared or (0, 0)
    params = ReduceParams(
        rows.base, order.row_of_slot, shared_base, shared_pitch, out.base, out.pitch, hidden
    )
    plan.launches.append(Launch(spec, order.rows // top_k * ceil_div(hidden, spec.threads * VECTOR), params))
