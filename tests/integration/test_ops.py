"""The calls as custom ops, and under `torch.compile`."""

import gc

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

import launch
from launch import Communicator, ExpertOutputs, Experts, Norm, Quantized, Router
from launch.ops.flow import dry_run
from tests.gpu.support import SMALL
from tests.integration.support import HIDDEN, assert_same_bits, experts_on, inputs_on, randn, router_on


def steps(x, logits, experts, router, _):
    order = launch.sort_by_expert(*launch.route(logits, router), experts)
    h = launch.grouped_gemm1(x, order, experts, tactic=SMALL)
    rows = launch.grouped_gemm2(
        launch.grouped_gemm1(x.repeat(2, 1), order.offsets, experts), order[0], experts
    )
    return order, launch.grouped_gemm2(h, order, experts, shared=x), rows


def in_place(x, logits, experts, router, gamma):
    residual, ids = x.flip(0), torch.empty(len(x), router.top_k, dtype=torch.int32, device=x.device)
    norm = Norm(weight=gamma, residual=residual, residual_out=residual, eps=1e-5)
    launch.fused_moe(x, logits, experts, router, out=x, out_ids=ids, norm=norm)
    return residual, ids


def built_inside(x, logits, experts, router, gamma):
    clamped = Experts(experts.w13, experts.w2, layout="up_gate", limit=0.5)
    return launch.fused_experts(x, *launch.route(logits, Router(3, scale=router.scale)), clamped, shared=x)


def norms(x, logits, experts, router, gamma):
    swizzled = Norm(quant="nvfp4_swizzled", quant_scale=gamma[:1].float().abs(), outputs=["quant"])
    source = ExpertOutputs(torch.stack([x, -2 * x]), logits[:, :2].T)
    return launch.allreduce(x, None, swizzled), launch.allreduce(source, None, Norm(weight=gamma, residual=x))


def quantized(x, logits, experts, router, gamma):
    normed = launch.allreduce(x, None, Norm(weight=gamma, quant="fp8_block"))
    return launch.fused_moe(Quantized(normed.quant, normed.scales), logits, experts, router)


PROGRAMS = [steps, in_place, built_inside, norms, quantized]


def constants_of(program, device):
    experts = experts_on(device, "fp8_block" if program is quantized else None)
    return experts, router_on(device), randn(device, HIDDEN)


class Recorder(TorchDispatchMode):
    def __enter__(self):
        self.calls = []
        return super().__enter__().calls

    def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
        if op.namespace == "cute_moe":
            self.calls.append((op, arguments))
        return op(*arguments, **(keywords or {}))


def test_every_op_passes_opcheck(device):
    with Recorder() as calls:
        for program in [steps, in_place, built_inside, norms]:
            program(*inputs_on(device, 40), *constants_of(program, device))
    names = "route sort_by_expert grouped_gemm1 grouped_gemm2 fused_moe fused_experts allreduce"
    assert {op.name() for op, _ in calls} == {f"cute_moe::{name}" for name in names.split()}
    for op, (inputs, outputs, *options) in calls:
        if all(tensor.dtype != torch.float8_e4m3fn for tensor in outputs):  # opcheck cannot compare those
            torch.library.opcheck(op, (inputs, [torch.zeros_like(t) for t in outputs], *options))


@pytest.mark.parametrize("program", PROGRAMS)
def test_one_graph_serves_every_token_count_with_the_eager_bits(device, program):
    backend = "inductor" if device == "cuda" or program is in_place else "aot_eager"
    compiled = torch.compile(program, backend=backend, fullgraph=True, dynamic=True)
    constants = constants_of(program, device)
    for tokens in [40, 3, 700, 1]:  # torch specialises on a size of 1
        x, logits = inputs_on(device, tokens)
        expected = program(eager_x := x.clone(), logits, *constants)
        with torch.compiler.set_stance("fail_on_recompile" if tokens in [3, 700] else "default"):
            assert_same_bits((compiled(x, logits, *constants), x), (expected, eager_x))


def test_a_graph_is_not_reused_for_other_options(device):
    compiled = torch.compile(launch.fused_moe, backend="aot_eager", fullgraph=True, dynamic=True)
    whole, inputs = experts_on(device), inputs_on(device, 40)
    for top_k, scale, limit in [(2, 1.5, 0.5), (2, 2.5, 0.5), (2, 2.5, 0.25), (3, 2.5, 0.25)]:
        constants = Experts(whole.w13, whole.w2, limit=limit), Router(top_k, scale=scale)
        assert_same_bits(compiled(*inputs, *constants), launch.fused_moe(*inputs, *constants))


def test_a_compiled_call_refuses_what_an_eager_one_does(device):
    @torch.compile(backend="aot_eager", fullgraph=True)
    def layer(x, logits, w13, w2):
        return launch.fused_moe(x, logits, Experts(w13, w2, activation="tanh"), Router(2))

    experts = experts_on(device)
    with pytest.raises(ValueError, match="activation='tanh'"):
        layer(*inputs_on(device, 4), experts.w13, experts.w2)


def test_an_op_refuses_an_output_of_the_wrong_size(device):
    with Recorder() as calls:
        launch.route(inputs_on(device, 4)[1], Router(2))
    ((op, (inputs, (ids, weights), *options)),) = calls
    with pytest.raises(ValueError, match=r"topk_ids has shape \[3, 2\]"):
        op(inputs, [ids[:3], weights], *options)


def test_fake_tensors_get_their_shapes():
    with FakeTensorMode():
        x, logits = inputs_on("cpu", 5)
        normed = launch.fused_moe(x, logits, experts_on("cpu"), Router(2), norm=Norm(quant="fp8_block"))
    assert [None if part is None else part.shape for part in normed] == [(5, 256), None, (5, 256), (5, 2)]


def test_a_sum_over_ranks_is_kept_though_this_rank_does_not_use_it():
    comm, x = Communicator.local(2, max_tokens=8, hidden=HIDDEN, device="cpu")[0], randn("cpu", 4, HIDDEN)

    @torch.compile(backend="aot_eager", fullgraph=True)
    def ignore_the_sum(x, comm):
        launch.allreduce(x, comm)
        return x

    with dry_run() as specs:
        ignore_the_sum(x, comm)
    assert [spec.exchange.world for spec in specs] == [2]


def test_a_graph_that_outlives_its_communicator_says_so():
    with dry_run():
        with Recorder() as calls:
            launch.allreduce(
                randn("cpu", 4, 8), Communicator.local(2, max_tokens=8, hidden=8, device="cpu")[0]
            )
        gc.collect()
        ((op, arguments),) = calls
        with pytest.raises(RuntimeError, match="no longer exists"):
            op(*arguments)
