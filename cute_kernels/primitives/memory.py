"""Loads and stores. Global addresses are Int64 and shared ones Int32, both in bytes."""

from collections.abc import Sequence
from typing import Any

import cutlass
from cutlass import BFloat16, Boolean, Float16, Float32, Int32, Int64, Uint8, cute

from cute_kernels.primitives.ptx import ptx

DTYPES = {"bfloat16": BFloat16, "float16": Float16, "float32": Float32, "int32": Int32, "int64": Int64}
DTYPES |= {"e4m3": cutlass.Float8E4M3FN, "e5m2": cutlass.Float8E5M2, "int8": cutlass.Int8}

EVICT_NORMAL, EVICT_FIRST = 0x1000000000000000, 0x12F0000000000000  # the values that `createpolicy` gives

Vector = Sequence[Int32]  # 16 bytes, as four words
_VECTOR = (Int32,) * 4


def global_array(address: Int64, dtype: Any) -> cute.Pointer:
    dtype = DTYPES.get(dtype, dtype)
    return cute.make_ptr(dtype, address, cutlass.AddressSpace.gmem, assumed_align=dtype.width // 8)


def smem_array(address: Int32, dtype: Any, align: int = 4) -> cute.Pointer:
    return cute.make_ptr(dtype, address, cutlass.AddressSpace.smem, assumed_align=align)


def smem_base() -> Int32:
    """Returns the start of dynamic shared memory, aligned for the widest swizzle."""
    return Int32(cute.arch.get_dyn_smem(Uint8, 1024).toint())


def load_word_from_l2(address: Int64) -> Int32:
    """Loads a word past L1, which may be stale until the grid has waited for its predecessor."""
    return ptx("ld.relaxed.gpu.global.b32 out0, [in0];", address, returns=(Int32,))


def load_word_acquire(address: Int64) -> Int32:
    """Loads a word. The thread's later reads see what was written before the fence of the word's writer."""
    return ptx("ld.acquire.gpu.global.b32 out0, [in0];", address, returns=(Int32,))


def sleep(nanoseconds: int) -> None:
    """Pauses between two polls."""
    ptx(f"nanosleep.u32 {nanoseconds};")


def load_word(address: Int64) -> Int32:
    """Loads a word. Unlike a plain load, this is not moved down to its first use."""
    return ptx("ld.global.b32 out0, [in0];", address, returns=(Int32,))


def load_generic_word(address: Int64, wanted: Boolean | bool = True) -> Int32:
    """Returns the word at a generic address, or 0 with no access unless it is `wanted`."""
    return ptx(
        "{ .reg .pred p; setp.ne.b32 p, in1, 0; mov.b32 out0, 0; @p ld.b32 out0, [in0]; }",
        address, Int32(wanted), returns=(Int32,),
    )  # fmt: skip


def store_generic(address: Int64, word: Int32, bits: int, wanted: Boolean) -> None:
    """Stores so many of the word's low bits at a generic address."""
    ptx(f"{{ .reg .pred p; setp.ne.b32 p, in2, 0; @p st.u{bits} [in0], in1; }}", address, word, Int32(wanted))


def generic_address(smem: Int32) -> Int64:
    """Returns the generic form of an address in shared memory. A global address is its own."""
    return ptx("cvta.shared.u64 out0, in0;", Int64(smem), returns=(Int64,))


def fence_device() -> None:
    ptx("fence.acq_rel.gpu;")


def load_integer(address: Int64, dtype: str, wanted: Boolean) -> Int32 | Int64:
    """Returns an integer, or -1 with no access unless it is `wanted`. The load is not moved down."""
    bits = DTYPES[dtype].width
    return ptx(
        f"{{ .reg .pred p; setp.ne.b32 p, in1, 0; mov.b{bits} out0, -1; @p ld.global.b{bits} out0, [in0]; }}",
        address, Int32(wanted), returns=(DTYPES[dtype],),
    )  # fmt: skip


def prefetch(address: Int64) -> None:
    ptx("prefetch.global.L1 [in0];", address)


def prefetch_to_l2(address: Int64, wanted: Boolean | bool = True) -> None:
    """Prefetches a line. That is safe before the PDL wait, since L2 sees the previous launch's writes."""
    ptx("{ .reg .pred p; setp.ne.b32 p, in1, 0; @p prefetch.global.L2 [in0]; }", address, Int32(wanted))


def prefetch_bytes_to_l2(address: Int64, size: Int32, wanted: Boolean) -> None:
    """Prefetches a multiple of 16 bytes, from an address that is one too."""
    code = "{ .reg .pred p; setp.ne.b32 p, in2, 0; @p cp.async.bulk.prefetch.L2.global [in0], in1; }"
    ptx(code, address, size, Int32(wanted))


def load_vector(address: Int64, wanted: Boolean | bool = True) -> Vector:
    """Returns 16 bytes, or zeros with no access unless they are `wanted`."""
    return ptx(
        "{ .reg .pred p; setp.ne.b32 p, in1, 0;"
        "mov.b32 out0, 0; mov.b32 out1, 0; mov.b32 out2, 0; mov.b32 out3, 0;"
        "@p ld.global.L1::no_allocate.v4.b32 {out0, out1, out2, out3}, [in0]; }",
        address, Int32(wanted), returns=_VECTOR,
    )  # fmt: skip


def store_vector(address: Int64, words: Vector, wanted: Boolean | bool = True) -> None:
    ptx(
        "{ .reg .pred p; setp.ne.b32 p, in1, 0; @p st.global.v4.b32 [in0], {in2, in3, in4, in5}; }",
        address, Int32(wanted), *words,
    )  # fmt: skip


def store_streaming(address: Int64, words: Sequence[Int32], wanted: Boolean) -> None:
    """Stores two or four words, whose line is then the first to leave L2."""
    values = ", ".join(f"in{2 + i}" for i in range(len(words)))
    ptx(
        f"{{ .reg .pred p; setp.ne.b32 p, in1, 0; @p st.global.cs.v{len(words)}.b32 [in0], {{{values}}}; }}",
        address, Int32(wanted), *words,
    )  # fmt: skip


def atomic_add_vector(dtype: str, address: Int64, words: Vector, wanted: Boolean) -> None:
    """Adds eight 16-bit values in L2, each atomically."""
    pairs = {"bfloat16": "bf16x2", "float16": "f16x2"}[dtype]
    ptx(
        "{ .reg .pred p; setp.ne.b32 p, in1, 0;"
        f"@p red.global.add.noftz.v4.{pairs} [in0], {{in2, in3, in4, in5}}; }}",
        address, Int32(wanted), *words,
    )  # fmt: skip


def load_smem_vector(address: Int32) -> Vector:
    return ptx("ld.shared.v4.b32 {out0, out1, out2, out3}, [in0];", address, returns=_VECTOR)


def load_smem_word(address: Int32) -> Int32:
    return ptx("ld.shared.b32 out0, [in0];", address, returns=(Int32,))


def load_smem_byte(address: Int32) -> Int32:
    return ptx("ld.shared.u8 out0, [in0];", address, returns=(Int32,))


def load_smem_words(address: Int32) -> Vector:
    """Loads two consecutive words."""
    return ptx("ld.shared.v2.b32 {out0, out1}, [in0];", address, returns=(Int32, Int32))


def store_smem_vector(address: Int32, words: Vector) -> None:
    ptx("st.shared.v4.b32 [in0], {in1, in2, in3, in4};", address, *words)


def store_smem_words(address: Int32, words: Vector) -> None:
    ptx("st.shared.v2.b32 [in0], {in1, in2};", address, *words)


def store_smem_word(address: Int32, word: Int32, wanted: Boolean | bool = True) -> None:
    ptx("{ .reg .pred p; setp.ne.b32 p, in2, 0; @p st.shared.b32 [in0], in1; }", address, word, Int32(wanted))


def store_smem_half(address: Int32, word: Int32) -> None:
    ptx("st.shared.u16 [in0], in1;", address, word)


def load_smem_floats(address: Int32) -> Sequence[Float32]:
    return ptx("ld.shared.v2.f32 {out0, out1}, [in0];", address, returns=(Float32, Float32))


def smem_atomic_increment(address: Int32) -> None:
    ptx("red.shared.add.u32 [in0], 1;", address)


def smem_atomic_or(address: Int32, bits: Int32) -> None:
    ptx("red.shared.or.b32 [in0], in1;", address, bits)


def stmatrix_x2_transposed(address: Int32, first: Int32, second: Int32) -> None:
    """Stores two 8x8 MMA fragments so that their 16 columns become the rows lanes 0-15 point at."""
    ptx("stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [in0], {in1, in2};", address, first, second)


def stmatrix_x4(address: Int32, fragments: Vector) -> None:
    """Stores four 8x8 MMA fragments. Each lane points at one of their rows."""
    ptx("stmatrix.sync.aligned.m8n8.x4.shared.b16 [in0], {in1, in2, in3, in4};", address, *fragments)


def row_address(base: Int64, row: Int32, pitch: Int32) -> Int64:
    return ptx("mad.wide.s32 out0, in1, in2, in0;", base, row, pitch, returns=(Int64,))


def cp_async_16_prefetching(target: Int32, address: Int64, inside: Boolean, wanted: Boolean | bool) -> None:
    """Copies as `cp_async_16` does, if `wanted` at all, and prefetches the row's next bytes to L2."""
    ptx(
        "{ .reg .pred p, q; setp.eq.b32 q, in2, 0; setp.ne.b32 p, in3, 0;"
        "@p cp.async.cg.shared.global.L2::256B [in0], [in1], 16, q; }",
        target, address, Int32(inside), Int32(wanted),
    )  # fmt: skip


def cp_async_16(target: Int32, address: Int64, wanted: Boolean) -> None:
    """Starts copying 16 bytes to shared memory. Unless `wanted`, it writes zeros and reads nothing."""
    ptx(
        "{ .reg .pred p; setp.eq.b32 p, in2, 0; cp.async.cg.shared.global [in0], [in1], 16, p; }",
        target, address, Int32(wanted),
    )  # fmt: skip


def cp_async_16_evict_first(target: Int32, address: Int64, inside: Boolean, wanted: Boolean | bool) -> None:
    """Copies as `cp_async_16` does, if `wanted` at all, for bytes that will not be read again."""
    ptx(
        "{ .reg .pred p, q; setp.eq.b32 q, in2, 0; setp.ne.b32 p, in3, 0;"
        "@p cp.async.cg.shared.global.L2::cache_hint [in0], [in1], 16, q, in4; }",
        target, address, Int32(inside), Int32(wanted), Int64(EVICT_FIRST),
    )  # fmt: skip


def cp_async_4(target: Int32, address: Int64, wanted: Boolean | bool = True) -> None:
    ptx(
        "{ .reg .pred p; setp.ne.b32 p, in2, 0; @p cp.async.ca.shared.global [in0], [in1], 4; }",
        target, address, Int32(wanted),
    )  # fmt: skip


def cp_async_prefix(size: int, count: Int32, target: Int32, address: Int64, wanted: Boolean | bool) -> None:
    """If `wanted`, starts filling `size` bytes: the first `count` from the address, and the rest with 0."""
    ptx(
        f"{{ .reg .pred p; setp.ne.b32 p, in3, 0; @p cp.async.ca.shared.global [in0], [in1], {size}, in2; }}",
        target, address, count, Int32(wanted),
    )  # fmt: skip


def cp_async_or_zeros(
    size: int, inside: Boolean, target: Int32, address: Int64, wanted: Boolean | bool
) -> None:
    """If `wanted`, starts filling `size` bytes: from the address if it is `inside`, and else with 0."""
    ptx(
        "{ .reg .pred p, q; setp.eq.b32 q, in2, 0; setp.ne.b32 p, in3, 0;"
        f"@p cp.async.ca.shared.global [in0], [in1], {size}, q; }}",
        target, address, Int32(inside), Int32(wanted),
    )  # fmt: skip


def cp_async_wait_all() -> None:
    ptx("cp.async.wait_all;")


def st_relaxed_sys(address: Int64, words: Vector) -> None:
    """Stores a vector that another GPU may be polling. Each word arrives whole, but on its own."""
    ptx("st.relaxed.sys.global.v4.b32 [in0], {in1, in2, in3, in4};", address, *words)


def ld_relaxed_sys(address: Int64) -> Vector:
    return ptx("ld.relaxed.sys.global.v4.b32 {out0, out1, out2, out3}, [in0];", address, returns=_VECTOR)


def st_relaxed_sys_word(address: Int64, word: Int32) -> None:
    ptx("st.relaxed.sys.global.b32 [in0], in1;", address, word)


def store_words(address: Int64, words: Sequence[Int32], wanted: Boolean) -> None:
    ptx(
        "{ .reg .pred p; setp.ne.b32 p, in1, 0; @p st.global.v2.b32 [in0], {in2, in3}; }",
        address, Int32(wanted), *words,
    )  # fmt: skip


def store_word(address: Int64, word: Int32 | Float32, wanted: Boolean | bool = True) -> None:
    ptx("{ .reg .pred p; setp.ne.b32 p, in1, 0; @p st.global.b32 [in0], in2; }", address, Int32(wanted), word)


def increment(address: Int64, wanted: Boolean) -> None:
    """Adds one to a counter, atomically, and waits for nothing."""
    code = "{ .reg .pred p; setp.ne.b32 p, in1, 0; @p red.relaxed.gpu.global.add.u32 [in0], 1; }"
    ptx(code, address, Int32(wanted))


def atomic_increment_if(address: Int64, wanted: Boolean, otherwise: Int32) -> Int32:
    """Returns a counter, and adds one to it, if `wanted`."""
    return ptx(
        "{ .reg .pred p; setp.ne.b32 p, in1, 0; mov.b32 out0, in2;"
        "@p atom.relaxed.gpu.global.inc.u32 out0, [in0], 0x7fffffff; }",
        address, Int32(wanted), otherwise, returns=(Int32,),
    )  # fmt: skip


def atomic_increment_wrapping(address: Int64, last: Int32) -> Int32:
    """Returns a counter, and advances it: by one, or from `last` back to 0."""
    return ptx("atom.relaxed.gpu.global.inc.u32 out0, [in0], in1;", address, last, returns=(Int32,))
