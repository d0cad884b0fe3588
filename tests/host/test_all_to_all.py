"""The all-to-all with no GPU: its refusals, its plans, and real ranks whose kernels are stood in for."""

import dataclasses
import datetime
import os

import pytest
import torch
from torch import distributed

from cute_kernels.specs.pack import PackSpec
from launch import AllToAll, Communicator, MoeLayer, Norm, Quantized, Tactic, Tile, fused_moe, reference
from launch.compile import tactics_for
from launch.ops import flow
from launch.ops.flow import dry_run
from launch.problem.all_to_all import Capacity
from launch.problem.gpu import H100
from launch.profiling import kernels
from launch.profiling.all_to_all import over_ranks
from launch.profiling.models import resolve
from launch.tuning.selection import choose
from tests.gpu import parallel_experts
from tests.gpu.support import make_inputs
from tests.host.support import MODEL, empty
from tests.integration.stand_in import StandIn

WORLD = 3


def be_a_rank(rank, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    flow.execute, flow.gpu_of, flow.load = StandIn([]), lambda _: H100, lambda *_: None
    distributed.init_process_group(
        "gloo", f"file://{store}", rank=rank, world_size=WORLD, timeout=datetime.timedelta(seconds=60)
    )
    for place in parallel_experts.places_in_groups([2, WORLD]):
        parallel_experts.check_refusals(place)
        if place.world == WORLD:
            parallel_experts.check_formats(place, ["bfloat16", "fp8_block", "fp8_tensor static", "mxfp4"])
            parallel_experts.check_given_choices(place)
            parallel_experts.check_whole_block(place)
        else:
            parallel_experts.check_compiled(place, True, [(5, 0), (9, 0)], "cpu", backend="aot_eager")
    distributed.barrier()


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.skipif(torch.cuda.is_available(), reason="it forks, and tests/gpu has the same ranks")
def test_ranks_over_gloo(tmp_path):
    torch.multiprocessing.start_processes(be_a_rank, (tmp_path / "store",), WORLD, start_method="fork")


def test_the_reference_equals_one_gpus_layer():
    whole, one = (parallel_experts.whole_experts("bfloat16", count) for count in (12, 1))
    x, ids, weights = make_inputs(20, whole, 3)
    ids[0, 0] = -1
    keywords = {"shared_expert": one, "shared_gate": x[0] / 16, "shared": x, "num_tokens": torch.tensor(15)}
    shares = parallel_experts.shares_of(whole, 4)
    torch.testing.assert_close(
        reference.all_to_all(x.double(), ids, weights, shares, **keywords),
        reference.fused_experts(x.double(), ids, weights, whole, **keywords),
    )
    with pytest.raises(ValueError, match="no rank's expert_map holds expert 0"):
        reference.all_to_all(x, ids, weights, shares[1:])


def rehearsal(world=4, max_tokens=16, exact=False):
    return AllToAll._for_rehearsal(Capacity(world, max_tokens, exact))


def call(model=MODEL, tokens=8, x=None, **keywords):
    model = dataclasses.replace(model, ep=4)
    x, logits = empty(tokens, model.hidden) if x is None else x, empty(tokens, model.experts)
    keywords.setdefault("all_to_all", rehearsal())
    return fused_moe(x, logits, model.make_experts("meta"), model.make_router("meta"), **keywords)


STATIC = dataclasses.replace(MODEL, quant="fp8_tensor", static=True)
ILLEGAL = Tile(tokens=16, channels=128, mainloop="tcgen05")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"tokens": 17}, "x has 17 tokens, but all_to_all has max_tokens=16"),
        ({"all_to_all": "nccl"}, "all_to_all is a str; it must be a launch.AllToAll"),
        ({"all_to_all": rehearsal(max_tokens=2**28)}, "all_to_all's max_tokens=268435456"),
        ({"comm": Communicator.local(2, max_tokens=8, hidden=256, device="meta")[0]}, "comm and all_to_all"),
        ({"workspace": empty(2**15, dtype=torch.uint8)}, "workspace_size for the 64 tokens of all ranks"),
        (
            {"model": STATIC, "x": Quantized(empty(8, 256, dtype=torch.float8_e4m3fn))},
            "its own static x_scale",
        ),
        ({"model": dataclasses.replace(MODEL, hidden=32776)}, "with all_to_all, H=32776"),
        ({"out": empty(7, 256)}, "out has shape"),
        ({"norm": Norm(residual=empty(64, 256))}, "residual has shape"),
        ({"shared_gate": empty(256)}, "needs shared_expert"),
        ({"tactic": Tactic(gemm1=ILLEGAL, gemm2=ILLEGAL)}, "tcgen05"),
        ({"batch_invariant": True, "deterministic": False}, "batch_invariant=True needs"),
    ],
)
def test_a_call_is_refused_before_any_launch(arguments, message):
    with dry_run() as launched, pytest.raises((TypeError, ValueError), match=message):
        call(**arguments)
    assert not launched


def test_bad_settings_are_refused():
    with pytest.raises(RuntimeError, match="init_process_group"):
        AllToAll(max_tokens=8)
    for settings, message in [({"max_tokens": 0}, "max_tokens=0"), ({"exact": "yes"}, "exact='yes'")]:
        with pytest.raises(ValueError, match=message):
            rehearsal(**settings)
    with pytest.raises(ValueError, match="--ep 2, but"):
        over_ranks(dataclasses.replace(MODEL, ep=2), 4)
    with pytest.raises(ValueError, match="divide the 8 experts"):
        over_ranks(MODEL, 3)


@pytest.mark.parametrize(
    ("options", "size"),
    [
        ({"quant": "none"}, 14464),
        ({"quant": "fp8_block"}, 7552),
        ({"quant": "int8_channel"}, 7296),
        ({"quant": "fp8_block", "input_quant": "none"}, 14464),
        ({"quant": "mxfp4"}, 14464),
    ],
)
def test_a_message_has_the_size_that_the_manual_gives(options, size):
    pack, experts, _ = flow.rehearse(H100, lambda: call(resolve("deepseek-v3", **options))).problems
    assert pack.message.size == experts.x.data.strides[0] * experts.x.data.dtype.itemsize == size


def test_a_fixed_capacity_adds_two_launches_and_copies_nothing():
    with dry_run() as alone:
        call(tokens=64, all_to_all=None, batch_invariant=True)
    with dry_run() as exchanged:
        call(batch_invariant=True)
    assert len(exchanged) == len(alone) + 2
    assert isinstance(exchanged[1], PackSpec)


@pytest.fixture
def arriving(monkeypatch):
    """Sets how many messages a dry call receives, and of how many tokens in all."""

    def arrive(messages, tokens):
        monkeypatch.setattr("launch.ops.all_to_all._SAMPLE_SIZES", ([0], [messages], tokens))

    return arrive


def test_the_tactic_follows_the_tokens_of_all_ranks(arriving):
    model = resolve("deepseek-v3", ep=4)
    arriving(64, 16384)
    _, experts, _ = flow.rehearse(H100, lambda: call(model, all_to_all=rehearsal(4, 4096, True))).problems
    assert experts.tokens == 64
    assert (
        experts.constraints.tactic
        == choose(H100, model.shape, 16384).tactic
        != choose(H100, model.shape, 64).tactic
    )


def test_warming_up_and_compiling_cover_whatever_arrives(arriving):
    model = resolve("qwen3-next", ep=4, quant="fp8_block", block=True)
    layer = MoeLayer(model.make_experts("meta"), model.make_router("meta"), **model.make_shared("meta"))
    fixed, exact = rehearsal(4, 3000), rehearsal(4, 3000, True)
    with dry_run() as warmed:
        for mode in (fixed, exact):
            layer.warm_up(3000, empty(3, model.hidden), all_to_all=mode)
        with pytest.raises(ValueError, match="max_tokens=3001, but all_to_all has max_tokens=3000"):
            layer.warm_up(3001, empty(3, model.hidden), all_to_all=fixed)
    with dry_run() as needed:
        for tokens in (0, 1, 2, 17, 100, 700, 3000):
            layer(empty(tokens, model.hidden), all_to_all=fixed)
        for tokens in (1, 2, 5, 17, 100, 700, 3000):
            for messages in (1, tokens, 4 * tokens):
                arriving(messages, 4 * tokens)
                layer(empty(tokens, model.hidden), all_to_all=exact)
    assert set(needed) <= set(warmed)
    assert set(warmed) <= kernels.for_serving(
        model, tactics_for(model, H100), kernels.Extras(all_to_all=True)
    )
