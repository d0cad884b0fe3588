"""Reads a slot's choice: its expert, as this GPU numbers it, and its weight."""

from typing import NamedTuple

from cutlass import Boolean, Float32, Int32, Int64, Uint8, cute

from cute_kernels.primitives.memory import DTYPES, global_array, increment, prefetch_to_l2
from cute_kernels.primitives.scalar import divide, select
from cute_kernels.specs.base import LINE_BYTES
from cute_kernels.specs.routing import ChoiceParams, Choices


class Slot(NamedTuple):
    token: Int32
    choice: Int32  # which of the token's it reads. The shared expert's slot reads the first.
    is_shared: Boolean | bool


def first_slot(token: Int32) -> Slot:
    return Slot(token, Int32(0), False)


def locate_slot(spec: Choices, slot: Int32) -> Slot:
    token, choice = divide(slot, spec.top_k)
    if not spec.shared_slot:
        return Slot(token, choice, False)
    return Slot(token, select(choice == spec.routed_slots, Int32(0), choice), choice == spec.routed_slots)


def id_pointer(spec: Choices, params: ChoiceParams, slot: Slot) -> cute.Pointer:
    index = Int64(slot.token) * params.ids_token_stride + Int64(slot.choice) * params.ids_choice_stride
    return global_array(params.route.ids, spec.ids_dtype) + index


def weight_pointer(spec: Choices, params: ChoiceParams, slot: Slot) -> cute.Pointer:
    index = (
        Int64(slot.token) * params.weights_token_stride + Int64(slot.choice) * params.weights_choice_stride
    )
    return global_array(params.route.weights, spec.weights_dtype) + index


def prefetch_slot(spec: Choices, params: ChoiceParams, slot: Slot, wanted: Boolean) -> None:
    """Starts the lines that hold a slot's id and its weight on their way to L2."""
    for pointer in (id_pointer, weight_pointer) if spec.routed_slots else ():
        prefetch_to_l2(pointer(spec, params, slot).toint(), wanted)


def prefetch_map(spec: Choices, params: ChoiceParams) -> None:
    """Starts the expert map on its way to L2, with a line for each thread of the block."""
    assert spec.map_dtype is not None
    byte = LINE_BYTES * cute.arch.thread_idx()[0]
    prefetch_to_l2(params.expert_map + Int64(byte), byte < spec.experts * DTYPES[spec.map_dtype].width // 8)


def load_id(spec: Choices, params: ChoiceParams, slot: Slot) -> Int32 | Int64:
    """Returns the id that a slot reads. A shared expert that runs alone needs one only for an expert map."""
    return id_pointer(spec, params, slot)[0] if spec.routed_slots or spec.map_dtype else Int32(0)


def load_routed_weight(spec: Choices, params: ChoiceParams, slot: Slot) -> Float32:
    return Float32(weight_pointer(spec, params, slot)[0]) if spec.routed_slots else Float32(0.0)


def weight_of(spec: Choices, params: ChoiceParams, slot: Slot, routed_weight: Float32) -> Float32:
    """Returns a slot's weight, given that of the choice that it reads."""
    if not spec.shared_slot:
        return routed_weight
    gate = global_array(params.gates, Float32)[slot.token] if spec.shared_slot == "gated" else Float32(1.0)
    return select(slot.is_shared, gate, routed_weight)


def _is_live(spec: Choices, params: ChoiceParams, token: Int32) -> Boolean:
    live = Boolean(True)
    if spec.live_tokens_dtype:
        live &= token < global_array(params.live_tokens, spec.live_tokens_dtype)[0]
    if spec.has_padding:
        live &= global_array(params.padding, Uint8)[token] == 0
    return live


def _is_known(spec: Choices, expert: Int32 | Int64) -> Boolean:
    return (expert >= 0) & (expert < spec.experts)


def bin_of(spec: Choices, params: ChoiceParams, slot: Slot, expert: Int32 | Int64) -> Int32:
    """Returns the local id of a slot's expert, given the id that it reads. One past the last skips it."""
    is_known, is_live = _is_known(spec, expert), _is_live(spec, params, slot.token)
    served, serves_shared = is_known & is_live, is_live
    if spec.map_dtype:
        expert = global_array(params.expert_map, spec.map_dtype)[select(is_known, Int32(expert), 0)]
        served &= (expert >= 0) & (expert < spec.routed_experts)
        serves_shared &= expert >= 0
    bin_ = select(served, Int32(expert), spec.local_experts)
    if not spec.shared_slot:
        return bin_
    return select(slot.is_shared, select(serves_shared, Int32(spec.routed_experts), spec.local_experts), bin_)


def bin_of_slot(spec: Choices, params: ChoiceParams, index: Int32) -> Int32:
    slot = locate_slot(spec, index)
    return bin_of(spec, params, slot, load_id(spec, params, slot))


@cute.jit
def count_choice(
    spec: Choices, params: ChoiceParams, slot: Slot, expert: Int32 | Int64, wanted: Boolean
) -> None:
    """Adds a slot's choice to `expert_load`, if that is given. It counts whichever GPU has the expert."""
    if params.expert_load != 0:
        counts = wanted & _is_known(spec, expert) & _is_live(spec, params, slot.token)
        increment(
            params.expert_load + 4 * Int64(expert), select(Boolean(slot.is_shared), Boolean(False), counts)
        )
