"""`load_layer`, which puts a block's router, routed experts and shared expert together."""

import os

import torch
from torch import Tensor

from launch.api.experts import Experts
from launch.api.module import MoeLayer
from launch.api.router import Router
from launch.arguments.checks import expect_integer
from launch.arguments.operands import FLOATS, dtype_name
from launch.problem.routing import RouterOptions
from launch.weights.config import Reading, read_config
from launch.weights.families import Fields
from launch.weights.load.experts import Share, load_experts
from launch.weights.load.files import Checkpoint
from launch.weights.load.names import Block, find_block
from launch.weights.load.source import Source


def _check_runnable(reading: Reading) -> None:
    """Raises for all that the commands only warn of, since a layer must compute what its model does."""
    lacking = [
        f"{cause}, which is not supported" for cause in [*reading.unsupported.values(), *reading.block_steps]
    ]
    if causes := lacking + reading.cautions:
        raise ValueError("; ".join(causes))


def _read_loose(
    checkpoint: Checkpoint, block: Block, fields: Fields, device: torch.device
) -> dict[str, Tensor]:
    """Returns the router's tensors and the shared expert's gate, which every rank has whole."""
    experts, hidden = fields["experts"], fields["hidden"]
    shapes = {
        "router_weight": (experts, hidden),
        "router_weight_bias": (experts,),
        "selection_bias": (experts,),
        "shared_gate": (hidden,),
    }
    wanted = fields | {
        "router_weight": True,
        "shared_gate": fields.get("shared_gate") and fields["shared_intermediate"],
    }
    tensors = {}
    for role, shape in shapes.items():
        if (name := block.loose.get(role)) is None:
            if wanted.get(role):
                raise ValueError(f"{block.name} lacks the {role.replace('_', ' ')} that its model has")
            continue
        if not wanted.get(role):
            raise ValueError(f"it has {name}, but by its config the model has no {role.replace('_', ' ')}")
        tensor = checkpoint.tensor(name)
        if tensor.shape not in [shape, (1, *shape)] or tensor.dtype not in FLOATS:
            raise ValueError(
                f"{name} is {dtype_name(tensor.dtype)} {list(tensor.shape)}; by the config it must be "
                f"{list(shape)}, in bf16, fp16 or fp32"
            )
        tensors[role] = tensor.reshape(shape).to(device, copy=True)
    return tensors


def _router(fields: Fields, tensors: dict[str, Tensor]) -> Router:
    router = Router(
        **{name: fields[name] for name in RouterOptions._fields if name in fields},
        bias=tensors.get("selection_bias"),
        weight=tensors["router_weight"],
        weight_bias=tensors.get("router_weight_bias"),
    )
    router._options.check_experts(fields["experts"])
    return router


def _shared_expert(checkpoint: Checkpoint, block: Block, reading: Reading, share: Share) -> Experts | None:
    width = reading.fields["shared_intermediate"]
    if not block.shared:
        if width:
            raise ValueError(f"{block.name} lacks the shared expert that its config gives it")
        return None
    if not width:
        raise ValueError(f"{block.name} has a shared expert, but its config gives it none")
    alone = {"experts": 1, "intermediate": width, "weight_on_input": False}
    fields = reading.fields | reading.shared_fields | alone
    source = Source(checkpoint, block.shared, fields, reading.scheme)
    return load_experts(source, fields, share._replace(experts=range(1)))


def _routed_experts(checkpoint: Checkpoint, block: Block, reading: Reading, share: Share) -> Experts:
    source = Source(checkpoint, block.routed, reading.fields, reading.scheme)
    experts = load_experts(source, reading.fields, share)
    if reading.fields.get("bias") and (experts.b13 is None or (experts.b2 is None and share.tp_rank == 0)):
        raise ValueError(f"the experts of {block.name} lack the biases that its model has")
    return experts


def _load(checkpoint: Checkpoint, index: int, tp: int, ep: int, rank: int, device: torch.device) -> MoeLayer:
    reading = read_config(checkpoint.config_path, index)
    _check_runnable(reading)
    held, rest = divmod(reading.fields["experts"], ep)
    if rest:
        raise ValueError(f"ep={ep} must divide the {reading.fields['experts']} experts")
    ep_rank, tp_rank = divmod(rank, tp)
    share = Share(range(ep_rank * held, (ep_rank + 1) * held), tp_rank, tp, device)
    block = find_block(checkpoint.files, index)
    loose = _read_loose(checkpoint, block, reading.fields, device)
    return MoeLayer(
        router=_router(reading.fields, loose),
        shared_expert=_shared_expert(checkpoint, block, reading, share),
        shared_gate=loose.get("shared_gate"),
        experts=_routed_experts(checkpoint, block, reading, share),
    )


def load_layer(
    folder: str | os.PathLike[str],
    index: int,
    tp: int = 1,
    ep: int = 1,
    rank: int = 0,
    device: torch.device | str | int = "cuda",
) -> MoeLayer:
    """Returns one rank's part of a checkpoint's MoE block, with its router and its shared expert.

    The ranks' outputs sum to the block's. Weights keep their format and are not rounded again.

    Args:
        folder: Holds config.json and safetensors. Or a model's name on the Hugging Face Hub, from which
            only the files with this block's tensors are downloaded.
        index: The number in the layer's name.
        tp: The ranks that split each expert's intermediate size.
        ep: The groups of such ranks, which split the experts.
        rank: `ep_rank * tp + tp_rank`.
        device: Where the layer is to be.

    Raises:
        FileNotFoundError: A file that the layer needs is missing.
        ValueError: The layer is dense, a file is damaged, or the block has a step or a format that the
            kernels lack.
    """
    for name, value, least in [("index", index, 0), ("tp", tp, 1), ("ep", ep, 1)]:
        expect_integer(name, value, least)
    expect_integer("rank", rank, 0, tp * ep - 1)
    device = torch.empty(0, device=device).device  # which raises before any download if there is none such
    checkpoint = Checkpoint(folder)
    try:
        with torch.device("cpu"):  # whatever the default is, the files' tensors are worked on here
            return _load(checkpoint, index, tp, ep, rank, device)
    except (ValueError, TypeError, AttributeError) as error:  # the last two from a config's wrong types
        raise ValueError(f"layer {index} of {folder} cannot be loaded: {error}") from error
