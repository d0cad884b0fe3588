"""The router's linear layer, the shared expert and the reports: compiled, saved, moved and misused."""

import copy
import io
import pickle

import pytest
import torch

from launch import Experts, MoeLayer, Router, fused_experts, fused_moe, quantize_experts
from launch.ops.flow import dry_run
from tests.gpu.support import make_experts
from tests.integration.support import COUNT, HIDDEN, TOP_K, assert_same_bits, choices_on, experts_on, randn
from tests.integration.test_ops import Recorder


def parts_on(device, quant=None, router_dtype=torch.bfloat16):
    """A quantised shared expert, beside routed ones that are not, has launches of its own."""
    shared = make_experts(1, HIDDEN, 128)
    linear = {
        "weight": randn(device, COUNT, HIDDEN, dtype=router_dtype) / 8,
        "weight_bias": randn(device, COUNT),
    }
    return {
        "experts": experts_on(device),
        "router": Router(TOP_K, **linear),
        "shared_expert": MoeLayer(quantize_experts(shared, quant) if quant else shared).to(device).experts,
        "shared_gate": randn(device, HIDDEN) / 8,
    }


def with_reports(layer, x, load):
    ids = torch.empty(len(x), TOP_K, dtype=torch.int32, device=x.device)
    weights = torch.empty(len(x), TOP_K, device=x.device)
    return layer(x, out_ids=ids, out_weights=weights, expert_load=load), ids, weights


def no_load(device):
    return torch.zeros(COUNT, dtype=torch.int32, device=device)


def test_the_module_is_the_two_calls(device):
    parts, x, choices = parts_on(device), randn(device, 5, HIDDEN), choices_on(device, 5)
    layer = MoeLayer(**parts)
    assert_same_bits(layer(x), fused_moe(x, None, **parts))
    held = {name: getattr(layer, name) for name in parts}
    assert_same_bits(layer(x), fused_moe(x, None, **held))
    del parts["router"]
    assert_same_bits(layer(x, *choices), fused_experts(x, *choices, **parts))


def test_the_op_declares_what_it_writes_and_passes_opcheck(device):
    layer, load = MoeLayer(**parts_on(device)), no_load(device)
    with Recorder() as calls:
        results = with_reports(layer, randn(device, 5, HIDDEN), load)
    ((op, (inputs, outputs, *options)),) = calls
    assert {tensor.data_ptr() for tensor in outputs} == {tensor.data_ptr() for tensor in [*results, load]}
    torch.library.opcheck(op, (inputs, [torch.zeros_like(tensor) for tensor in outputs], *options))


@pytest.mark.parametrize("is_module", [True, False])
def test_one_graph_serves_every_token_count_and_counts_each_choice_once(device, is_module):
    parts, backend = parts_on(device), "inductor" if device == "cuda" else "aot_eager"
    layer = MoeLayer(**parts) if is_module else lambda x, **reports: fused_moe(x, None, **parts, **reports)
    compiled = torch.compile(with_reports, backend=backend, fullgraph=True, dynamic=True)
    load, chosen = no_load(device), []
    for tokens in [5, 300, 1]:  # torch specialises on a size of 1
        x = randn(device, tokens, HIDDEN)
        expected = with_reports(layer, x, no_load(device))
        with torch.compiler.set_stance("fail_on_recompile" if tokens == 300 else "default"):
            assert_same_bits(compiled(layer, x, load), expected)
        chosen.append(expected[1].flatten())
    assert load.tolist() == torch.cat(chosen).bincount(minlength=COUNT).tolist()


def test_a_compiled_call_is_kept_for_its_count_alone(device):
    layer, load = MoeLayer(**parts_on(device)), no_load(device)

    @torch.compile(backend="aot_eager", fullgraph=True)
    def count(x):
        with_reports(layer, x, load)

    count(randn(device, 5, HIDDEN))
    assert load.sum() == 5 * TOP_K


@pytest.mark.parametrize("quant", [None, "fp8_block"])
def test_copies_keep_the_router_and_the_shared_expert(device, quant):
    saved, x = MoeLayer(**parts_on(device, quant)), randn(device, 5, HIDDEN)
    shared = ["w13", "w2", "w13_scale", "w2_scale"] if quant else ["w13", "w2"]
    names = {"w13", "w2", "router_weight", "router_weight_bias", "shared_gate"}
    assert set(saved.state_dict()) == names | {f"shared_{name}" for name in shared}
    torch.save(saved.state_dict(), file := io.BytesIO())
    filled, assigned = (
        MoeLayer(**parts_on("meta", quant)).to_empty(device=device),
        MoeLayer(**parts_on("meta", quant)),
    )
    for layer in [filled, assigned]:
        layer.load_state_dict(torch.load(io.BytesIO(file.getvalue())), assign=layer is assigned)
    torch.save(saved, file := io.BytesIO())
    copies = [
        filled,
        assigned,
        copy.deepcopy(saved),
        torch.load(io.BytesIO(file.getvalue()), weights_only=False),
    ]
    if not quant:  # torch cannot read an FP8 tensor from a plain pickle
        copies.append(pickle.loads(pickle.dumps(saved)))
    for layer in copies:
        assert layer.router_weight.data_ptr() != saved.router_weight.data_ptr()
        assert_same_bits(layer(x), saved(x))


@pytest.mark.parametrize(("quant", "router_dtype"), [(None, torch.bfloat16), ("fp8_block", torch.float32)])
def test_a_cast_leaves_codes_scales_and_an_fp32_router(device, quant, router_dtype):
    layer = MoeLayer(**parts_on("cpu", quant, router_dtype))
    before = copy.deepcopy(layer).to(device).state_dict()
    layer.to(device, torch.float16)
    for name, tensor in before.items():
        assert_same_bits(getattr(layer, name), tensor.half() if tensor.dtype == torch.bfloat16 else tensor)
    with dry_run():
        assert layer(randn(device, 5, HIDDEN, dtype=torch.float16)).dtype == torch.float16


@pytest.mark.parametrize("source", ["router_weight", "shared_w2", "shared_gate"])
def test_a_backward_pass_raises(device, source):
    layer = MoeLayer(**parts_on(device))
    getattr(layer, source).requires_grad_()
    with pytest.raises(RuntimeError, match="cute-moe is for inference only"):
        layer(randn(device, 5, HIDDEN)).sum().backward()


def zeros(device, *shape, dtype=torch.bfloat16):
    return torch.zeros(shape, dtype=dtype, device=device)


def shared_of(device, count=1, hidden=HIDDEN, dtype=torch.bfloat16):
    return Experts(
        zeros(device, count, 256, hidden, dtype=dtype), zeros(device, count, hidden, 128, dtype=dtype)
    )


MISMATCHES = [
    ("router", lambda d: Router(2, weight=zeros(d, 9, HIDDEN)), r"router_weight has shape \[9, 256\]"),
    ("router", lambda d: Router(2, weight=zeros(d, COUNT, 128)), r"router_weight has shape \[8, 128\]"),
    ("router", lambda d: Router(2), "the router has no weight"),
    ("router", lambda d: Router(2, weight=zeros("meta", COUNT, HIDDEN)), "router_weight is on meta"),
    ("shared_expert", lambda d: shared_of(d, count=2), "shared_expert holds 2 experts"),
    ("shared_expert", lambda d: shared_of(d, hidden=128), "shared_expert has H=128"),
    ("shared_expert", lambda d: shared_of(d, dtype=torch.float16), "shared_w13 is float16"),
    ("shared_expert", lambda d: shared_of("meta"), "shared_w13 is on meta"),
    ("shared_expert", lambda d: None, "needs shared_expert"),
    ("shared_gate", lambda d: zeros(d, 128), r"shared_gate has shape \[128\]"),
    ("shared_gate", lambda d: zeros("meta", HIDDEN), "shared_gate is on meta"),
    ("out_weights", lambda d: zeros(d, 5, 3, dtype=torch.float32), r"out_weights has shape \[5, 3\]"),
    ("out_weights", lambda d: zeros(d, 5, TOP_K), "out_weights is bfloat16"),
    ("expert_load", lambda d: no_load(d)[1:], r"expert_load has shape \[7\]"),
    ("expert_load", lambda d: no_load(d).long(), "expert_load is int64"),
    ("expert_load", lambda d: no_load("meta"), "expert_load is on meta"),
]


@pytest.mark.parametrize(("name", "make", "message"), MISMATCHES)
def test_a_mismatch_raises_before_any_launch(device, name, make, message):
    parts, keywords = (
        parts_on(device),
        {"out": zeros(device, 5, HIDDEN), "expert_load": (load := no_load(device))},
    )
    (parts if name in parts else keywords)[name] = make(device)
    with pytest.raises((TypeError, ValueError), match=message):
        MoeLayer(**parts)(randn(device, 5, HIDDEN), **keywords)
    assert not keywords["out"].any()
    assert not load.any()
