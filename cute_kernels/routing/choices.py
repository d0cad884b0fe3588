"""Reads a slot's choice: its expert, as this GPU numbers it, and its weight."""

import cutlass
from cutlass import Int32, Int64, Uint8, cute

from cute_kernels.primitives.memory import global_array
from cute_kernels.primitives.scalar import divide, select
from cute_kernels.specs.routing import ChoiceParams, Choices


def id_pointer(spec: Choices, params: ChoiceParams, slot: Int32) -> cute.Pointer:
    token, choice = divide(slot, spec.top_k)
    index = Int64(token) * params.ids_token_stride + Int64(choice) * params.ids_choice_stride
    return global_array(params.route.ids, spec.ids_dtype) + index


def weight_pointer(spec: Choices, params: ChoiceParams, slot: Int32) -> cute.Pointer:
    token, choice = divide(slot, spec.top_k)
    index = Int64(token) * params.weights_token_stride + Int64(choice) * params.weights_choice_stride
    return global_array(params.route.weights, spec.weights_dtype) + index


@cute.jit
def bin_of(spec: Choices, params: ChoiceParams, token: Int32, expert: Int32 | Int64) -> Int32:
    """Returns the local id of a chosen expert, or one past the last if the choice is skipped."""
    served = (expert >= 0) & (expert < spec.experts)
    if cutlass.const_expr(spec.live_tokens_dtype is not None):
        served &= token < global_array(params.live_tokens, spec.live_tokens_dtype)[0]
    if cutlass.const_expr(spec.has_padding):
        served &= global_array(params.padding, Uint8)[token] == 0
    if cutlass.const_expr(spec.map_dtype is not None):
        expert = global_array(params.expert_map, spec.map_dtype)[select(served, Int32(expert), 0)]
        served &= (expert >= 0) & (expert < spec.local_experts)
    return select(served, Int32(expert), spec.local_experts)


def bin_of_slot(spec: Choices, params: ChoiceParams, slot: Int32) -> Int32:
    return bin_of(spec, params, divide(slot, spec.top_k)[0], id_pointer(spec, params, slot)[0])
