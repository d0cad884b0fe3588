"""Takes a call to the GPU: check, select, plan, prepare, and then launch.

Only the last depends on the tensors' addresses. The others are done once for each combination of shapes,
strides, types and options.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from typing import Any, NamedTuple

import torch

from cute_kernels.specs.base import KernelSpec
from launch.arguments.names import WORKSPACE, Tensors
from launch.arguments.operands import Operands, describe, operands_of
from launch.comm.communicator import Communicator
from launch.ops import dispatch
from launch.planning.plan import GroupSum, Launch, Plan
from launch.problem import Problem
from launch.problem.gpu import H100, Gpu
from launch.runtime import driver
from launch.runtime.allocator import Allocator
from launch.runtime.program import Program, kernel_sequence
from launch.runtime.storage import SURELY_MAPPED, ensure_memory
from launch.tuning import selection

Check = Callable[..., Problem]  # takes the operands and the options, and then the `Ranks` if it can have any
_MOST_PLANS = 2**15  # enough for every token count of a long prefill, in two kinds of call


class DryRun(NamedTuple):
    gpu: Gpu
    specs: list[KernelSpec]  # that the calls would have launched
    problems: list[Problem]


class _Prepared(NamedTuple):
    allocator: Allocator
    workspace_bytes: int  # that are used of the caller's
    program: Program | None = None
    group_sum: GroupSum | None = None
    after_group_sum: Program | None = None


_dry_run: ContextVar[DryRun | None] = ContextVar("dry_run", default=None)
_plans: dict[Hashable, _Prepared] = {}


@contextmanager
def dry_run(gpu: Gpu = H100) -> Iterator[list[KernelSpec]]:
    """Makes the calls in this block accept tensors on any device, launch nothing, and list their kernels."""
    state = DryRun(gpu, [], [])
    token = _dry_run.set(state)
    try:
        yield state.specs
    finally:
        _dry_run.reset(token)


def rehearse(gpu: Gpu, call: Callable[[], object]) -> DryRun:
    """Makes one call dry, and returns what it would have done. No exception can leave later calls dry."""
    state, context = DryRun(gpu, [], []), copy_context()
    context.run(_dry_run.set, state)
    context.run(call)
    return state


def is_dry() -> bool:
    return _dry_run.get() is not None


def forget_plans() -> None:
    _plans.clear()
    kernel_sequence.cache_clear()


def reload_tables() -> None:
    """Makes later calls use the tables as they are now."""
    selection.forget_tables()
    forget_plans()


def load(specs: Sequence[KernelSpec], device: torch.device) -> None:
    """Compiles the kernels that are not in the cache, all at once, and loads them."""
    if state := _dry_run.get():
        state.specs.extend(specs)
    else:
        driver.device(device.index).functions(specs)


def gpu_of(operands: Operands) -> Gpu:
    if state := _dry_run.get():
        return state.gpu.expect_supported()
    if not operands:
        raise TypeError("every tensor argument is None")
    first = next(iter(operands.values()))
    if first.device.type != "cuda":
        raise ValueError(
            f"{first.name} is on {first.device}; it must be on a GPU (launch.reference runs anywhere)"
        )
    return driver.device(first.device.index).gpu.expect_supported()


def check_workspace(plan: Plan, operands: Operands) -> None:
    if given := operands.optional_vector(WORKSPACE, {"bytes": None}, [torch.uint8, torch.int8]):
        if given.misalignment:
            raise ValueError(
                f"workspace starts {given.misalignment} bytes past a multiple of 16; it must start on one"
            )
        if given.shape[0] < plan.scratch_bytes():
            raise ValueError(
                f"workspace has {given.shape[0]} bytes, but this call needs {plan.scratch_bytes()}; "
                "launch.workspace_size gives a size that is enough"
            )


def _check_given(plan: Plan, operands: Operands) -> None:
    """Checks the tensors that the plan would have allocated, had the caller or `torch.compile` not."""
    check_workspace(plan, operands)
    for name in plan.tensors.keys() & operands.keys() - {WORKSPACE}:
        shape, dtype = plan.tensors[name]
        operands[name].expect(
            {f"size {i}": size for i, size in enumerate(shape)}, [dtype]
        ).expect_contiguous()


def _program(device: torch.device, launches: Sequence[Launch]) -> Program | None:
    return Program(driver.device(device.index), launches) if launches else None


def _prepare(check: Check, tensors: Tensors, options: Hashable, comm: Communicator | None) -> _Prepared:
    operands = operands_of(tensors)
    gpu = gpu_of(operands)
    problem = check(operands, options, comm._ranks) if comm else check(operands, options)
    schedule = dispatch.select(gpu, problem)
    plan = dispatch.plan(gpu, problem, schedule)

    _check_given(plan, operands)
    device = next(iter(operands.values())).device
    allocator = Allocator({name: form for name, form in plan.tensors.items() if name not in operands}, device)
    workspace_bytes = plan.scratch_bytes() if WORKSPACE in operands else 0
    if state := _dry_run.get():
        state.specs.extend(launch.spec for launch in plan.launches)
        state.problems.append(problem)
        return _Prepared(allocator, workspace_bytes)
    split = plan.group_sum.launches_before if plan.group_sum else len(plan.launches)
    before, after = _program(device, plan.launches[:split]), _program(device, plan.launches[split:])
    return _Prepared(allocator, workspace_bytes, before, plan.group_sum, after)


def _check_workspace_apart(addresses: dict[str, int], size: int) -> None:
    start = addresses[WORKSPACE]
    for name, address in addresses.items():
        if 0 < start <= address < start + size and name != WORKSPACE:
            raise ValueError(f"{name} lies inside the {size} bytes of workspace that this call overwrites")


def execute(check: Check, tensors: Tensors, options: Any, comm: Communicator | None = None) -> Tensors:
    """Runs a call, and returns `tensors` with those that it allocated."""
    signature, addresses = describe(tensors)
    if addresses and min(addresses.values()) < SURELY_MAPPED and ensure_memory(tensors):
        signature, addresses = describe(tensors)
    key = check, options, signature
    if _dry_run.get() is not None:
        prepared = _prepare(check, tensors, options, comm)
    elif (prepared := _plans.get(key)) is None:  # type: ignore[assignment]
        if len(_plans) >= _MOST_PLANS:  # unlike evicting one, this is atomic
            _plans.clear()
        prepared = _plans[key] = _prepare(check, tensors, options, comm)

    allocator, workspace_bytes, program, group_sum, after_group_sum = prepared
    if workspace_bytes:
        _check_workspace_apart(addresses, workspace_bytes)
    allocator.add_to(tensors, addresses)
    if program:
        program.launch(addresses)
        if group_sum and comm:
            comm._sum_by_group(tensors[group_sum.tensor], group_sum.excuse)
            if after_group_sum:
                after_group_sum.launch(addresses)
    return tensors
