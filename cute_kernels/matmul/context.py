"""A matmul's spec and parameters, and the piece of it that is being worked on."""

from typing import NamedTuple

import cutlass
from cutlass import Boolean, Int32, Int64

from cute_kernels.primitives.invariant import Invariant
from cute_kernels.primitives.memory import global_array
from cute_kernels.primitives.scalar import select
from cute_kernels.specs.matmul import MatmulParams, MatmulSpec


class WorkTile(NamedTuple):
    """Some of one expert's rows, times the weights of some output columns."""

    expert: Int32
    first_row: Int32
    rows: Int32
    first_column: Int32

    def row(self, index: Int32) -> Int32:
        """Returns the tile's row with this index, or its last row if the index is past the end."""
        return self.first_row + cutlass.min(index, self.rows - 1)


class Matmul(Invariant):
    """The base of a kernel's context."""

    spec: MatmulSpec
    params: MatmulParams

    @property
    def input_depth(self) -> Int32:
        """Returns the 16-bit words in a row of the input, as it is multiplied."""
        return self.params.depth * self.spec.input_ratio

    def is_shared(self, work: WorkTile) -> Boolean:
        """Returns whether a tile is the shared expert's, in a matmul that has one."""
        return work.expert == self.params.experts - 1

    def base_of(self, name: str, work: WorkTile) -> Int64:
        """Returns the address from which a tile's expert is counted, in a tensor of `SharedExpertParams`."""
        base = getattr(self.params, name).base
        if not self.spec.has_shared_expert:
            return base
        return select(self.is_shared(work), getattr(self.params.shared_expert, name), base)

    def token_of(self, row: Int32) -> Int32:
        return global_array(self.params.order.token_of_row, Int32)[row]

    def output_address(self, row: Int32, byte: Int32) -> Int64:
        return self.params.out + Int64(byte) + Int64(row) * Int64(self.params.out_pitch)
