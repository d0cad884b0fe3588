"""The tcgen05 mainloop: for real on Blackwell, and on Hopper with its six instructions emulated."""

import pytest
import torch

from cute_kernels.specs.gemm.traits import ARCHITECTURES
from cute_kernels.specs.matmul import SmoothingParams
from launch import Tactic, fused_experts, reference
from launch.ops.flow import forget_plans
from launch.planning.stages import tiled
from launch.scheduling.tiles import resolve_tile
from launch.tuning.space import TCGEN05_TILES
from tests.gpu import support, test_quantized
from tests.gpu.emulated import BLOCK_BYTES, EmulatedSpec
from tests.gpu.formats import VARIANTS, quantized_experts, uneven_inputs
from tests.gpu.neighbour import wrong_beside_noise
from tests.gpu.support import assert_accurate, check_layer, make_experts, make_inputs, poison, run_poisoned
from tests.gpu.test_layer import ids_with_loads

TACTICS = [Tactic(gemm1=tile, gemm2=tile) for tile in TCGEN05_TILES]
MIXED = Tactic(gemm1=TCGEN05_TILES[4], gemm2=TCGEN05_TILES[0])
LOADS = [0, 1, *range(15, 200, 15), 16, 128, 256, 0, 1110]


@pytest.fixture(autouse=True)
def tensor_memory(gpu, monkeypatch):
    if support.DRY or torch.cuda.get_device_capability() == (9, 0):
        memories, params = poison(2, 132 * BLOCK_BYTES), tiled.matmul_params

        def with_memory(matrix, *given):
            """Gives each GEMM its own, since blocks with one number may run in both at once."""
            memory = memories[int(matrix.data.name == "w2")]
            return params(matrix, *given)._replace(smoothing=SmoothingParams(memory.data_ptr()))

        monkeypatch.setitem(ARCHITECTURES, "sm_90a", ("wgmma", "tcgen05"))
        monkeypatch.setattr(tiled, "GemmSpec", EmulatedSpec)
        monkeypatch.setattr(tiled, "matmul_params", with_memory)
    yield
    forget_plans()
    resolve_tile.cache_clear()
    tiled._spec.cache_clear()


@pytest.mark.parametrize("tactic", TACTICS, ids=lambda tactic: str(tactic.gemm1))
def test_every_tile_at_every_width(tactic):
    """GEMM2 has several tiles for each block, so that every pipeline wraps around."""
    experts, ids = make_experts(len(LOADS), 4360, 136), ids_with_loads(LOADS).view(-1, 2)
    check_layer(torch.randn(len(ids), 4360).bfloat16(), ids, torch.rand(ids.shape), experts, tactic)


@pytest.mark.parametrize("tactic", TACTICS, ids=lambda tactic: str(tactic.gemm1))
def test_every_tile_with_block_scales(tactic):
    experts, ids = quantized_experts("fp8_block", len(LOADS), 1104, 1136), ids_with_loads(LOADS).view(-1, 2)
    test_quantized.check_layer(
        uneven_inputs(len(ids), experts)[0], ids, torch.rand(ids.shape), experts, tactic
    )


@pytest.mark.parametrize("variant", [variant for variant in VARIANTS if "smooth" not in variant])
def test_every_format(variant):
    if "int8" in variant and not support.DRY and torch.cuda.get_device_capability() == (10, 3):
        pytest.skip("sm103 has no tcgen05 for INT8")
    experts = quantized_experts(variant, dtype=torch.float16, bias=torch.float16)
    test_quantized.check_steps(*uneven_inputs(150, experts, dtype=torch.float16), experts, MIXED)


@pytest.mark.parametrize(
    "options", [{"layout": "interleaved"}, {"gated": False, "weight_on_input": True}], ids=str
)
def test_biases_and_every_way_to_sum(options):
    experts = make_experts(5, 264, 136, torch.float16, bias=torch.float32, **options)
    check_layer(*make_inputs(200, experts, 1, count=6), experts, MIXED)
    x, ids, weights = make_inputs(200, experts, 3, count=6)
    added = run_poisoned(x, ids, weights, experts, tactic=MIXED, deterministic=False)
    assert_accurate(added, reference.fused_experts(x.double(), ids, weights, experts))


@pytest.mark.parametrize("variant", [None, "fp8_block"])
def test_beside_a_noisy_neighbour(variant):
    experts = quantized_experts(variant, 8, 2048, 256) if variant else make_experts(8, 2048, 256)
    inputs = uneven_inputs(40, experts)
    assert wrong_beside_noise(lambda: fused_experts(*inputs, experts, tactic=MIXED), 100) == 0
