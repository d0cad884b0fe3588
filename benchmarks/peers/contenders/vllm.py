"""vLLM's Triton kernel, with its shipped or its default config. The sort is not timed."""

import functools
import json
from types import SimpleNamespace
from typing import Any

import triton.language as tl
from torch import Tensor

from benchmarks.peers.archives import unpacked
from benchmarks.peers.contenders import glue, wheel
from benchmarks.peers.workload import Batch, Call, Weights


@functools.cache
def _vllm() -> SimpleNamespace:
    hopper = SimpleNamespace(
        is_cuda=lambda: True,
        is_rocm=lambda: False,
        is_integrated_gpu=lambda _: False,
        is_device_capability=lambda cc: cc == 90,
        is_device_capability_family=lambda cc: cc == 90,
    )
    utils = wheel.definitions(
        "fused_moe/utils.py", "enable_swap_ab", functools=functools, current_platform=hopper
    )
    return wheel.definitions(
        "fused_moe/fused_moe.py",
        "write_zeros_to_output fused_moe_kernel invoke_fused_moe_triton_kernel "
        "get_default_config _prepare_expert_assignment",
        envs=SimpleNamespace(VLLM_BATCH_INVARIANT=False),
        current_platform=hopper,
        enable_swap_ab=utils.enable_swap_ab,
        resolve_moe_use_td=lambda: False,  # Its default on NVIDIA.
        warn_if_moe_use_td_ineffective=lambda *_, **__: None,
        set_triton_allocator=lambda _: None,  # Its descriptors are built on the host.
        moe_align_block_size=_align_block_size,
    )


def _align_block_size(ids: Tensor, block: int, experts: int, *_: Any, **__: Any) -> tuple[Tensor, ...]:
    layout = glue.sort_slots(ids, experts, block)
    total = ids.new_tensor([len(layout.slot_of_row)])
    return layout.slot_of_row, layout.expert_of_row[::block].contiguous(), total


def _vllm_tuned(experts: int, inter: int, tokens: int, fp8: bool) -> dict[str, int] | None:
    dtype = ",dtype=fp8_w8a8,block_shape=[128,128]" if fp8 else ""
    for device in ("H100_80GB_HBM3", "H100", "H200"):
        name = f"E={experts},N={inter},device_name=NVIDIA_{device}{dtype}.json"
        if (path := unpacked("vllm") / "fused_moe" / "configs" / name).exists():
            table = {int(k): v for k, v in json.loads(path.read_text()).items() if k.isdigit()}
            return table[min(table, key=lambda m: abs(m - tokens))]
    return None


def prepare(batch: Batch, weights: Weights, tuned: bool = True) -> Call:
    """Follows TritonExperts.apply, except for its separately tuned FP8 down projection.

    That applies to one of our shapes, with an H200 config, at 769 to 3584 tokens only.
    """
    (x, topk_ids, topk_weights), (w13, w2, w13_scale, w2_scale) = batch, weights[:4]
    v, fp8 = _vllm(), weights.fp8
    (experts, hidden, inter), (tokens, top_k) = w2.shape, topk_ids.shape
    dtype, block = ("fp8_w8a8", [128, 128]) if fp8 else (None, None)
    default = v.get_default_config(tokens, experts, inter, hidden, top_k, dtype, block)
    config = (tuned and _vllm_tuned(experts, inter, tokens, fp8)) or default
    assignment = v._prepare_expert_assignment(topk_ids, config, tokens, top_k, experts, None)

    def gemm(a: Tensor, a_scale: Tensor | None, w: Tensor, scale: Tensor | None, down: bool) -> Tensor:
        c = x.new_empty(tokens, top_k, w.shape[1])
        v.invoke_fused_moe_triton_kernel(
            a, w, c, a_scale, scale, topk_weights if down else None, *assignment,
            mul_routed_weight=down, top_k=1 if down else top_k, config=config,
            compute_type=getattr(tl, str(x.dtype).removeprefix("torch.")),
            use_fp8_w8a8=fp8, use_int8_w8a8=False, use_int8_w8a16=False, use_int4_w4a16=False,
            per_channel_quant=False, block_shape=block,
        )  # fmt: skip
        return c.flatten(0, 1)

    def call() -> Tensor:
        h = gemm(*(glue.dispatch(x, None, fp8) if fp8 else (x, None)), w13, w13_scale, False)
        y = gemm(*glue.swiglu(h, None, fp8), w2, w2_scale, True)
        return y if top_k == 1 else glue.combine(y, None, topk_weights, is_weighted=True)

    return call
