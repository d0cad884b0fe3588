"""A thread's place in its cluster's rows."""

from cutlass import Boolean, Int32, Int64, cute

from cute_kernels.primitives.invariant import Invariant
from cute_kernels.primitives.memory import Vector, load_vector, store_vector
from cute_kernels.primitives.scalar import divide_up
from cute_kernels.specs.base import VECTOR
from cute_kernels.specs.comm import AllreduceParams, AllreduceSpec


class Context(Invariant):
    """Gives a thread one vector of a row. Those past the row's end take part in everything, with zeros."""

    def __init__(self, spec: AllreduceSpec, params: AllreduceParams) -> None:
        self.spec, self.params = spec, params
        self.thread, self.block = cute.arch.thread_idx()[0], cute.arch.block_idx()[0]
        self.blocks = cute.arch.grid_dim()[0]
        self.first_token, self.clusters = cute.arch.cluster_idx()[0], cute.arch.cluster_dim()[0]
        self.rounds = divide_up(params.tokens - self.first_token, self.clusters)
        self.vector = cute.arch.block_idx_in_cluster() * spec.threads + self.thread
        self.inside = self.vector * VECTOR < params.columns

    def token(self, round_: Int32) -> Int32:
        return self.first_token + round_ * self.clusters

    def address(self, base: Int64, pitch: Int64, row: Int32) -> Int64:
        return base + Int64(row) * pitch + Int64(16 * self.vector)

    def load(self, base: Int64, pitch: Int64, row: Int32, wanted: Boolean | bool = True) -> Vector:
        return load_vector(self.address(base, pitch, row), self.inside & wanted)

    def store(self, base: Int64, pitch: Int64, row: Int32, words: Vector) -> None:
        store_vector(self.address(base, pitch, row), words, self.inside)
