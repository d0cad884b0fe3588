"""Runs a layer whose ranks each have their own tokens: pack, send, the usual layer, send back, and sum.

A received message needs no unpacking. The layer reads x, its scales, the ids and the weights in place, as
views, and its expert map skips the choices that belong to other ranks.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from launch.arguments.names import COMM_STATE, SHARED_PREFIX, WORKSPACE, Outputs, Tensors
from launch.arguments.operands import Operands, operands_of
from launch.comm.all_to_all import AllToAll, Sizes
from launch.ops import coverage, dispatch, flow, results
from launch.ops.op import Op
from launch.ops.workspace import most_block_scratch, most_scratch
from launch.planning.plan import Plan
from launch.problem import LayerProblem, Problem
from launch.problem.all_to_all import (
    OWNERS,
    Message,
    PackOptions,
    PackProblem,
    SumOptions,
    check_pack,
    check_replies,
)
from launch.problem.finalize import NORM_TENSORS
from launch.problem.gpu import Gpu
from launch.problem.layer import LayerOptions, check_layer
from launch.problem.weights import EXPERT_TENSORS
from launch.tuning import selection

_SUM_TENSORS = ("out", "quant", "scales", *NORM_TENSORS)
_SAMPLE_SIZES = Sizes([2], [2], 2)  # any exact sizes would do, but one message has no stride


class ExchangeOptions(NamedTuple):
    layer: LayerOptions
    all_to_all: str  # the name of an `AllToAll`


def _check_workspace(problem: PackProblem, operands: Operands) -> None:
    """Raises unless it is enough for the most that can arrive, since that is known only too late."""
    if given := operands.optional_vector(WORKSPACE, {"bytes": None}, [torch.uint8, torch.int8]):
        call = problem.call
        sizes = call.weights, call.shape.top_k, problem.capacity.all_tokens
        needed = max(most_scratch(*sizes), most_block_scratch(*sizes, bool(call.linear), call.shared_apart))
        if given.shape[0] < needed:
            raise ValueError(
                f"workspace has {given.shape[0]} bytes, but with all_to_all it needs {needed}: "
                f"launch.workspace_size for the {problem.capacity.all_tokens} tokens of all ranks"
            )


def _unpacked(messages: Tensor, form: Message) -> Tensors:
    """Returns views of the messages, as the arguments of a layer's call."""

    def part(offset: int, count: int, dtype: torch.dtype) -> Tensor:
        return messages.view(dtype).narrow(1, offset // dtype.itemsize, count)

    return {
        "x": part(0, form.hidden, form.codes or form.dtype),
        "x.scales": part(form.scales_offset, form.scales, torch.float32) if form.codes else None,
        "topk_ids": part(form.ids_offset, form.top_k, torch.int32),
        "topk_weights": part(form.ids_offset + 4 * form.top_k, form.top_k, torch.float32),
    }


def _run_experts(inputs: Tensors, tensors: Tensors, prefix: str, options: LayerOptions) -> Tensor:
    """Returns `fused_experts` of the inputs, by those experts of the call whose names have this prefix."""
    weights = {name: tensors.get(prefix + name) for name in EXPERT_TENSORS}
    arguments = {**inputs, **weights, WORKSPACE: tensors.get(WORKSPACE)}
    out: Tensor = flow.execute(check_layer, arguments, options._replace(router=None, norm=None))["out"]
    return out


def _shared_term(tensors: Tensors, packed: Tensors, options: LayerOptions) -> Tensor | None:
    """Returns `shared`, plus the shared expert's output for this rank's own tokens."""
    if options.shared_expert is None:
        return tensors.get("shared")
    inputs = {name: tensors.get(name) for name in ["x", "x.scales", "shared", "num_tokens"]}
    inputs |= {"topk_ids": packed["shared_ids"], "topk_weights": packed["shared_weights"]}
    own = options._replace(
        experts=options.shared_expert,
        shared_expert=None,
        constraints=options.constraints._replace(tactic=None),
    )
    return _run_experts(inputs, tensors, SHARED_PREFIX, own)


def _for_messages(gpu: Gpu, problem: PackProblem, options: LayerOptions, all_tokens: int) -> LayerOptions:
    """Returns the options of the layer that serves the messages.

    An expert's load, and so the tactic, follows from the tokens of all ranks, and not from those that came.
    """
    tactic = selection.tactic_for(gpu, problem.call.shape, all_tokens, options.constraints)
    return options._replace(
        quantized_from=problem.message.dtype if problem.message.codes else None,
        constraints=options.constraints._replace(tactic=tactic),
        shared_expert=None,
    )


class _Rehearsal(NamedTuple):
    """Stands for the other ranks in a dry call."""

    all_to_all: AllToAll

    def _owners_for(self, expert_map: Tensor | None, w2: Tensor, message: Message) -> Tensor:
        return torch.empty(len(w2 if expert_map is None else expert_map), dtype=torch.int32, device=w2.device)

    def _sizes(self, counts: Tensor | None) -> Sizes:
        return self.all_to_all._sizes(None) if counts is None else _SAMPLE_SIZES

    def _trade(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        return rows.new_empty(sum(received), rows.shape[1])


def _run(tensors: Tensors, options: LayerOptions, all_to_all: AllToAll) -> Tensors:
    operands, packing = operands_of(tensors), PackOptions(options, all_to_all._capacity)
    gpu, problem = flow.gpu_of(operands), check_pack(operands, packing)
    _check_workspace(problem, operands)
    all_to_all._check_capture(tensors["w2"].device)
    ranks = _Rehearsal(all_to_all) if flow.is_dry() else all_to_all
    owners = ranks._owners_for(tensors.get("expert_map"), tensors["w2"], problem.message)

    packed = flow.execute(check_pack, tensors | {OWNERS: owners}, packing)
    sent, received, all_tokens = ranks._sizes(packed.get("counts"))
    inputs = _unpacked(ranks._trade(packed.pop("messages"), sent, received), problem.message)
    sums = _run_experts(inputs, tensors, "", _for_messages(gpu, problem, options, all_tokens))
    del inputs  # so that the replies can have its memory
    terms = {"replies": ranks._trade(sums, received, sent), "row_of_slot": packed["row_of_slot"]}
    del sums
    terms |= {name: tensors.get(name) for name in _SUM_TENSORS}
    terms |= {"shared": _shared_term(tensors, packed, options)}
    return flow.execute(check_replies, terms, SumOptions(options.norm))


class _ExchangeOp(Op):
    """The whole exchange is one op, since the sizes within it can depend on the data."""

    def _run(self, tensors: Tensors, options: ExchangeOptions) -> Tensors:
        given = {name: tensor for name, tensor in tensors.items() if name != COMM_STATE}
        return _run(given, options.layer, AllToAll._named(options.all_to_all))


def _results(tensors: Tensors, options: ExchangeOptions) -> Outputs:
    return results.of_layer(tensors, options.layer)


ALL_TO_ALL = _ExchangeOp("all_to_all", ExchangeOptions, check_pack, _results)


def _plans_for_messages(gpu: Gpu, pack: PackProblem, experts: LayerProblem) -> Iterator[Plan]:
    """Yields the plans of the layer that serves the messages, which are at most as many as the tokens."""
    most = pack.capacity.all_tokens
    if not pack.capacity.exact:
        yield dispatch.plan(gpu, experts, dispatch.select(gpu, experts))
        return
    counts = sorted({most, *(count for count in selection.boundaries(gpu, experts.shape) if count < most)})
    reach = {
        selection.tactic_for(gpu, experts.shape, count, pack.call.constraints): count for count in counts
    }
    for tactic, count in reach.items():
        constraints = experts.constraints._replace(tactic=tactic)
        yield from coverage.plans(gpu, experts._replace(constraints=constraints), count)


def warm_up(
    gpu: Gpu, problems: Sequence[Problem], max_tokens: int, tensors: Tensors, all_to_all: AllToAll
) -> list[Plan]:
    """Exchanges a layer's maps, and returns every plan of a call with up to so many tokens of its own.

    `problems` are those that a rehearsal of the call has listed.
    """
    pack, experts, *own = problems
    assert isinstance(pack, PackProblem)
    assert isinstance(experts, LayerProblem)
    if max_tokens > all_to_all.max_tokens:
        raise ValueError(f"max_tokens={max_tokens}, but all_to_all has max_tokens={all_to_all.max_tokens}")
    if not flow.is_dry():
        all_to_all._owners_for(tensors.get("expert_map"), tensors["w2"], pack.message)
    plans = [plan for problem in [pack, *own] for plan in coverage.plans(gpu, problem, max_tokens)]
    return [*plans, *_plans_for_messages(gpu, pack, experts)]
