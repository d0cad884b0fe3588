"""Takes a public call to the GPU. All that its addresses do not affect is done once and remembered."""

import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from typing import Any, NamedTuple

import torch

from cute_kernels.specs.base import KernelSpec
from launch.planning.operand import Operands, describe, to_operands
from launch.planning.plan import WORKSPACE, Plan
from launch.planning.tactic import Gpu
from launch.runtime import driver
from launch.runtime.allocator import Allocator
from launch.runtime.program import Program
from launch.runtime.storage import SURELY_MAPPED, ensure_memory

Planner = Callable[..., Plan]
H100 = Gpu("NVIDIA H100 80GB HBM3", "sm_90a", 132)  # what is planned for where there is no GPU
B200 = Gpu("NVIDIA B200", "sm_100a", 148)
B300 = Gpu("NVIDIA B300", "sm_103a", 148)


class _DryRun(NamedTuple):
    gpu: Gpu
    specs: list[KernelSpec]


class _Prepared(NamedTuple):
    allocator: Allocator
    workspace_bytes: int  # used of the caller's
    launch: Callable[[dict[str, int]], None]


_dry_run: ContextVar[_DryRun | None] = ContextVar("dry_run", default=None)


@contextmanager
def dry_run(gpu: Gpu = H100) -> Iterator[list[KernelSpec]]:
    """Calls in this block accept tensors on any device, launch nothing, and list their kernels."""
    state = _DryRun(gpu, [])
    token = _dry_run.set(state)
    try:
        yield state.specs
    finally:
        _dry_run.reset(token)


def kernels_of(gpu: Gpu, call: Callable[[], object]) -> list[KernelSpec]:
    """Makes the call dry, and returns its kernels. No exception can leave later calls dry."""
    state, context = _DryRun(gpu, []), copy_context()
    context.run(_dry_run.set, state)
    context.run(call)
    return state.specs


def is_dry() -> bool:
    return _dry_run.get() is not None


def load(specs: Sequence[KernelSpec], device: torch.device) -> None:
    """Compiles those that are not in the cache, all at once, and loads them."""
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


def _check_given_outputs(plan: Plan, operands: Operands) -> None:
    """A traced call allocates its own. They must be what the plan would have allocated."""
    for name in plan.tensors.keys() & operands.keys() - {WORKSPACE}:
        shape, dtype = plan.tensors[name]
        given = operands[name].expect({f"size {i}": size for i, size in enumerate(shape)}, [dtype])
        given.expect_contiguous() if len(shape) > 1 else given.expect_dense_last()


def _prepare(planner: Planner, signature: tuple[Any, ...], options: tuple[Hashable, ...]) -> _Prepared:
    operands = to_operands(signature)
    plan = planner(gpu_of(operands), operands, *options)
    _check_given_outputs(plan, operands)
    device = next(iter(operands.values())).device
    launches = [launch for launch in plan.launches if launch.blocks > 0]
    allocator = Allocator({name: form for name, form in plan.tensors.items() if name not in operands}, device)
    workspace_bytes = plan.scratch_bytes() if WORKSPACE in operands else 0
    if state := _dry_run.get():
        state.specs.extend(launch.spec for launch in launches)
    if state or not launches:
        return _Prepared(allocator, workspace_bytes, lambda addresses: None)
    return _Prepared(allocator, workspace_bytes, Program(driver.device(device.index), launches).launch)


_prepare_once = functools.lru_cache(maxsize=4096)(_prepare)
forget_plans = _prepare_once.cache_clear


def _check_workspace_apart(addresses: dict[str, int], size: int) -> None:
    start = addresses[WORKSPACE]
    for name, address in addresses.items():
        if 0 < start <= address < start + size and name != WORKSPACE:
            raise ValueError(f"{name} lies inside the {size} bytes of workspace that this call overwrites")


def execute(planner: Planner, tensors: dict[str, Any], *options: Hashable) -> dict[str, torch.Tensor]:
    """Runs `planner`'s plan, and returns `tensors` with those that it allocated."""
    signature, addresses = describe(tensors)
    if min(addresses.values(), default=0) < SURELY_MAPPED and ensure_memory(tensors):
        signature, addresses = describe(tensors)
    prepare = _prepare_once if _dry_run.get() is None else _prepare
    allocator, workspace_bytes, launch = prepare(planner, signature, options)
    if workspace_bytes:
        _check_workspace_apart(addresses, workspace_bytes)
    allocator.add_to(tensors, addresses)
    launch(addresses)
    return tensors


def rehearse(planner: Planner, tensors: dict[str, Any], *options: Hashable) -> dict[str, torch.Tensor]:
    """Raises what `execute` would, and launches nothing."""
    _check_once(planner, describe(tensors)[0], options)
    ensure_memory(tensors)
    return tensors


@functools.lru_cache(maxsize=4096)
def _check_once(planner: Planner, signature: tuple[Any, ...], options: tuple[Hashable, ...]) -> None:
    operands = to_operands(signature)
    planner(gpu_of(operands), operands, *options)
