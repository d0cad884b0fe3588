"""The shapes and types of each call's results. Nothing here makes a symbolic token count concrete."""

from typing import Any

import torch

from launch.ops.op import Tensors
from launch.planning.allreduce import NormOptions, quant_outputs
from launch.planning.plan import Outputs
from launch.planning.routing import RouterOptions, route_outputs, sort_outputs
from launch.planning.weights import ExpertOptions


def _of_tail(shape: tuple[int, ...], dtype: torch.dtype, norm: NormOptions | None) -> Outputs:
    if norm is None:
        return {"out": (shape, dtype)}
    names = {"out": "out", "residual": "residual_out"}
    rows: Outputs = {name: (shape, dtype) for output, name in names.items() if output in norm.outputs}
    return rows | quant_outputs(norm.quant, *shape) if norm.quant else rows


def of_route(tensors: Tensors, router: RouterOptions) -> Outputs:
    return route_outputs(tensors["logits"].shape[0], router.top_k)


def of_layer(tensors: Tensors, experts: ExpertOptions, norm: NormOptions | None, *_: Any) -> Outputs:
    return _of_tail(tuple(tensors["x"].shape), experts.decoded or tensors["x"].dtype, norm)


def of_allreduce(tensors: Tensors, norm: NormOptions | None, *_: Any) -> Outputs:
    given = tensors["rows" if "rows" in tensors else "x"]
    return _of_tail(tuple(given.shape[-2:]), given.dtype, norm)


def of_sort(tensors: Tensors, *_: Any) -> Outputs:
    return sort_outputs(tensors["w2"].shape[0], *tensors["topk_ids"].shape)


def of_gemm1(tensors: Tensors, experts: ExpertOptions, *_: Any) -> Outputs:
    rows = tensors["token_of_row" if "token_of_row" in tensors else "x"].shape[0]
    return {"out": ((rows, tensors["w2"].shape[2]), experts.decoded or tensors["x"].dtype)}


def of_gemm2(tensors: Tensors, experts: ExpertOptions, *_: Any) -> Outputs:
    rows = tensors["row_of_slot" if "row_of_slot" in tensors else "h"].shape[0]
    return {"out": ((rows, tensors["w2"].shape[1]), experts.decoded or tensors["h"].dtype)}
