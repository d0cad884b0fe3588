import torch

from launch import Tactic, Tile
from launch.planning.calls import plan_layer
from launch.planning.operand import operands_of
from launch.runtime.dispatch import H100
from launch.tuning.models import Model

MODEL = Model(experts=8, top_k=2, hidden=256, intermediate=128)


def tactic(tokens):
    return Tactic(gemm1=Tile(tokens=tokens, channels=64), gemm2=Tile(tokens=tokens, channels=128))


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def layer_plan(tokens, model=MODEL, routed=True, choice=None, deterministic=True, gpu=H100, **tensors):
    experts, router = model.make_experts("meta"), model.make_router("meta")
    if routed:
        tensors |= {"logits": empty(tokens, model.experts), "bias": router.bias}
    else:
        ids = empty(tokens, model.top_k, dtype=torch.int32)
        tensors |= {"topk_ids": ids, "topk_weights": empty(tokens, model.top_k)}
    operands = operands_of({"x": empty(tokens, model.hidden), **experts._tensors, **tensors})
    return plan_layer(
        gpu,
        operands,
        experts._options,
        router._options if routed else None,
        choice or tactic(16),
        deterministic,
    )
