"""The parameter values of all of a plan's launches, in one buffer.

Constants are written once. Each distinct address and tensor map has one cell, however many
launches read it, so that a call fills them all with a single copy.
"""

import ctypes
import functools
import operator
import struct
from collections.abc import Callable, Mapping, Sequence

from cute_kernels.specs.base import param_codes
from launch.planning.plan import BoxLayout, Launch, Ref

TENSOR_MAP_BYTES = 128
_CELL = 8


class Frame:
    def __init__(self, launches: Sequence[Launch], encode: Callable[[BoxLayout, int], bytes]) -> None:
        self._encode = encode
        maps = self._maps = list(dict.fromkeys(m for launch in launches for m in launch.maps))
        self._refs = list(
            dict.fromkeys(v for launch in launches for v in launch.values if isinstance(v, Ref))
        )
        self._tensors = sorted({ref.tensor for ref in [*self._refs, *(m.base for m in maps)]})
        self._pick = operator.itemgetter(*self._tensors)
        self._variable = struct.Struct(f"{TENSOR_MAP_BYTES}s" * len(maps) + "Q" * len(self._refs))
        constants = sum(len(launch.values) for launch in launches)
        self._buffer = ctypes.create_string_buffer(self._variable.size + _CELL * constants)

        base, free = ctypes.addressof(self._buffer), self._variable.size
        self.pointers = []  # for each launch, the array that the driver reads its parameters through
        for launch in launches:
            cells = [TENSOR_MAP_BYTES * maps.index(m) for m in launch.maps]
            for code, value in zip(param_codes(launch.spec.params), launch.values, strict=True):
                if isinstance(value, Ref):
                    cells.append(TENSOR_MAP_BYTES * len(maps) + _CELL * self._refs.index(value))
                else:
                    struct.pack_into(code, self._buffer, free, value)
                    cells.append(free)
                    free += _CELL
            self.pointers.append((ctypes.c_void_p * len(cells))(*(base + cell for cell in cells)))

    def fill(self, addresses: Mapping[str, int]) -> None:
        self._buffer.raw = _packed(self, self._pick(addresses))

    def pack(self, bases: tuple[int, ...]) -> bytes:
        at = dict(zip(self._tensors, bases, strict=True))
        return self._variable.pack(
            *[self._encode(layout, at[ref.tensor] + ref.offset) for ref, layout in self._maps],
            *[at[ref.tensor] + ref.offset for ref in self._refs],
        )


_packed = functools.lru_cache(maxsize=4096)(Frame.pack)  # a layer's addresses mostly recur at every step
