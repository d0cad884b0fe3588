"""The last stage: sums each token's rows, sums over the ranks, and applies the norm."""

from cute_kernels.specs.base import WARP, ceil_div
from cute_kernels.specs.rows import SPAN_COLUMNS, ReduceParams, ReduceSpec
from launch.arguments.names import PARTIAL_SUM
from launch.planning.matmul import Slab
from launch.planning.plan import Launch, Plan, Ref, named
from launch.planning.rows import Output, Rows, scratch_rows, writable
from launch.planning.stages.allreduce import Contribution, PeerExchange, Result, add_allreduce, from_tensor
from launch.problem.finalize import Finalize
from launch.problem.gpu import Gpu
from launch.problem.tactic import GROUP


def add_reduce(
    plan: Plan,
    spec: ReduceSpec,
    tokens: int,
    slab: Slab,
    rows: Ref | int,
    row_of_slot: Ref | int,
    shared: Rows | None,
    out: Rows,
) -> None:
    """Sums one slab of each token's rows, and of `shared`, into `out`."""
    shared_base, shared_pitch = shared.from_column(slab.first) if shared else (0, 0)
    params = ReduceParams(
        rows, row_of_slot, shared_base, shared_pitch, *out.from_column(slab.first), slab.columns, tokens
    )
    warps = tokens * ceil_div(slab.columns, SPAN_COLUMNS)
    plan.add(Launch(spec, ceil_div(warps * WARP, spec.threads), params))


class Finalizer:
    """Takes a rank's own sum to the call's result."""

    def __init__(
        self, plan: Plan, gpu: Gpu, result: Result, finalize: Finalize | None, strategy: str | None
    ) -> None:
        self._plan, self._gpu, self._result, self._finalize, self._strategy = (
            plan,
            gpu,
            result,
            finalize,
            strategy,
        )

    def own_sum(self) -> Output:
        """Returns where earlier launches are to put the rank's own sum. `add_after_own_sum` must follow."""
        if self._finalize is None:
            return writable(self._plan, *self._result)
        if self._strategy == GROUP:
            return writable(self._plan, *self._group_operand())
        return Output(scratch_rows(self._plan, "own sum", *self._result.shape))

    def add_after_own_sum(self, own_sum: Output) -> None:
        own_sum.finish(self._plan)
        if self._strategy == GROUP:
            self._add_group_sum()
        elif self._finalize:
            self.add_from(from_tensor(own_sum.rows))

    def add_from(self, contribution: Contribution) -> None:
        """Adds the launches for a rank whose own sum the allreduce kernel has yet to make."""
        assert self._finalize is not None
        norm, ranks, _ = self._finalize
        if self._strategy == GROUP:
            add_allreduce(self._plan, self._gpu, contribution, self._group_operand())
            self._add_group_sum()
        else:
            exchange = PeerExchange(ranks, self._strategy) if ranks and self._strategy else None
            add_allreduce(self._plan, self._gpu, contribution, self._result, norm, exchange)

    def _group_operand(self) -> Result:
        """Returns the tensor that the process group sums: the result itself, if nothing is left to do."""
        is_final = self._finalize is not None and self._finalize.norm is None and self._result.given is None
        return self._result if is_final else self._result._replace(name=PARTIAL_SUM, given=None)

    def _add_group_sum(self) -> None:
        assert self._finalize is not None
        (norm, ranks, requested), (name, _, (tokens, hidden), _) = self._finalize, self._group_operand()
        excuse = ranks.why_not_fused(tokens, hidden) if ranks and requested is None else None
        self._plan.add_group_sum(name, excuse)
        if name == PARTIAL_SUM:
            add_allreduce(
                self._plan, self._gpu, from_tensor(Rows(named(name), 2 * hidden)), self._result, norm
            )
