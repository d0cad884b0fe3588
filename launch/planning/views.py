"""Activations are used where they lie. A view that vectors cannot reach goes through a packed copy."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from cute_kernels.specs.base import VECTOR
from cute_kernels.specs.rows import CopyParams, CopySpec
from launch.planning.operand import INT32_LIMIT, Operand, Operands
from launch.planning.plan import COPIES, Launch, Plan, Ref, Rows


def _in_place(matrix: Operand) -> Rows | None:
    (rows, columns), (row_stride, column_stride) = matrix.shape, matrix.strides
    stride = row_stride if rows > 1 else columns
    fits = column_stride == 1 and stride % VECTOR == 0 and columns <= stride < INT32_LIMIT // 2
    return Rows(Ref(matrix.name), 2 * stride) if fits and not matrix.misalignment else None


def readable(plan: Plan, matrix: Operand) -> Rows:
    if (view := _in_place(matrix)) is not None:
        return view
    rows, columns = matrix.shape
    packed = plan.scratch(2 * rows * columns, COPIES)
    params = CopyParams(Ref(matrix.name), matrix.strides[0], matrix.strides[1], packed, columns, 1, columns)
    plan.launches.append(Launch(CopySpec(), rows, params))
    return Rows(packed, 2 * columns)


def shared_rows(plan: Plan, operands: Operands, shape: dict[str, int], dtype: torch.dtype) -> Rows | None:
    return readable(plan, operands["shared"].expect(shape, [dtype])) if "shared" in operands else None


def _check_distinct_elements(out: Operand) -> None:
    reach = 1
    for stride, size in sorted(zip(out.strides, out.shape, strict=True)):
        if size > 1 and stride < reach and 0 not in out.shape:
            raise ValueError(f"{out.name} has strides {list(out.strides)}; its elements must not overlap")
        reach += stride * (size - 1)


@contextmanager
def writable(
    plan: Plan,
    operands: Operands,
    shape: dict[str, int],
    dtype: torch.dtype,
    whole: bool = True,
    name: str = "out",
) -> Iterator[Rows]:
    """Where the launches planned inside this block write the call's output, or rows of it if not `whole`."""
    rows, columns = shape.values()
    if name not in operands:
        yield Rows(plan.output(name, (rows, columns), dtype), 2 * columns)
        return
    out = operands[name].expect(shape, [dtype])
    _check_distinct_elements(out)
    if (view := _in_place(out)) is not None:
        yield view
        return
    packed = plan.scratch(2 * rows * columns, COPIES) if whole else readable(plan, out).base
    yield Rows(packed, 2 * columns)
    params = CopyParams(packed, columns, 1, Ref(name), out.strides[0], out.strides[1], columns)
    plan.launches.append(Launch(CopySpec(), rows, params))
