"""Reads a slot's choice: its expert, as this GPU numbers it, and its weight."""

import cutlass
from cutlass import Int32, Int64, cute

from cute_kernels.primitives.memory import global_array
from cute_kernels.primitives.scalar import divide, select
from cute_kernels.specs.routing import ChoiceParams, Choices


def id_pointer(spec: Choices, p: ChoiceParams, slot: Int32) -> cute.Pointer:
    token, choice = divide(slot, spec.top_k)
    at = Int64(token) * p.ids_token_stride + Int64(choice) * p.ids_choice_stride
    return global_array(p.route.ids, spec.ids_dtype) + at


def weight_pointer(spec: Choices, p: ChoiceParams, slot: Int32) -> cute.Pointer:
    token, choice = divide(slot, spec.top_k)
    at = Int64(token) * p.weights_token_stride + Int64(choice) * p.weights_choice_stride
    return global_array(p.route.weights, spec.weights_dtype) + at


@cute.jit
def bin_of(spec: Choices, p: ChoiceParams, token: Int32, expert: Int32 | Int64) -> Int32:
    """The local expert, or one past the last if the choice is skipped."""
    served = (expert >= 0) & (expert < spec.experts)
    if cutlass.const_expr(spec.live_tokens_dtype is not None):
        served &= token < global_array(p.live_tokens, spec.live_tokens_dtype)[0]
    if cutlass.const_expr(spec.map_dtype is not None):
        expert = global_array(p.expert_map, spec.map_dtype)[select(served, Int32(expert), 0)]
        served &= (expert >= 0) & (expert < spec.local_experts)
    return select(served, Int32(expert), spec.local_experts)


def bin_of_slot(spec: Choices, p: ChoiceParams, slot: Int32) -> Int32:
    return bin_of(spec, p, divide(slot, spec.top_k)[0], id_pointer(spec, p, slot)[0])
