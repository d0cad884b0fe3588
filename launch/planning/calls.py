"""One planner for each public call: it checks the arguments, then lists the launches."""

import math
from collections.abc import Callable
from functools import partial

import torch

from cute_kernels.specs.decode import HINT_BYTES, HINTS
from cute_kernels.specs.routing import COUNTERS
from cute_kernels.specs.tile import Tile
from launch.planning import routing, slabs
from launch.planning.allreduce import Tail, add_allreduce, sorted_source, tensor_source
from launch.planning.codes import Coded, given_codes, worth_sorting
from launch.planning.decode import Decode, can_decode, takes_teams
from launch.planning.gemms import Gemms
from launch.planning.operand import HALVES, Operands, dtype_name
from launch.planning.plan import WORKSPACE, Plan, Ref, Rows
from launch.planning.routing import RouterOptions, Sorted
from launch.planning.tactic import Gpu, LayerShape, Tactic
from launch.planning.views import readable, shared_rows, writable
from launch.planning.weights import ExpertOptions, activation_dtype, check_weights

Chooser = Callable[[Gpu, LayerShape, int], Tactic]


def _tactic(choice: Tactic | Chooser, gpu: Gpu, shape: LayerShape, tokens: int) -> Tactic:
    return choice if isinstance(choice, Tactic) else choice(gpu, shape, tokens)


def _input(
    plan: Plan, operands: Operands, options: ExpertOptions, name: str, sizes: dict[str, int]
) -> Rows | Coded:
    if options.format and options.decoded:
        return given_codes(options.format, operands, name, sizes)
    return readable(plan, operands[name].expect(sizes, HALVES))


def _check_workspace(plan: Plan, operands: Operands) -> None:
    if WORKSPACE in operands:
        given = operands[WORKSPACE].expect({"bytes": None}, [torch.uint8, torch.int8]).expect_dense_last()
        if given.misalignment:
            raise ValueError(
                f"workspace starts {given.misalignment} bytes past a multiple of 16; it must start on one"
            )
        if given.shape[0] < plan.scratch_bytes():
            raise ValueError(
                f"workspace has {given.shape[0]} bytes, but this call needs {plan.scratch_bytes()}; "
                "launch.workspace_size gives a size that is enough"
            )


def _order_bytes(shape: LayerShape, rows: int) -> list[int]:
    """Of the fields of a `Sorted`."""
    return [4 * (shape.local_experts + 1), *[4 * rows] * 3, 4 * COUNTERS]


def plan_route(gpu: Gpu, operands: Operands, router: RouterOptions) -> Plan:
    plan = Plan()
    routing.add_route(plan, operands, router)
    return plan


def _add_sort_and_first(
    gemms: Gemms, shape: LayerShape, router: RouterOptions | None, tile: Tile, x: Rows | Coded
) -> Rows | Coded:
    sort = partial(routing.add_sort, gemms.plan, gemms.operands, shape, router, gemms.order)
    if shape.format and worth_sorting(shape) and tile.schedule == "tokenwise" and isinstance(x, Rows):
        sort()
        x = gemms.add_sorted_encoding(shape.format, x, shape.top_k)
        return gemms.add_first_into_scratch(tile, x, gather=False)
    x, quantization = gemms.encode("x", x, gemms.order.rows // shape.top_k)
    sort(beside=quantization)
    return gemms.add_first_into_scratch(tile, x, gather=True)


def plan_layer(
    gpu: Gpu,
    operands: Operands,
    options: ExpertOptions,
    router: RouterOptions | None,
    choice: Tactic | Chooser,
    deterministic: bool = True,
    tail: Tail | None = None,
) -> Plan:
    """`fused_moe` with a router, and `fused_experts` without."""
    hidden = check_weights(operands, options).hidden
    x, dtype = operands["x"], activation_dtype(operands, options, "x")
    tokens = x.expect({"T": None, "H": hidden}, [x.dtype]).shape[0]
    top_k = router.top_k if router else routing.check_choices(operands, tokens)[1]
    shape = check_weights(operands, options, top_k)
    tactic = _tactic(choice, gpu, shape, tokens)
    rows = routing.count_slots(tokens, top_k)

    plan, sizes = Plan(), {"T": tokens, "H": hidden}
    given, shared = _input(plan, operands, options, "x", sizes), shared_rows(plan, operands, sizes, dtype)
    order = Sorted(rows, *map(plan.scratch, _order_bytes(shape, rows)))
    if tactic.decode and can_decode(shape, tokens):
        choices, params = routing.plan_choices(plan, operands, shape, router, tokens)
        lone = takes_teams(gpu, shape, choices, tokens)
        decode = Decode(plan, gpu, operands, options, order, dtype_name(dtype), choices, params, lone)
        h = decode.add_first(given)
        into_scratch = partial(decode.add_second_into_scratch, h)
        and_sum = partial(decode.add_second_and_sum, h)
    else:
        gemms = Gemms(plan, gpu, operands, options, order, dtype_name(dtype))
        encoded = _add_sort_and_first(gemms, shape, router, tactic.gemm1, given)
        into_scratch = partial(gemms.add_second_into_scratch, tactic.gemm2, encoded)
        adds = not deterministic and tail is None and slabs.adding_pays(shape, tokens)
        second = gemms.add_second_and_accumulate if adds else gemms.add_second_and_sum
        and_sum = partial(second, tactic.gemm2, top_k, encoded)
    if tail is None:
        with writable(plan, operands, sizes, dtype) as out:
            and_sum(shared, out)
    elif len(slabs.slabs_of(tokens, top_k, hidden)) > 1:
        sums = Rows(plan.scratch(2 * tokens * hidden), 2 * hidden)
        and_sum(shared, sums)
        add_allreduce(plan, gpu, operands, tail, *tensor_source(sums), sizes, dtype)
    else:
        source = sorted_source(into_scratch(), order.row_of_slot, top_k, shared)
        add_allreduce(plan, gpu, operands, tail, *source, sizes, dtype)
    _check_workspace(plan, operands)
    if tokens == 0:
        plan.launches.clear()
    return plan


def most_scratch(shape: LayerShape, tokens: int) -> int:
    """At least the workspace of every plan, for up to this many tokens."""
    rows, plan = routing.count_slots(tokens, shape.top_k), Plan()
    bins, blocks = shape.local_experts + 1, routing.sort_blocks(rows)
    for size in [
        *_order_bytes(shape, rows),
        max(4 * bins * blocks, HINTS * HINT_BYTES),
        *[4 * rows] * 2,
        2 * rows * shape.intermediate,
        *slabs.most_bytes(tokens, shape.top_k, shape.hidden),
    ]:
        plan.scratch(size)
    if shape.format:
        inputs = rows if worth_sorting(shape) else tokens
        for count, columns in [(inputs, shape.hidden), (rows, shape.intermediate)]:
            plan.scratch(count * columns)
            plan.scratch(4 * count * shape.format.coding(static=False).scales_in_row(columns))
    return plan.scratch_bytes()


def plan_sort(gpu: Gpu, operands: Operands, options: ExpertOptions) -> Plan:
    tokens, top_k = routing.check_choices(operands)
    shape = check_weights(operands, options, top_k)
    rows, plan = routing.count_slots(tokens, top_k), Plan()
    order = Sorted(rows, **plan.outputs(routing.sort_outputs(shape.local_experts, tokens, top_k)))
    routing.add_sort(plan, operands, shape, None, order)
    return plan


def _given_order(operands: Operands, options: ExpertOptions, matrix: str) -> tuple[Sorted, LayerShape, int]:
    """The order passed to a lone GEMM, with the shape and token count that choose its tile."""
    shape = check_weights(operands, options)
    operands["offsets"].expect({"E + 1": shape.local_experts + 1}, [torch.int32]).expect_dense_last()
    if "row_of_slot" not in operands:
        rows = routing.count_slots(math.prod(operands[matrix].shape[:1]), 1)
        return Sorted(rows, Ref("offsets")), shape._replace(experts=shape.local_experts), rows
    slots = operands["row_of_slot"].expect({"T": None, "top_k": None}, [torch.int32]).expect_contiguous()
    tokens, top_k = slots.shape
    rows = routing.count_slots(tokens, top_k)
    operands["token_of_row"].expect({"T * top_k": rows}, [torch.int32]).expect_dense_last()
    operands["weight_of_row"].expect({"T * top_k": rows}, [torch.float32]).expect_dense_last()
    order = Sorted(rows, *map(Ref, Sorted._fields[1:5]))
    return order, check_weights(operands, options, top_k), tokens


def plan_gemm1(gpu: Gpu, operands: Operands, options: ExpertOptions, choice: Tactic | Chooser) -> Plan:
    order, shape, tokens = _given_order(operands, options, "x")
    plan, dtype = Plan(), activation_dtype(operands, options, "x")
    gemms = Gemms(plan, gpu, operands, options, order, dtype_name(dtype))
    x = gemms.add_encoding(
        "x", _input(plan, operands, options, "x", {"T": tokens, "H": shape.hidden}), tokens
    )
    with writable(plan, operands, {"rows": order.rows, "I": shape.intermediate}, dtype, whole=False) as h:
        gemms.add_first(_tactic(choice, gpu, shape, tokens).gemm1, x, h)
    return plan


def plan_gemm2(gpu: Gpu, operands: Operands, options: ExpertOptions, choice: Tactic | Chooser) -> Plan:
    order, shape, tokens = _given_order(operands, options, "h")
    plan, dtype = Plan(), activation_dtype(operands, options, "h")
    tile, sizes = _tactic(choice, gpu, shape, tokens).gemm2, {"T": tokens, "H": shape.hidden}
    gemms = Gemms(plan, gpu, operands, options, order, dtype_name(dtype))
    given = _input(plan, operands, options, "h", {"rows": order.rows, "I": shape.intermediate})
    h, shared = gemms.add_encoding("h", given, order.rows), shared_rows(plan, operands, sizes, dtype)
    summed = order.row_of_slot is not None
    with writable(plan, operands, sizes, dtype, whole=summed) as out:
        if summed:
            gemms.add_second_and_sum(tile, shape.top_k, h, shared, out)
        elif shared is None:
            gemms.add_second(tile, h, out)
        else:
            raise ValueError("shared is added to tokens, so it needs the SortedRows, not only offsets")
    _check_workspace(plan, operands)
    return plan
