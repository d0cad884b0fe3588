import torch

from launch import Tactic, Tile
from launch.arguments.operands import operands_of
from launch.ops import dispatch
from launch.problem.gpu import H100
from launch.problem.layer import Constraints, LayerOptions, check_layer
from launch.profiling.models import Model

MODEL = Model(experts=8, top_k=2, hidden=256, intermediate=128)


def tactic(tokens, decode=False):
    first, second = (Tile(tokens=tokens, channels=channels) for channels in (64, 128))
    return Tactic(gemm1=first, gemm2=second, decode=decode)


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def layer_problem(tokens, model=MODEL, routed=True, choice=None, deterministic=True, **tensors):
    experts, router = model.make_experts("meta"), model.make_router("meta")
    if routed:
        tensors |= {"logits": empty(tokens, model.experts), "bias": router.bias}
    else:
        ids = empty(tokens, model.top_k, dtype=torch.int32)
        tensors |= {"topk_ids": ids, "topk_weights": empty(tokens, model.top_k)}
    operands = operands_of({"x": empty(tokens, model.hidden), **experts._tensors, **tensors})
    constraints = Constraints(choice or tactic(16), deterministic)
    routing = router._options if routed else None
    return check_layer(operands, LayerOptions(experts._options, routing, None, None, None, constraints))


def layer_schedule(*arguments, gpu=H100, **keywords):
    return dispatch.select(gpu, layer_problem(*arguments, **keywords))


def layer_plan(*arguments, gpu=H100, **keywords):
    problem = layer_problem(*arguments, **keywords)
    return dispatch.plan(gpu, problem, dispatch.select(gpu, problem))
