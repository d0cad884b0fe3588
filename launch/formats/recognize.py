"""Finds our format for a scheme as another library or a config.json describes it."""

from collections.abc import Sequence

from cute_kernels.specs.base import ceil_div
from cute_kernels.specs.formats import SCALE_BLOCK
from launch.formats import FORMATS
from launch.formats.eight_bit import EightBit

_EIGHT_BIT = [form for form in FORMATS.values() if isinstance(form, EightBit)]


def recognize(dtype: object, granularity: object, block: Sequence[int] | None = None) -> str:
    """Returns the `quant` of weights with a scale for each "tensor", "channel" or "block", or raises."""
    candidates = [form for form in _EIGHT_BIT if dtype in form.dtypes]
    if not candidates:
        raise ValueError(f"its weights are packed as {dtype}, and only FP8 and INT8 ones are recognised")
    if block is not None and tuple(block) != (SCALE_BLOCK, SCALE_BLOCK):
        raise ValueError(
            f"its scales are for blocks of {list(block)}; only [{SCALE_BLOCK}, {SCALE_BLOCK}] is supported"
        )
    for form in candidates:
        if form.granularity.name == granularity:
            return form.name
    known = " or ".join(form.granularity.name for form in candidates)
    raise ValueError(f"{candidates[0].label} needs a scale for each {known}, and not for each {granularity}")


def check_blocks_are_unambiguous(w13_rows: int) -> None:
    """Raises if a host's blocks, which run on through gate and up, could be taken for blocks of each half."""
    half = w13_rows // 2
    if half % SCALE_BLOCK and ceil_div(w13_rows, SCALE_BLOCK) == 2 * ceil_div(half, SCALE_BLOCK):
        raise ValueError(f"with I={half}, its scales do not show whether a block spans gate and up")
