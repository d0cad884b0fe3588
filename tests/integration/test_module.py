"""`MoeLayer`."""

import copy
import io
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch._dynamo.utils import counters

from launch import MoeLayer, Norm, fused_experts, fused_moe
from launch.ops import flow
from launch.runtime import compiler, driver
from tests.integration.support import (
    HIDDEN,
    assert_same_bits,
    choices_on,
    experts_on,
    inputs_on,
    needs_gpu,
    randn,
    router_on,
)

FORMATS = pytest.mark.parametrize("quant", [None, "fp8_block", "int4"])


def layer_on(device, quant=None):
    return MoeLayer(experts_on(device, quant, bias=torch.bfloat16), router_on(device))


@FORMATS
def test_it_is_the_two_calls_on_the_same_memory(device, quant):
    experts, router, (x, logits) = experts_on(device, quant), router_on(device), inputs_on(device, 9)
    layer, choices, norm = MoeLayer(experts, router), choices_on(device, 9), Norm(residual=x)
    assert layer.w13.data_ptr() == layer.experts.w13.data_ptr() == experts.w13.data_ptr()
    assert_same_bits(layer(x, logits, norm=norm), fused_moe(x, logits, experts, router, norm=norm))
    assert_same_bits(layer(x, logits), fused_moe(x, logits, layer.experts, layer.router))
    for caller in [layer, MoeLayer(experts)]:
        assert_same_bits(caller(x, *choices, shared=x), fused_experts(x, *choices, experts, shared=x))
    with pytest.raises(TypeError, match="need a layer with a router"):
        MoeLayer(experts)(x, logits)


@FORMATS
@pytest.mark.parametrize("assign", [False, True])
def test_its_state_dict_restores_it(device, quant, assign):
    saved, restored, inputs = layer_on(device, quant), layer_on(device, quant), inputs_on(device, 9)
    assert not torch.equal(restored(*inputs), saved(*inputs))
    scales = ["w13_scale", "w2_scale"] if quant else []
    assert list(saved.state_dict()) == ["w13", "w2", "b13", "b2", *scales, "router_bias"]
    torch.save(saved.state_dict(), file := io.BytesIO())
    restored.load_state_dict(torch.load(io.BytesIO(file.getvalue())), assign=assign)
    assert_same_bits(restored(*inputs), saved(*inputs))
    assert_same_bits(copy.deepcopy(saved)(*inputs), saved(*inputs))


@FORMATS
def test_a_cast_converts_only_16_bit_weights_and_biases(device, quant):
    layer, (x, logits) = layer_on("cpu", quant), inputs_on(device, 9)
    before = copy.deepcopy(layer).to(device)
    torch.nn.Sequential(layer).to(device, torch.float16)
    for name, tensor in before.state_dict().items():
        converted = name in ["b13", "b2"] or (name in ["w13", "w2"] and not quant)
        assert_same_bits(getattr(layer, name), tensor.half() if converted else tensor)
    assert_same_bits(layer(x.half(), logits), fused_moe(x.half(), logits, layer.experts, before.router))


def test_it_can_be_built_on_meta_and_filled_later(device):
    source, inputs = layer_on(device, "fp8_block"), inputs_on(device, 9)
    layer = layer_on("meta", "fp8_block").to_empty(device=device)
    layer.load_state_dict(source.state_dict())
    assert_same_bits(layer(*inputs), source(*inputs))


def test_updates_take_effect_at_the_next_call(device):
    layer, inputs = MoeLayer(experts_on(device), router_on(device)), inputs_on(device, 9)
    before = layer(*inputs)
    layer.w2.mul_(2)
    assert_same_bits(layer(*inputs), 2 * before)
    layer.w2 = torch.nn.Parameter(-layer.w2, requires_grad=False)
    assert_same_bits(layer(*inputs), -2 * before)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("source", ["x", "logits", "w2", "residual"])
def test_a_backward_pass_raises(device, compiled, source):
    layer, (x, logits), residual = layer_on(device), inputs_on(device, 9), randn(device, 9, HIDDEN)

    def block(x, logits, residual):
        y = layer(x, logits, shared=x, norm=Norm(residual=residual)).out
        y += x
        return y

    expected = block(x, logits, residual)
    {"x": x, "logits": logits, "w2": layer.w2, "residual": residual}[source].requires_grad_()
    y = (torch.compile(block, backend="aot_eager", fullgraph=True) if compiled else block)(
        x, logits, residual
    )
    assert_same_bits(y, expected)
    with pytest.raises(RuntimeError, match="cute-moe is for inference only"):
        y.sum().backward()


def test_it_can_be_exported_with_any_token_count(device):
    layer, tokens = layer_on(device), torch.export.Dim.DYNAMIC
    shapes = {"x": {0: tokens}, "routing": ({0: tokens},)}
    exported = torch.export.export(layer, inputs_on(device, 9), dynamic_shapes=shapes).module()
    inputs = inputs_on(device, 300)
    assert_same_bits(exported(*inputs), layer(*inputs))


@FORMATS
def test_the_compilers_cuda_graphs_replay_with_new_inputs_and_weights(device, quant, monkeypatch):
    layer, batches = layer_on(device, quant), [inputs_on(device, tokens) for tokens in [9, 300] * 5]
    expected = [layer(*batch) for batch in batches]
    needs_gpu(device)
    compiled = torch.compile(layer, mode="reduce-overhead", fullgraph=True, dynamic=True)
    counters.clear()
    for batch, wanted in zip(batches, expected, strict=True):
        assert_same_bits(compiled(*batch), wanted)
    assert counters["inductor"]["cudagraph_skips"] == 0

    layer.b2.neg_()
    wanted = layer(*batches[0])
    monkeypatch.delattr(flow, "execute")  # a replay does not come back to Python
    assert_same_bits(compiled(*batches[0]), wanted)


def test_threads_share_a_layer_from_its_first_call(device):
    layer, batches = layer_on(device), [inputs_on(device, tokens) for tokens in [1, 9, 9, 300] * 4]
    flow.forget_plans()
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda batch: layer(*batch), batches))
    assert_same_bits(results, [layer(*batch) for batch in batches])


def test_it_follows_its_weights_to_a_second_gpu(device):
    layer, inputs = layer_on(device), inputs_on(device, 9)
    expected = layer(*inputs)
    if device != "cuda" or torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    assert_same_bits(layer.to("cuda:1")(*(t.to("cuda:1") for t in inputs)).to(device), expected)


def test_after_a_warm_up_no_call_compiles_or_loads(device, monkeypatch):
    layer, counts = layer_on(device), [*range(1, 20), 100, 129, 1000, 4097, 5000]
    if device == "cpu":
        with flow.dry_run() as specs:
            layer.warm_up(5000, *inputs_on(device, 2))
        flow.execute.listed += specs
    needs_gpu(device)
    monkeypatch.setattr(driver.device(layer.w2.device.index), "_functions", {})
    flow.forget_plans()
    layer.warm_up(5000, *inputs_on(device, 2))
    monkeypatch.delattr(compiler, "binaries")
    for tokens in counts:
        assert layer(*inputs_on(device, tokens)).isfinite().all()
