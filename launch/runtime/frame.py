"""The parameter values of a plan's launches, as the bytes that the driver reads.

All tensor maps come first, and then an 8-byte cell for every other parameter.
"""

import functools
import operator
import struct
from collections.abc import Callable, Mapping, Sequence

from cute_kernels.specs.base import KernelSpec, flatten, param_codes
from launch.planning.plan import BoxLayout, Launch, Ref

TENSOR_MAP_BYTES = 128
_CELL_BYTES = 8


class FrameLayout:
    """Where each parameter of a sequence of kernels lies."""

    def __init__(self, specs: Sequence[KernelSpec]) -> None:
        maps = sum(spec.tensor_maps for spec in specs)
        codes = [code for spec in specs for code in param_codes(spec.params)]
        cells = (f"{code}{_CELL_BYTES - struct.calcsize(code)}x" for code in codes)
        self.struct = struct.Struct("=" + f"{TENSOR_MAP_BYTES}s" * maps + "".join(cells))

        map_offsets = iter(range(0, self.struct.size, TENSOR_MAP_BYTES))
        cell_offsets = iter(range(maps * TENSOR_MAP_BYTES, self.struct.size, _CELL_BYTES))
        self.offsets = [  # of each kernel's parameters
            [next(map_offsets) for _ in range(spec.tensor_maps)]
            + [next(cell_offsets) for _ in param_codes(spec.params)]
            for spec in specs
        ]


class Frame:
    """One plan's values, which lack only their tensors' addresses. A server keeps thousands of these."""

    def __init__(
        self, layout: FrameLayout, launches: Sequence[Launch], encode: Callable[[BoxLayout, int], bytes]
    ) -> None:
        self._struct, self._encode = layout.struct, encode
        self._maps = [tensor_map for launch in launches for tensor_map in launch.maps]
        self._values = flatten(tuple(launch.params for launch in launches))
        self._cells = [cell for cell, value in enumerate(self._values) if isinstance(value, Ref)]
        tensors = {self._values[cell].tensor for cell in self._cells} | {m.base.tensor for m in self._maps}
        self._tensors = tuple(tensors)
        self._pick = operator.itemgetter(*self._tensors)

    def packed(self, addresses: Mapping[str, int]) -> bytes:
        return _pack_once(self, self._pick(addresses))

    def pack(self, bases: tuple[int, ...]) -> bytes:
        base_of, values = dict(zip(self._tensors, bases, strict=True)), self._values.copy()
        for cell in self._cells:
            ref = values[cell]
            values[cell] = base_of[ref.tensor] + ref.offset
        maps = [self._encode(layout, base_of[ref.tensor] + ref.offset) for ref, layout in self._maps]
        return self._struct.pack(*maps, *values)


_pack_once = functools.lru_cache(maxsize=4096)(Frame.pack)  # a layer's addresses mostly recur at every step
