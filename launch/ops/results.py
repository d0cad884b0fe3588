"""The shapes and types of each call's results. Nothing here makes a symbolic token count concrete."""

import torch

from launch.arguments.names import Outputs, Tensors
from launch.problem.allreduce import AllreduceOptions
from launch.problem.finalize import NormOptions, quant_outputs
from launch.problem.layer import LayerOptions
from launch.problem.routing import RouterOptions, route_outputs, sort_outputs
from launch.problem.steps import GemmOptions
from launch.problem.weights import ExpertOptions


def _finalized(shape: tuple[int, ...], dtype: torch.dtype, norm: NormOptions | None) -> Outputs:
    if norm is None:
        return {"out": (shape, dtype)}
    names = {"out": "out", "residual": "residual_out"}
    rows: Outputs = {name: (shape, dtype) for output, name in names.items() if output in norm.outputs}
    return rows | quant_outputs(norm.quant, *shape) if norm.quant else rows


def of_route(tensors: Tensors, router: RouterOptions) -> Outputs:
    return route_outputs(tensors["logits"].shape[0], router.top_k)


def of_layer(tensors: Tensors, options: LayerOptions) -> Outputs:
    return _finalized(tuple(tensors["x"].shape), options.quantized_from or tensors["x"].dtype, options.norm)


def of_allreduce(tensors: Tensors, options: AllreduceOptions) -> Outputs:
    given = tensors["rows" if "rows" in tensors else "x"]
    return _finalized(tuple(given.shape[-2:]), given.dtype, options.norm)


def of_sort(tensors: Tensors, options: ExpertOptions) -> Outputs:
    return sort_outputs(tensors["w2"].shape[0], *tensors["topk_ids"].shape)


def of_gemm1(tensors: Tensors, options: GemmOptions) -> Outputs:
    rows = tensors["token_of_row" if "token_of_row" in tensors else "x"].shape[0]
    columns = options.experts.format.depth_of(tensors["w2"])
    return {"out": ((rows, columns), options.quantized_from or tensors["x"].dtype)}


def of_gemm2(tensors: Tensors, options: GemmOptions) -> Outputs:
    rows = tensors["row_of_slot" if "row_of_slot" in tensors else "h"].shape[0]
    return {"out": ((rows, tensors["w2"].shape[1]), options.quantized_from or tensors["h"].dtype)}
