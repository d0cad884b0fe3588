"""A producer that lets its dependents start at once, and writes their input milliseconds later."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from cute_kernels.specs.base import Address, Int, PortableSpec


class LateCopyParams(NamedTuple):
    source: Address
    target: Address
    words: Int


@dataclass(frozen=True)
class LateCopySpec(PortableSpec):
    entry: ClassVar[str] = "tests.gpu.late_copy_kernel:late_copy"
    params: ClassVar[type] = LateCopyParams
