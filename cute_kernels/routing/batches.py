"""Does the sort's job for rows that are grouped by expert already, in padded batches.

The batches' tokens get consecutive rows, and the padding gets the rows after them, as skipped slots do.
"""

import cutlass
from cutlass import Float32, Int32, Int64, cute

from cute_kernels.primitives.memory import global_array
from cute_kernels.primitives.ptx import keep_parameters
from cute_kernels.primitives.scalar import divide, select
from cute_kernels.primitives.warp import reduce_int
from cute_kernels.specs.base import WARP
from cute_kernels.specs.batches import BatchOrderParams, BatchOrderSpec
from cute_kernels.specs.routing import COUNTERS


def _count_of(params: BatchOrderParams, expert: Int32) -> Int32:
    return cutlass.min(cutlass.max(global_array(params.counts, Int32)[expert], 0), params.capacity)


@cute.jit
def _first_row_and_total(params: BatchOrderParams, expert: Int32) -> tuple[Int32, Int32]:
    """Returns how many tokens the earlier batches have, and how many all of them. Each warp counts alone."""
    earlier, total = Int32(0), Int32(0)
    for other in cutlass.range(cute.arch.lane_idx(), params.experts, WARP, unroll=1):
        count = _count_of(params, other)
        earlier += select(other < expert, count, 0)
        total += count
    return reduce_int("add", earlier), reduce_int("add", total)


@cute.jit
def _pack_scales(spec: BatchOrderSpec, params: BatchOrderParams, expert: Int32, count: Int32) -> None:
    scales = params.scales
    source = global_array(scales.source, Float32) + Int64(expert) * scales.expert_stride
    packed = global_array(scales.packed, Float32) + Int64(expert * params.capacity) * Int64(scales.blocks)
    for index in cutlass.range(cute.arch.thread_idx()[0], count * scales.blocks, spec.threads, unroll=4):
        row, block = divide(index, scales.blocks)
        packed[index] = source[Int64(row) * scales.row_stride + Int64(block) * scales.block_stride]


@cute.kernel
def order_batches(spec: cutlass.Constexpr[BatchOrderSpec], params: BatchOrderParams) -> None:
    keep_parameters(params)
    cute.arch.griddepcontrol_launch_dependents()
    thread, expert = cute.arch.thread_idx()[0], cute.arch.block_idx()[0]
    cute.arch.griddepcontrol_wait()
    count = _count_of(params, expert)
    first_row, total = _first_row_and_total(params, expert)
    if thread == 0:
        global_array(params.offsets, Int32)[expert + 1] = first_row + count
    if (expert == 0) & (thread == 0):
        global_array(params.offsets, Int32)[0] = Int32(0)
    if (expert == 0) & (thread < COUNTERS):
        global_array(params.counters, Int32)[thread] = Int32(0)

    first_token = expert * params.capacity
    first_padding_row = total + first_token - first_row
    for index in cutlass.range(thread, params.capacity, spec.threads, unroll=1):
        row = select(index < count, first_row + index, first_padding_row + index - count)
        global_array(params.token_of_row, Int32)[row] = first_token + index
        global_array(params.row_of_slot, Int32)[first_token + index] = select(index < count, row, -1)
    _pack_scales(spec, params, expert, count)
