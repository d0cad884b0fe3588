"""Random layers, token counts and tactics."""

from hypothesis import assume
from hypothesis import strategies as st

from launch import Tactic
from launch.formats import FORMATS, format_named
from launch.formats.grouped import Grouped
from launch.profiling.models import Model
from launch.tuning.space import default_tiles, unproven_tiles

token_counts = st.integers(1, 8) | st.integers(1, 300) | st.integers(1, 200_000)


@st.composite
def models(draw):
    ep = draw(st.sampled_from([1, 2, 8]))
    experts = ep * draw(st.integers(1, 1024 // ep))
    quant = draw(st.sampled_from([None, None, *FORMATS]))
    sizes = [format_named(quant).size_multiple * draw(st.integers(1, 1024)) for _ in range(2)]
    if isinstance(format_named(quant), Grouped):  # whose scales are indexed in 32 bits
        assume(experts // ep * 2 * sizes[0] * sizes[1] // 16 < 2**31)
    return Model(
        experts,
        draw(st.integers(1, min(32, experts))),
        *sizes,
        gated=draw(st.booleans()),
        bias=draw(st.booleans()),
        ep=ep,
        quant=quant,
        input_quant=draw(
            st.sampled_from(["auto", *format_named(quant).input_quants]) if quant else st.just("auto")
        ),
        group_size=draw(st.sampled_from([32, -1])) if quant == "int4" else None,
        zero_points=quant == "int4" and draw(st.booleans()),
    )


def candidates(gpu, model):
    return default_tiles(gpu, model.shape) + unproven_tiles(gpu, model.shape)


def tactics(gpu, model):
    tiles = st.sampled_from(candidates(gpu, model))
    return st.builds(Tactic, gemm1=tiles, gemm2=tiles, decode=st.booleans())
