"""Decides how the two decode kernels run."""

import functools
from dataclasses import replace
from typing import NamedTuple

from cute_kernels.specs.base import VECTOR, ceil_div
from cute_kernels.specs.decode import (
    LONG_ITEM_SLICES,
    SHORT_ITEM_SLICES,
    TILE_CHANNELS,
    DecodeLayout,
    spare_bytes,
)
from cute_kernels.specs.matmul import SLICE
from launch.problem.gpu import Gpu
from launch.problem.layer import LayerProblem
from launch.problem.weights import Matrix
from launch.scheduling.schedule import Combine, DecodeSchedule, ItemSchedule

MOST_TEAMS = 16
_MOST_LONG_ROUNDS = 2  # with more, short items are faster
# How much longer blocks take to stream an expert if they take all tokens, by the bits of a weight.
_GROUPED_SLOWDOWN = {16: 1.0, 8: 1.05, 4: 1.25}
_TEAMS_LEAD_BYTES = 6e6  # that could be streamed in the time that grouping the choices takes


class _TeamWork(NamedTuple):
    """What each block of a team does in one of the two kernels."""

    matrix: Matrix
    gather: bool
    input_rows: int
    units: int  # at most

    def layout(self, items: ItemSchedule) -> DecodeLayout:
        spec = replace(self.matrix.decode_spec("bfloat16"), gather=self.gather)
        return DecodeLayout(**vars(spec), single_token=True, **items._asdict())

    @property
    def row_slices(self) -> int:
        return ceil_div(self.matrix.row_words, SLICE)

    def rounds(self, items: ItemSchedule) -> int:
        return ceil_div(self.units * ceil_div(self.row_slices, items.slices), self.layout(items).warps)

    def padded_slices(self, items: ItemSchedule) -> int:
        """Returns the slices that the busiest warp goes through."""
        return self.rounds(items) * items.slices


def row_pitch_in_block(hidden: int, blocks: int) -> int:
    """Returns the bytes of one of GEMM2's rows that a block of so many computes."""
    return 2 * VECTOR * ceil_div(hidden // VECTOR, blocks)


def _team_work(problem: LayerProblem, blocks: int) -> tuple[_TeamWork, _TeamWork]:
    w13, w2, slots = problem.weights.w13, problem.weights.w2, problem.shape.slots
    column_tiles = ceil_div(row_pitch_in_block(w2.rows, blocks) // 2, TILE_CHANNELS)
    return (
        _TeamWork(w13, True, 1, ceil_div(slots * ceil_div(w13.rows, TILE_CHANNELS), blocks)),
        _TeamWork(w2, False, slots, slots * column_tiles),
    )


@functools.lru_cache(maxsize=4096)
def _fits(work: _TeamWork, items: ItemSchedule) -> bool:
    """Returns whether a block has room. Short items that are not refilled take any number of windows."""
    return items == ItemSchedule() or work.layout(items).holds(
        work.matrix.row_words, work.input_rows, work.units
    )


@functools.lru_cache(maxsize=4096)
def _fastest_items(work: _TeamWork) -> ItemSchedule:
    # A 4-bit slice takes long enough to load another meanwhile, if a row has more than an item's.
    if work.matrix.decode_spec("bfloat16").weights.bits == 4 and work.row_slices > LONG_ITEM_SLICES:
        refilling = (ItemSchedule(slices, refills=True) for slices in (LONG_ITEM_SLICES, SHORT_ITEM_SLICES))
        if fitting := [items for items in refilling if _fits(work, items)]:
            return min(fitting, key=work.padded_slices)
    short, long = ItemSchedule(SHORT_ITEM_SLICES), ItemSchedule(LONG_ITEM_SLICES)
    saves_a_round = work.rounds(long) < work.rounds(short) and work.rounds(long) <= _MOST_LONG_ROUNDS
    # GEMM2 loads its first items while h is finished, so longer ones are a gain unless they add padding.
    loads_more_early = not work.gather and work.padded_slices(long) <= work.padded_slices(short)
    return long if (saves_a_round or loads_more_early) and _fits(work, long) else short


def _prefers_teams(gpu: Gpu, problem: LayerProblem) -> bool:
    """Returns whether each token should get blocks of its own, which start sooner but share no weights."""
    shape, tokens = problem.shape, problem.tokens
    if tokens == 1:
        return True
    if not 0 < tokens <= min(MOST_TEAMS, gpu.sms) or problem.weights.expert_map or problem.num_tokens:
        return False
    experts_hit = shape.experts * (1 - (1 - shape.top_k / shape.experts) ** tokens)
    experts_hit += 1 if shape.shared_expert else 0
    extra_reads = problem.rows - _GROUPED_SLOWDOWN[shape.operands.weights.bits] * experts_hit
    return extra_reads * shape.expert_bytes < _TEAMS_LEAD_BYTES


def _team_items(gpu: Gpu, problem: LayerProblem) -> list[ItemSchedule] | None:
    """Returns the items of each kernel, or None if the tokens are not to have teams.

    A team is too small if its blocks have no room for the items that suit a lone token.
    """
    if not _prefers_teams(gpu, problem):
        return None
    work = _team_work(problem, gpu.sms // problem.tokens)
    lone_items = map(_fastest_items, _team_work(problem, gpu.sms))
    return list(map(_fastest_items, work)) if all(map(_fits, work, lone_items)) else None


def select_decode(gpu: Gpu, problem: LayerProblem, combine: Combine) -> DecodeSchedule:
    items, w2 = _team_items(gpu, problem), problem.weights.w2
    teams = problem.tokens if items else 0
    team_rows = problem.shape.slots if teams else problem.rows
    row_bytes = team_rows * row_pitch_in_block(w2.rows, gpu.sms // max(1, teams))
    gemm1, gemm2 = items or (ItemSchedule(), ItemSchedule())
    return DecodeSchedule(
        routes=problem.may_route_late,
        teams=teams,
        gemm1=gemm1,
        gemm2=gemm2,
        # A block sees too few of h's columns to find a scale.
        converts_h=w2.input_format is not None and not w2.input_format.has_dynamic_scales,
        rows_in_smem=combine is Combine.IN_BLOCK and row_bytes <= spare_bytes(single_token=teams > 0),
    )
