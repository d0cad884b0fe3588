"""Finds the largest of the experts' static scales, with one warp."""

import cutlass
from cutlass import Float32, cute

from cute_kernels.numerics.vectors import max_or_nan
from cute_kernels.primitives.memory import global_array, store_word
from cute_kernels.primitives.ptx import keep_parameters
from cute_kernels.primitives.warp import reduce_float
from cute_kernels.specs.base import WARP
from cute_kernels.specs.quantize import LargestScaleParams, LargestScaleSpec


@cute.kernel
def largest_scale(spec: cutlass.Constexpr[LargestScaleSpec], params: LargestScaleParams) -> None:
    keep_parameters(params)
    cute.arch.griddepcontrol_launch_dependents()
    cute.arch.griddepcontrol_wait()
    lane, largest = cute.arch.lane_idx(), Float32(0.0)
    for expert in cutlass.range(lane, params.experts, WARP, unroll=4):
        largest = max_or_nan(largest, global_array(params.scales, Float32)[expert])
    store_word(params.out, reduce_float(max_or_nan, largest), lane == 0)
