"""Joins a source, an exchange and an epilogue."""

import cutlass
from cutlass import Int32, cute

from cute_kernels.comm.context import Context
from cute_kernels.comm.epilogue import NormEpilogue, PlainEpilogue
from cute_kernels.comm.exchange import Mailboxes
from cute_kernels.comm.sources import contribution, prefetch_indices
from cute_kernels.primitives.ptx import keep_parameters
from cute_kernels.specs.comm import AllreduceParams, AllreduceSpec


@cute.kernel
def allreduce(spec: cutlass.Constexpr[AllreduceSpec], params: AllreduceParams) -> None:
    keep_parameters(params)
    ctx = Context(spec, params)
    if cutlass.const_expr(spec.exchange is None):
        cute.arch.griddepcontrol_launch_dependents()
    epilogue = (
        NormEpilogue(ctx, spec.norm) if cutlass.const_expr(spec.norm is not None) else PlainEpilogue(ctx)
    )
    prefetch_indices(ctx)
    cute.arch.griddepcontrol_wait()

    if cutlass.const_expr(spec.exchange is None):
        operands = epilogue.fetch(ctx.first_token)  # and the only one
        epilogue.store(Int32(0), contribution(ctx, ctx.first_token), operands)  # type: ignore[arg-type]
        epilogue.close()
    else:
        # All is sent before anything is waited for, and dependents start only at the end: blocks
        # that took an SM early could keep out those that a peer is waiting for.
        mail = Mailboxes(ctx, spec.exchange)
        for round_ in cutlass.range(ctx.rounds, unroll=1):
            mail.send(ctx.token(round_), contribution(ctx, ctx.token(round_)))
        if cutlass.const_expr(spec.exchange.two_shot):
            for round_ in cutlass.range(ctx.rounds, unroll=1):
                mail.relay(ctx.token(round_))
        for round_ in cutlass.range(ctx.rounds, unroll=1):
            operands = epilogue.fetch(ctx.token(round_))
            epilogue.store(round_, mail.receive(ctx.token(round_)), operands)  # type: ignore[arg-type]
        epilogue.close()
        cute.arch.griddepcontrol_launch_dependents()
        mail.close()
