"""Graphs, streams, threads and overlapped launches."""

import contextlib
import functools
import itertools
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.cuda import green_contexts

import launch
from launch import Norm, Router, fused_experts, fused_moe
from launch.ops.flow import forget_plans
from tests.gpu.late_copy import copy_late
from tests.gpu.support import (
    DECODE,
    FAMILIES,
    SMALL,
    assert_same,
    check_layer,
    make_experts,
    make_inputs,
    stop_if_dry,
)


def capture(call):
    stop_if_dry()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = call()
    return graph, result


@pytest.mark.parametrize("tactic", [SMALL, DECODE], ids=str)
def test_a_graph_survives_larger_calls_and_freed_caches(tactic):
    experts = make_experts()
    small = make_inputs(4, experts)
    expected = check_layer(*small, experts, tactic)
    graph, result = capture(lambda: fused_experts(*small, experts, tactic=tactic))
    check_layer(*make_inputs(4096, experts), experts)
    forget_plans()
    torch.cuda.empty_cache()
    bystanders = [torch.full((size,), 7, dtype=torch.uint8) for size in [512, 4096, 2**16, 2**20, 2**24] * 8]
    graph.replay()
    assert_same(result, expected)
    assert all(bool((tensor == 7).all()) for tensor in bystanders)


@pytest.mark.parametrize(("tokens", "tactic"), [(4, SMALL), (700, SMALL), (4, DECODE)], ids=str)
def test_a_replay_sees_new_inputs_weights_and_count(tokens, tactic):
    experts, x, logits = make_experts(), torch.randn(tokens, 128).bfloat16(), torch.randn(tokens, 4)
    count = torch.tensor(tokens, dtype=torch.int32)
    call = functools.partial(fused_moe, x, logits, experts, Router(2), num_tokens=count, tactic=tactic)
    before = call()
    graph, result = capture(call)
    for tensor in (x, logits, experts.w13, experts.w2):
        tensor.normal_(std=0.2)
    count -= 2
    graph.replay()
    assert_same(result, call())
    assert not torch.equal(result, before)


@pytest.mark.parametrize("tactic", FAMILIES, ids=str)
def test_chained_calls_give_the_same_bits_every_time(tactic):
    """Each call's input is the last one's output, and its scratch is the last one's too."""
    experts, x, logits = make_experts(16, 512, 256), torch.randn(600, 512).bfloat16(), torch.randn(6, 600, 16)

    def chain(between=lambda: None):
        y = x
        for layer in logits:
            y = fused_moe(y, layer, experts, Router(4), shared=x, tactic=tactic)
            between()
        return y

    chain()
    graph, result = capture(chain)
    expected = chain(torch.cuda.synchronize)
    for _ in range(200):
        graph.replay()
        assert torch.equal(result, expected)


def test_nothing_synchronises_with_the_host():
    experts = make_experts()
    inputs = make_inputs(3000, experts)
    check_layer(*inputs, experts)
    stop_if_dry()
    torch.cuda._sleep(10**9)
    fused_experts(*inputs, experts, tactic=SMALL)
    assert not torch.cuda.current_stream().query()


def test_threads_with_a_stream_each():
    experts = make_experts(8, 512, 256)
    batches = [make_inputs(900, experts) for _ in range(4)]
    expected = [check_layer(*batch, experts) for batch in batches]
    stop_if_dry()
    torch.cuda.synchronize()

    def work(batch, stream):
        with torch.cuda.stream(stream):
            return [fused_experts(*batch, experts, tactic=SMALL) for _ in range(50)]

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(work, batches, [torch.cuda.Stream() for _ in batches]))
    torch.cuda.synchronize()
    for outputs, wanted in zip(results, expected, strict=True):
        assert all(torch.equal(output, wanted) for output in outputs)


def test_a_thread_that_has_never_used_cuda():
    experts = make_experts()
    inputs = make_inputs(11, experts)
    expected = check_layer(*inputs, experts)
    stop_if_dry()
    with ThreadPoolExecutor(1) as pool:
        assert_same(pool.submit(fused_experts, *inputs, experts, tactic=SMALL).result(), expected)


@pytest.mark.parametrize("tactic", [SMALL, DECODE], ids=str)
@pytest.mark.parametrize("own_stream", [False, True])
def test_calls_in_a_green_context_follow_the_work_before_them(tactic, own_stream):
    experts, (source, x), logits = make_experts(), torch.randn(2, 9, 128).bfloat16(), torch.randn(9, 4)
    call = functools.partial(fused_moe, x, logits, experts, Router(2), norm=Norm(), tactic=tactic)
    x.copy_(source)
    expected = call().out
    stop_if_dry()
    green = green_contexts.GreenContext.create(num_sms=32, device_id=torch.cuda.current_device())
    torch.cuda.synchronize()
    with contextlib.ExitStack() as stack:
        if own_stream:
            stack.enter_context(torch.cuda.stream(green.Stream()))
        else:
            green.set_context()
            stack.callback(green.pop_context)
        for _ in range(20):
            x.zero_()
            torch.cuda._sleep(10**6)
            x.copy_(source)
            assert_same(call().out, expected)


def test_calls_after_a_signal_handlers_exception_go_to_their_own_streams():
    experts = make_experts()
    x, ids, weights = make_inputs(300, experts)
    source, expected = x.clone(), check_layer(x, ids, weights, experts)
    stop_if_dry()
    torch.cuda.synchronize()
    call = functools.partial(fused_experts, x, ids, weights, experts, tactic=SMALL)
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for delay, stream in zip(range(1, 300), itertools.cycle([torch.cuda.Stream() for _ in range(2)])):
            with torch.cuda.stream(stream):
                with contextlib.suppress(KeyboardInterrupt):
                    signal.setitimer(signal.ITIMER_REAL, delay * 3e-7 + 1e-6)
                    for _ in range(10):
                        call()
                    signal.setitimer(signal.ITIMER_REAL, 0)
                x.zero_()
                torch.cuda._sleep(10**6)
                x.copy_(source)
                assert_same(call(), expected)
    finally:
        signal.signal(signal.SIGALRM, before)


def test_rising_token_counts_reserve_little_more_than_the_largest_needs():
    experts = make_experts(8, 1024, 512)
    x, ids, weights = make_inputs(8192, experts, 8)
    for tokens in [1, 8192]:
        fused_experts(x[:tokens], ids[:tokens], weights[:tokens], experts, tactic=SMALL)
    stop_if_dry()
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    for rows in (slice(tokens) for tokens in range(64, 8193, 64)):
        fused_experts(x[rows], ids[rows], weights[rows], experts, out=x[rows], tactic=SMALL)
    assert torch.cuda.memory_reserved() - before < 4 * launch.workspace_size(8192, experts, 8)


def check_waits_for(call, tensors):
    expected = call()
    for tensor in tensors:
        words = tensor.view(-1).view(torch.int32)
        source = words.clone()
        words.zero_()
        copy_late(source, words)
        assert_same(call(), expected)


@pytest.mark.parametrize(("tokens", "top_k"), [(8, 1), (8, 2), (1200, 2)])
def test_no_input_is_read_before_its_producer_has_finished(tokens, top_k):
    experts = make_experts(bias=torch.bfloat16, expert_map=torch.tensor([3, 2, 1, 0], dtype=torch.int32))
    x, ids, weights = make_inputs(tokens, experts, top_k)
    logits, router = torch.randn(tokens, 4), Router(top_k, scoring="sigmoid", bias=torch.randn(4))
    count, shared = torch.tensor([tokens - 1], dtype=torch.int32), torch.randn_like(x)
    held = [experts.w13, experts.w2, experts.b13, experts.b2, experts.expert_map]

    check_waits_for(lambda: launch.route(logits, router), [logits, router.bias])
    check_waits_for(
        lambda: fused_moe(x, logits, experts, router, shared=shared, num_tokens=count, tactic=SMALL),
        [x, logits, router.bias, shared, count, *held],
    )
    check_waits_for(lambda: fused_experts(x, ids, weights, experts, tactic=SMALL), [x, ids, weights, *held])
    order = launch.sort_by_expert(ids, weights, experts)
    h = launch.grouped_gemm1(x, order, experts, tactic=SMALL)
    check_waits_for(lambda: launch.grouped_gemm1(x, order, experts, tactic=SMALL), [x, *order, *held])
    check_waits_for(lambda: launch.grouped_gemm2(h, order, experts, tactic=SMALL), [h, *order, *held])
