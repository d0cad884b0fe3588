"""Moves activations to and from views that 16-byte accesses cannot reach."""

import cutlass
from cutlass import Int16, Int64, cute

from cute_kernels.primitives.memory import global_array
from cute_kernels.primitives.ptx import keep_parameters
from cute_kernels.specs.rows import CopyParams, CopySpec


@cute.kernel
def copy(spec: cutlass.Constexpr[CopySpec], params: CopyParams) -> None:
    keep_parameters(params)
    cute.arch.griddepcontrol_launch_dependents()
    row = Int64(cute.arch.block_idx()[0])
    source = global_array(params.source, Int16) + row * params.source_row_stride
    target = global_array(params.target, Int16) + row * params.target_row_stride
    cute.arch.griddepcontrol_wait()
    for column in range(cute.arch.thread_idx()[0], params.columns, spec.threads):
        target[Int64(column) * params.target_column_stride] = source[
            Int64(column) * params.source_column_stride
        ]
