"""Plans the stages that an all-to-all puts around a layer: packing the tokens, and summing the replies."""

from dataclasses import replace

import torch

from cute_kernels.specs.base import ceil_div
from cute_kernels.specs.matmul import InputScaleParams
from cute_kernels.specs.pack import (
    MOST_PART_RUNS,
    RUN_TOKENS,
    WARP_BYTES,
    PackParams,
    PackSpec,
    Tally,
    TallyParams,
    TallySpec,
)
from cute_kernels.specs.routing import Choices
from cute_kernels.specs.rows import ReduceSpec
from launch.arguments.operands import dtype_name
from launch.planning.matmul import Slab
from launch.planning.plan import Launch, Plan, named
from launch.planning.rows import ConvertedRows, Rows, readable_if_given, readable_input, writable
from launch.planning.stages import prepare
from launch.planning.stages.allreduce import Result, from_sorted_rows
from launch.planning.stages.finalize import Finalizer, add_reduce
from launch.planning.stages.linear import Products, add_linear
from launch.problem.all_to_all import OWNERS, PackProblem, SumProblem
from launch.problem.gpu import Gpu
from launch.scheduling.schedule import LinearSchedule

_TALLY_PARTS = 16  # more would be tallied sooner, but every token adds up a word of each
_FEWEST_PART_RUNS = 4  # at top-8, a choice for each thread


def _choices_of_ranks(plan: Plan, problem: PackProblem, products: Products) -> prepare.ChoiceSource:
    """Routes the tokens if need be, and returns their choices with a map from experts to ranks."""
    spec, params = prepare.describe_choices(plan, problem.layer, products, routes=False)
    return prepare.ChoiceSource(
        replace(spec, local_experts=problem.capacity.world, map_dtype="int32"),
        params._replace(expert_map=named(OWNERS)),
    )


def _add_tally(plan: Plan, tokens: int, choices: prepare.ChoiceSource) -> Tally:
    runs, world = ceil_div(tokens, RUN_TOKENS), choices.spec.local_experts
    part_runs = min(MOST_PART_RUNS, max(_FEWEST_PART_RUNS, ceil_div(runs, _TALLY_PARTS)))
    parts = ceil_div(runs, part_runs)
    tally = Tally(
        parts,
        part_runs,
        runs=plan.scratch("runs", 8 * parts * part_runs * world),
        starts=plan.scratch("starts", 4 * parts * (world + 1)),
    )
    plan.add(Launch(TallySpec(choices.spec), parts, TallyParams(choices.params, tally)))
    return tally


def _pack_spec(problem: PackProblem, choices: Choices, x_bytes: int) -> PackSpec:
    spec, call = PackSpec(choices, ceil_div(x_bytes, WARP_BYTES), problem.capacity.exact), problem.call
    if problem.message.codes is None or call.x.is_quantized:
        return spec
    return replace(spec, dtype=dtype_name(call.x.dtype), target=call.weights.w13.input_format)


def plan_pack(gpu: Gpu, problem: PackProblem, linear: LinearSchedule) -> Plan:
    """Returns a plan whose results are `messages`, `row_of_slot` and, with exact sizes, `counts`.

    Given a shared expert, it also makes that one's choices: `shared_ids` and `shared_weights`.
    """
    plan, layer, (tokens, _, capacity, message) = Plan(), problem.layer, problem
    x = readable_input(plan, layer.x, layer.weights.w13, tokens)
    products = add_linear(plan, gpu, layer, linear, x) if isinstance(x, Rows) and tokens else Products()
    choices = _choices_of_ranks(plan, problem, products)

    x_bytes = message.hidden * layer.x.data.dtype.itemsize
    spec = _pack_spec(problem, choices.spec, x_bytes)
    most_messages = tokens * problem.slots if capacity.exact else capacity.all_tokens
    params = PackParams(
        choices=choices.params,
        x=x.base,
        x_pitch=x.pitch,
        x_bytes=x_bytes,
        given_scales=x.scales if isinstance(x, ConvertedRows) else InputScaleParams(),
        scales=message.scales,
        wave_blocks=gpu.sms * spec.blocks_per_sm,
        messages=plan.output("messages", (most_messages, message.size), torch.uint8),
        pitch=message.size,
        ids_offset=message.ids_offset,
        scales_offset=message.scales_offset,
        row_of_slot=plan.output("row_of_slot", (tokens, problem.slots), torch.int32),
    )
    if layer.shared_apart:
        params = params._replace(
            shared_ids=plan.output("shared_ids", (tokens, 1), torch.int32),
            shared_weights=plan.output("shared_weights", (tokens, 1), torch.float32),
        )
    if capacity.exact:
        counts = plan.output("counts", (capacity.world, 2), torch.int32)
        params = params._replace(tally=_add_tally(plan, tokens, choices), counts=counts)
        plan.add(Launch(spec, max(1, tokens), params))  # a rank with no tokens still has counts to send
    else:
        plan.add(Launch(spec, capacity.max_tokens, params._replace(capacity=capacity.max_tokens)))
    return plan


def plan_sum(gpu: Gpu, problem: SumProblem) -> Plan:
    """Returns a plan that sums each token's replies, which are its rows as GEMM2's are on one GPU."""
    tokens, replies, (_, slots) = problem.tokens, problem.replies, problem.row_of_slot.shape
    hidden, row_of_slot = replies.shape[1], named(problem.row_of_slot.name)
    plan = Plan(unfinished={replies.name, "shared"})  # the packing has ended: a whole layer has run since
    shared = readable_if_given(plan, problem.shared, tokens)
    result = Result("out", problem.out, (tokens, hidden), replies.dtype)
    if problem.finalize:
        rows = from_sorted_rows(Rows(named(replies.name), 2 * hidden), row_of_slot, slots, shared)
        Finalizer(plan, gpu, result, problem.finalize, None).add_from(rows)
        return plan
    out, spec = writable(plan, *result), ReduceSpec(replies.dtype_name, slots, shared is not None)
    add_reduce(plan, spec, tokens, Slab(0, 0, hidden), named(replies.name), row_of_slot, shared, out.rows)
    out.finish(plan)
    return plan
