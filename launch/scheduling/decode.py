"""Decides how the two decode kernels run."""

import functools

from cute_kernels.specs.base import VECTOR, ceil_div
from cute_kernels.specs.decode import LONG_ITEM_SLICES, SHORT_ITEM_SLICES, DecodeLayout, spare_bytes
from cute_kernels.specs.matmul import SLICE
from launch.problem.gpu import Gpu
from launch.problem.layer import LayerProblem
from launch.problem.weights import Matrix
from launch.scheduling.schedule import Combine, DecodeSchedule

MOST_TEAMS = 6
_TEAMS_LEAD_BYTES = 6e6  # that could be streamed in the time that grouping the choices takes


def _takes_teams(gpu: Gpu, problem: LayerProblem) -> bool:
    """Returns whether each token gets blocks of its own, which start sooner but share no weights.

    Teams must fill the GPU exactly: an SM that one launch leaves free gets two blocks of the next.
    """
    shape, tokens = problem.shape, problem.tokens
    if tokens == 1:
        return True
    if not 0 < tokens <= MOST_TEAMS or gpu.sms % tokens or problem.weights.expert_map or problem.num_tokens:
        return False
    experts_hit = shape.experts * (1 - (1 - shape.top_k / shape.experts) ** tokens)
    return (problem.rows - experts_hit) * shape.expert_bytes < _TEAMS_LEAD_BYTES


@functools.lru_cache(maxsize=1024)
def _team_window_rows(matrix: Matrix, slices: int) -> int:
    layout = DecodeLayout(**vars(matrix.decode_spec("bfloat16")), single_token=True, slices=slices)
    return layout.window(matrix.row_words).rows


def _team_item_slices(matrix: Matrix, input_rows: int) -> int:
    """Returns the length of a team's items: long, if that leaves one window room for all of its input."""
    return (
        LONG_ITEM_SLICES if _team_window_rows(matrix, LONG_ITEM_SLICES) >= input_rows else SHORT_ITEM_SLICES
    )


@functools.lru_cache(maxsize=1024)
def _refills(matrix: Matrix, input_rows: int) -> bool:
    """Returns whether a team's warps take long enough over one slice to load another meanwhile."""
    is_slow = matrix.decode_spec("bfloat16").weights.by_group and matrix.row_words > SLICE
    return is_slow and _team_window_rows(matrix, SHORT_ITEM_SLICES) >= input_rows


def row_pitch_in_block(hidden: int, blocks: int) -> int:
    """Returns the bytes of one of GEMM2's rows that a block of so many computes."""
    return 2 * VECTOR * ceil_div(hidden // VECTOR, blocks)


def select_decode(gpu: Gpu, problem: LayerProblem, combine: Combine) -> DecodeSchedule:
    w13, w2, top_k = problem.weights.w13, problem.weights.w2, problem.shape.top_k
    teams = problem.tokens if _takes_teams(gpu, problem) else 0
    team_rows = top_k if teams else problem.rows
    row_bytes = team_rows * row_pitch_in_block(w2.rows, gpu.sms // max(1, teams))
    return DecodeSchedule(
        teams=teams,
        gemm1_slices=_team_item_slices(w13, 1) if teams else SHORT_ITEM_SLICES,
        gemm2_slices=_team_item_slices(w2, top_k) if teams else SHORT_ITEM_SLICES,
        gemm1_refills=teams > 0 and _refills(w13, 1),
        gemm2_refills=teams > 0 and _refills(w2, top_k),
        # A block sees too few of h's columns to find a scale.
        converts_h=w2.input_format is not None and not w2.input_format.has_dynamic_scales,
        rows_in_smem=combine is Combine.IN_BLOCK and row_bytes <= spare_bytes(single_token=teams > 0),
    )
