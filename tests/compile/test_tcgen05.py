"""Our descriptors and our reading of tensor memory, against those of the DSL's own atoms."""

import pytest

from cute_kernels.specs import tcgen05
from launch.runtime.worker import Worker
from tests.compile.sass import disassemble

ADDRESSES = (0x1400, 0x37800)  # near both ends of shared memory


@pytest.fixture(scope="module")
def ask(tmp_path_factory):
    scratch = str(tmp_path_factory.mktemp("oracle"))
    with Worker({"CUDA_VISIBLE_DEVICES": "", "CUTE_DSL_ARCH": "sm_100a"}) as worker:
        yield lambda *case: worker.call("tests.compile.oracle:ask", *case, ADDRESSES, scratch, timeout=120)


@pytest.mark.parametrize(("dtype", "width"), [*((dtype, 32) for dtype in tcgen05.KINDS), ("e4m3", 256)])
def test_descriptors(ask, dtype, width):
    words = {word for address in ADDRESSES for k in range(0, 128, 32) for word in tcgen05.operand(address, k)}
    assert disassemble(ask(dtype, width)[0]).uniform_constants == {
        0,
        tcgen05.instruction(dtype, width),
        *words,
    }


@pytest.mark.parametrize("width", [16, 32])
def test_fetched_sums_lie_where_the_epilogue_looks_for_them(ask, width):
    """It takes `sums[4 * octet + 2 * half + token, mma]` for this channel and this token."""
    for thread, fetched in ask("bfloat16", width)[1].items():
        warp, lane = divmod(thread, 32)
        assert fetched == [
            (16 * tcgen05.strip(warp, mma) + 8 * half + lane // 4, 8 * octet + 2 * (lane % 4) + token)
            for mma in range(2)
            for octet in range(width // 8)
            for half in range(2)
            for token in range(2)
        ]
