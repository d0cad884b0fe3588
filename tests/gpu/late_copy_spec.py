"""The late copy's spec. Compiler processes import it, so it stays clear of torch."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from cute_kernels.specs.base import Address, Int, SimpleSpec


class LateCopyParams(NamedTuple):
    source: Address
    target: Address
    words: Int


@dataclass(frozen=True)
class LateCopySpec(SimpleSpec):
    entry: ClassVar[str] = "tests.gpu.late_copy_kernel:late_copy"
    params: ClassVar[type] = LateCopyParams
