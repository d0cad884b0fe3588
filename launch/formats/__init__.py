"""The formats of weights. Each has a module, and everything else finds them through `FORMATS`."""

from launch.formats.base import Format
from launch.formats.dense import DENSE
from launch.formats.fp8 import FP8_BLOCK, FP8_CHANNEL, FP8_TENSOR
from launch.formats.int4 import INT4
from launch.formats.int8 import INT8_BLOCK, INT8_CHANNEL
from launch.formats.mxfp4 import MXFP4
from launch.formats.mxfp8 import MXFP8
from launch.formats.nvfp4 import NVFP4

FORMATS: dict[str, Format] = {
    form.name: form
    for form in (FP8_BLOCK, FP8_TENSOR, FP8_CHANNEL, MXFP8, INT8_BLOCK, INT8_CHANNEL, MXFP4, NVFP4, INT4)
}


def format_named(quant: str | None) -> Format:
    """Returns the format that `Experts(quant=)` names."""
    return DENSE if quant is None else FORMATS[quant]
