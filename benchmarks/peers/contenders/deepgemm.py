"""DeepGEMM's contiguous grouped GEMMs. The sort is not timed."""

from torch import Tensor

from benchmarks.peers.contenders import glue, wheel
from benchmarks.peers.workload import Batch, Call, Weights


def prepare(batch: Batch, weights: Weights, align: int = 128) -> Call:
    """Returns the layer, with `align` as each expert's row padding and as the M tile."""
    (x, topk_ids, topk_weights), (w13, w2, w13_scale, w2_scale) = batch, weights[:4]
    dg, fp8 = wheel.module("deep_gemm"), weights.fp8
    layout = glue.sort_slots(topk_ids, len(w2), align)
    owner = layout.expert_of_row

    def gemm(a: Tensor, a_scale: Tensor | None, w: Tensor, scale: Tensor | None) -> Tensor:
        d = x.new_empty(len(a), w.shape[1])
        if fp8:
            dg.m_grouped_fp8_gemm_nt_contiguous((a, a_scale), (w, scale), d, owner)
        else:
            dg.m_grouped_bf16_gemm_nt_contiguous(a, w, d, owner)
        return d

    def call() -> Tensor:
        dg.set_pdl(True)  # As vLLM does.
        dg.set_mk_alignment_for_contiguous_layout(align)
        h = gemm(*glue.dispatch(x, layout, fp8), w13, w13_scale)
        y = gemm(*glue.swiglu(h, layout, fp8), w2, w2_scale)
        return glue.combine(y, layout.row_of_slot, topk_weights)

    return call
