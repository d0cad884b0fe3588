"""Cuts experts for tensor parallelism."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from launch.api.experts import Experts
from launch.arguments.checks import expect_integer, expect_type
from launch.formats.base import Cut, Stored


def views_of(tensor: Tensor, cut: Cut) -> list[Tensor]:
    """Returns the views that make up a cut, in their order along its dimension."""
    parts = tensor.detach().chunk(cut.halves, cut.dim)
    return [part.narrow(cut.dim, span.start, len(span)) for part in parts for span in cut.spans]


def cuts_of_rank(experts: Experts, rank: int, world_size: int) -> dict[str, Cut]:
    """Returns a rank's part of each tensor that it does not get whole."""
    form, given, w13 = experts._options.format, experts._tensors, experts._weights().w13
    columns = form.columns_of_rank(Stored.among(given, "w2"), rank, world_size)
    if w13.pairs and w13.pairs.is_interleaved:
        rows = Cut(1, [range(2 * span.start, 2 * span.stop) for span in columns])
    else:
        rows = Cut(1, columns, halves=2 if w13.pairs else 1)

    cuts = {"b13": rows, "h_smooth": Cut(-1, columns)}
    for name, cut in [("w13", rows), ("w2", Cut(2, columns))]:
        cuts |= form.cut(cut, Stored.among(given, name)).by_name(name)
    return {name: cut for name, cut in cuts.items() if name in given}


def shard_experts(experts: Experts, rank: int, world_size: int) -> Experts:
    """Returns one rank's share for tensor parallelism. The ranks' outputs sum to the layer's.

    Gate and up are cut separately, and only rank 0 keeps the down bias. Nothing is quantised again:
    with block scales a rank gets whole blocks, and then at most a part of one more. With 4-bit weights
    it gets whole groups, so the shares may be unequal.
    """
    expect_type("experts", experts, Experts)
    expect_integer("world_size", world_size, 1)
    expect_integer("rank", rank, 0, world_size - 1)
    shards: dict[str, Any] = {
        name: torch.cat(views_of(experts._tensors[name], cut), cut.dim)
        for name, cut in cuts_of_rank(experts, rank, world_size).items()
    }
    return dataclasses.replace(experts, **shards, b2=experts.b2 if rank == 0 else None)
