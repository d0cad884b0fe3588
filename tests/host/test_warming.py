"""A warm-up lists exactly what calls over its range need."""

import pytest
import torch

from launch import Communicator, MoeLayer, Norm, Quantized
from launch.ops.flow import dry_run, reload_tables
from launch.problem.gpu import B200, H100
from launch.profiling.models import resolve
from launch.tuning import tables
from tests.host.support import MODEL, empty, tactic

MOST = 20000
COUNTS = sorted({*range(1, 70), *range(70, MOST, 397), *(2**p + d for p in range(15) for d in (0, 1)), MOST})


def routed(model, tokens):
    return (empty(tokens, model.hidden), empty(tokens, model.experts)), {"deterministic": False}


def chosen_and_quantized(model, tokens):
    x = Quantized(
        empty(tokens, model.hidden, dtype=torch.float8_e4m3fn), empty(tokens, 16, dtype=torch.float32)
    )
    choices = empty(tokens, model.top_k, dtype=torch.int64), empty(tokens, model.top_k)
    return (x, *choices), {"shared": empty(tokens, model.hidden), "num_tokens": empty(1, dtype=torch.int32)}


COMM = Communicator.local(8, max_tokens=MOST, hidden=7168, device="meta")[0]


def summed(model, tokens):
    inputs, _ = routed(model, tokens)
    return inputs, {"comm": COMM, "norm": Norm(residual=inputs[0]), "out": inputs[0]}


@pytest.mark.parametrize(
    ("preset", "options", "call", "gpu"),
    [
        ("llama4-maverick", {"tp": 8}, routed, H100),
        ("qwen3-next", {}, routed, B200),
        ("qwen3-30b-a3b", {"quant": "fp8_block"}, chosen_and_quantized, H100),
        ("deepseek-v3", {"tp": 8}, summed, H100),
    ],
)
def test_it_lists_the_kernels_of_every_count(preset, options, call, gpu):
    model = resolve(preset, **options)
    layer = MoeLayer(model.make_experts("meta"), model.make_router("meta"))
    inputs, keywords = call(model, 3)
    with dry_run(gpu) as warmed:
        layer.warm_up(MOST, *inputs, **keywords)
    with dry_run(gpu) as needed:
        for inputs, keywords in (call(model, tokens) for tokens in COUNTS):
            layer(*inputs, **keywords)
    assert set(warmed) == set(needed)


def test_it_refuses_what_a_call_would():
    model = resolve()
    layer = MoeLayer(model.make_experts("meta"), model.make_router("meta"))
    inputs, _ = routed(model, 3)
    with dry_run():
        with pytest.raises(ValueError, match="max_tokens=0"):
            layer.warm_up(0, *inputs)
        with pytest.raises(ValueError, match="workspace has 1048576 bytes"):
            layer.warm_up(4096, *inputs, workspace=empty(2**20, dtype=torch.uint8))


def test_it_covers_the_counts_around_a_partial_tables_buckets(profiles):
    entries = {tokens: tables.Entry(tactic(width), {}) for tokens, width in [(21, 48), (96, 80), (110, 112)]}
    tables.save(tables.Key(H100, MODEL.shape), entries, profiles)
    reload_tables()
    layer = MoeLayer(MODEL.make_experts("meta"), MODEL.make_router("meta"))
    with dry_run() as warmed:
        layer.warm_up(300, *routed(MODEL, 3)[0])
    with dry_run() as needed:
        for tokens in range(1, 301):
            layer(*routed(MODEL, tokens)[0])
    assert set(warmed) == set(needed)
