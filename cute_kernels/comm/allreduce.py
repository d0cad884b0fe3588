"""Joins a source, an exchange and an epilogue."""

import cutlass
from cutlass import Int32, cute

from cute_kernels.comm.context import Context
from cute_kernels.comm.epilogue import NormEpilogue, PlainEpilogue
from cute_kernels.comm.one_shot import OneShot
from cute_kernels.comm.sources import contribution, prefetch_indices
from cute_kernels.comm.two_shot import TwoShot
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
        epilogue.store(Int32(0), contribution(ctx, ctx.first_token), operands)
        epilogue.close()
    else:
        exchange = TwoShot if cutlass.const_expr(spec.exchange.two_shot) else OneShot
        mail = exchange(ctx, spec.exchange)
        emptied = mail.run(epilogue)
        epilogue.close()
        # Dependents start only now: blocks that took an SM early could keep out those that a peer waits for.
        cute.arch.griddepcontrol_launch_dependents()
        mail.close(emptied)
