"""The roles of a block's warps: how many there are, their arrivals at barriers, and their registers."""

from typing import NamedTuple

from cute_kernels.specs.base import SM_REGISTERS, WARP, WARPGROUP
from cute_kernels.specs.gemm.geometry import TiledMatmul

GATHER_WARPS = 3
_WARPGROUP_WARPS = WARPGROUP // WARP
_REGISTER_STEP = 8  # `setmaxnreg` takes multiples of this
_CONSUMER_REGISTERS = 224
_HUNGRY_REGISTERS = 232  # for WGMMA's partial accumulators or fragments, if the producers can spare them
_MOST_LEAN_GATHER = 80  # tokens whose addresses the gather can hold in what that leaves it


class Registers(NamedTuple):
    """The registers of a thread, in a block whose warpgroups redistribute them with `setmaxnreg`."""

    initial: int
    consumer: int
    producer: int
    issuer: int = 0


class WarpRoles(NamedTuple):
    threads: int
    consumers: int  # warpgroups that hold accumulators
    token_warps: int  # that load the input
    producer_arrivals: int  # that fill a stage
    consumer_arrivals: int  # that free it
    queue_arrivals: int  # warps that read each work tile from the queue
    registers: Registers | None


def _producer_arrivals(spec: TiledMatmul) -> int:
    """Returns the sum of one arrival for a warp's TMA or plain stores, and one for a thread's `cp.async`."""
    weights = 1 + WARP if spec.weights.by_block or spec.weights.by_group else 1
    if spec.gather:
        return weights + GATHER_WARPS * (WARP + 1 if spec.input.by_block else WARP)
    return weights + (1 + WARP if spec.input.by_block else 1)


def _registers(spec: TiledMatmul, threads: int) -> Registers | None:
    if threads <= 2 * WARPGROUP:
        return None
    initial = SM_REGISTERS // (threads * spec.tile.blocks_per_sm) // _REGISTER_STEP * _REGISTER_STEP
    if spec.tile.blocks_per_sm > 1:
        return Registers(initial, consumer=96, producer=48)
    if spec.mainloop.in_tensor_memory:
        return Registers(initial, consumer=208, producer=72, issuer=24)
    is_lean = not spec.gather or spec.tile.tokens <= _MOST_LEAN_GATHER
    is_hungry = (spec.promotes or spec.converts_weights) and spec.tile.mainloop == "wgmma"
    consumer = _HUNGRY_REGISTERS if is_hungry and is_lean else _CONSUMER_REGISTERS
    return Registers(initial, consumer, producer=threads // WARPGROUP * initial - 2 * consumer)


def warp_roles(spec: TiledMatmul) -> WarpRoles:
    consumers = 1 if spec.tile.schedule == "single" else 2
    issuers = 1 if spec.mainloop.in_tensor_memory else 0  # one warp, in a warpgroup of its own
    threads = WARPGROUP * (1 + consumers + issuers)
    token_warps = GATHER_WARPS if spec.gather else 1
    consumer_warps = _WARPGROUP_WARPS * spec.tile.warpgroups_per_tile
    issuer_frees_stages = spec.mainloop.in_tensor_memory and not spec.promotes
    return WarpRoles(
        threads=threads,
        consumers=consumers,
        token_warps=token_warps,
        producer_arrivals=_producer_arrivals(spec),
        consumer_arrivals=1 if issuer_frees_stages else consumer_warps,
        queue_arrivals=token_warps + consumer_warps + issuers,
        registers=_registers(spec, threads),
    )
