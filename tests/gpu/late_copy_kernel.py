import cutlass
from cutlass import Int32, Int64, cute

from cute_kernels.primitives.memory import global_array
from cute_kernels.primitives.ptx import keep_parameters
from tests.gpu.late_copy_spec import LateCopyParams, LateCopySpec


@cute.kernel
def late_copy(spec: cutlass.Constexpr[LateCopySpec], params: LateCopyParams):
    keep_parameters(params)
    cute.arch.griddepcontrol_launch_dependents()
    now = Int64(cute.arch.globaltimer())
    until = now + 3_000_000
    while now < until:
        now = Int64(cute.arch.globaltimer())
    for word in range(cute.arch.thread_idx()[0], params.words, spec.threads):
        global_array(params.target, Int32)[word] = global_array(params.source, Int32)[word]
