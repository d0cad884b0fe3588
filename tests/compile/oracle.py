"""What the DSL's own tcgen05 atoms do. It runs in a compiler process."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import cutlass
from cutlass import Float32, Int32, cute
from cutlass.cute.nvgpu import OperandMajorMode, tcgen05

from cute_kernels.build import build
from cute_kernels.primitives.memory import DTYPES, smem_array
from cute_kernels.primitives.ptx import keep_parameters
from cute_kernels.specs.base import Int, SimpleSpec

FETCHED = {}  # by thread: the (row, column) in each of its registers


class Params(NamedTuple):
    unused: Int


@dataclass(frozen=True)
class Spec(SimpleSpec):
    entry: ClassVar[str] = "tests.compile.oracle:kernel"
    params: ClassVar[type] = Params

    dtype: str
    width: int
    addresses: tuple[int, int]


def _operation(spec):
    dtype, major = DTYPES[spec.dtype], OperandMajorMode.K
    shape = (128, spec.width, 256 // dtype.width)
    rest = (shape, tcgen05.CtaGroup.ONE, tcgen05.OperandSource.SMEM, major, major)
    if spec.dtype == "int8":
        return tcgen05.MmaI8Op(dtype, *rest)
    if spec.dtype == "e4m3":
        return tcgen05.MmaF8F6F4Op(dtype, dtype, Float32, *rest)
    return tcgen05.MmaF16BF16Op(dtype, Float32, *rest)


def _slice(address, rows, dtype):
    swizzle = tcgen05.make_smem_layout_atom(tcgen05.SmemLayoutAtomKind.K_SW128, dtype).inner
    pointer = cute.recast_ptr(smem_array(Int32(address), dtype, align=1024), swizzle, dtype)
    depth = 1024 // dtype.width
    return cute.make_tensor(pointer, cute.make_layout((rows, depth), stride=(depth, 1)))


def _multiply_and_fetch(spec):
    mma, dtype = cute.make_tiled_mma(_operation(spec)), DTYPES[spec.dtype]
    own, sum_type = mma.get_slice(0), Int32 if spec.dtype == "int8" else Float32
    a = mma.make_fragment_A(own.partition_A(_slice(spec.addresses[0], 128, dtype)))
    b = mma.make_fragment_B(own.partition_B(_slice(spec.addresses[1], spec.width, dtype)))
    layout = mma.make_fragment_C(mma.partition_shape_C((128, spec.width))).layout
    acc = cute.make_tensor(cute.make_ptr(sum_type, 0, cutlass.AddressSpace.tmem, assumed_align=16), layout)
    for k in range(4):
        cute.gemm(mma, acc, a[None, None, k], b[None, None, k], acc)

    atom = cute.make_copy_atom(tcgen05.Ld16x256bOp(tcgen05.Repetition(spec.width // 8)), sum_type)
    copy = tcgen05.make_tmem_copy(atom, acc[(None, None), 0, 0])
    for thread in range(128):
        places = copy.get_slice(thread).partition_D(cute.make_identity_tensor((128, spec.width)))
        FETCHED[thread] = [tuple(places[i]) for i in range(cute.size(places))]


@cute.kernel
def kernel(spec: cutlass.Constexpr[Spec], params: Params):
    keep_parameters(params)
    _multiply_and_fetch(spec)


def ask(dtype, width, addresses, scratch):
    """The cubin of one slice's MMAs, and where 16x256b loads put its sums."""
    return build(Spec(dtype, width, addresses), "sm_100a", scratch)[0], FETCHED
