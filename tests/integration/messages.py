"""The messages of an all-to-all, in plain PyTorch."""

import torch

from launch import Quantized
from launch.reference.formats import quantize_rows

UNWRITTEN = 0xFF


def _as_bytes(rows):
    return torch.empty(rows.shape, dtype=rows.dtype, device=rows.device).copy_(rows).view(torch.uint8)


def _codes_and_scales(x, experts):
    w13 = experts._weights().w13
    if isinstance(x, Quantized):
        return x.codes, x.scales
    if w13.takes_codes and experts.x_scale is None:
        return quantize_rows(x, w13.input_format)
    return x, x.new_empty(len(x), 0, dtype=torch.uint8)


def packed(x, ids, weights, experts, owners, capacity, num_tokens=None):
    """Returns what the packing writes. Every byte of a message that it leaves alone is `UNWRITTEN`."""
    (tokens, top_k), (world, max_tokens, exact) = ids.shape, capacity
    token = torch.arange(tokens)[:, None]
    is_served = (ids >= 0) & (ids < len(owners)) & (token < (tokens if num_tokens is None else num_tokens))
    ranks = torch.where(is_served, owners[ids * is_served], -1)
    goes = (ranks[:, :, None] == torch.arange(world)).any(1)  # [tokens, world]
    if exact:
        rows = (goes.T.flatten().cumsum(0) - 1).view(world, tokens).T
    else:
        rows = torch.arange(world) * max_tokens + token
    slots = goes.int().argsort(dim=1, descending=True, stable=True)[:, :top_k]
    row_of_slot = torch.where(goes, rows, -1).gather(1, slots).int()

    codes, scales = map(_as_bytes, _codes_and_scales(x, experts))
    choices = torch.cat([_as_bytes(torch.where(is_served, ids, -1).int()), _as_bytes(weights.float())], 1)
    contents = torch.cat([codes, choices, scales], 1)
    shape = row_of_slot.numel() if exact else world * max_tokens, -(-contents.shape[1] // 128) * 128
    messages = torch.full(shape, UNWRITTEN, dtype=torch.uint8)
    if not exact:
        told = messages.view(world, max_tokens, -1)[:, :, codes.shape[1] : codes.shape[1] + 8 * top_k]
        told[:, :tokens] = choices
        told[:, tokens:, 4 * top_k :] = 0  # the weights of ids that are -1
    messages[rows[goes], : contents.shape[1]] = contents[token.expand_as(goes)[goes]]
    counts = torch.stack([goes.sum(0), torch.full([world], tokens)], 1).int()
    return {"messages": messages, "row_of_slot": row_of_slot} | ({"counts": counts} if exact else {})
