"""The parameter values of a plan's launches, as the bytes that the driver reads.

All tensor maps come first, and then an 8-byte cell for every other parameter.
"""

import functools
import operator
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from cute_kernels.specs.base import KernelSpec, param_codes, param_paths
from launch.planning.plan import BoxLayout, Launch, Ref

TENSOR_MAP_BYTES = 128
_CELL_BYTES = 8
_ADDRESS_CODE = "q"


class FrameLayout:
    """Where each parameter of a sequence of kernels lies."""

    def __init__(self, specs: Sequence[KernelSpec]) -> None:
        maps = sum(spec.tensor_maps for spec in specs)
        codes = [code for spec in specs for code in param_codes(spec.params)]
        cells = (f"{code}{_CELL_BYTES - struct.calcsize(code)}x" for code in codes)
        self.struct = struct.Struct("=" + f"{TENSOR_MAP_BYTES}s" * maps + "".join(cells))
        self.address_cells = [cell for cell, code in enumerate(codes) if code == _ADDRESS_CODE]
        self.flatteners = [operator.attrgetter(*param_paths(spec.params)) for spec in specs]

        map_offsets = iter(range(0, self.struct.size, TENSOR_MAP_BYTES))
        cell_offsets = iter(range(maps * TENSOR_MAP_BYTES, self.struct.size, _CELL_BYTES))
        self.offsets = [  # of each kernel's parameters
            [next(map_offsets) for _ in range(spec.tensor_maps)]
            + [next(cell_offsets) for _ in param_codes(spec.params)]
            for spec in specs
        ]


class Frame:
    """One plan's values, which lack only their tensors' addresses.

    A server keeps thousands of these, so they hold tuples of plain values, which the garbage collector skips.
    """

    __slots__ = ("_cells", "_encode", "_maps", "_owners", "_pick", "_struct", "_tensors", "_values")

    def __init__(
        self, layout: FrameLayout, launches: Sequence[Launch], encode: Callable[[BoxLayout, int], bytes]
    ) -> None:
        values: list[Any] = []
        cells, owners = [], []
        for flatten, launch in zip(layout.flatteners, launches, strict=True):
            values += flatten(launch.params)
        for cell in layout.address_cells:
            if type(ref := values[cell]) is Ref:
                values[cell] = ref.offset
                cells.append(cell)
                owners.append(ref.tensor)
        self._struct, self._encode = layout.struct, encode
        self._values, self._cells, self._owners = tuple(values), tuple(cells), tuple(owners)
        self._maps = tuple([tensor_map for launch in launches for tensor_map in launch.maps])
        self._tensors = tuple({*owners, *[tensor_map.base.tensor for tensor_map in self._maps]})
        self._pick = operator.itemgetter(*self._tensors)

    def packed(self, addresses: Mapping[str, int]) -> bytes:
        return _pack_once(self, self._pick(addresses))

    def pack(self, bases: tuple[int, ...]) -> bytes:
        base_of, values = dict(zip(self._tensors, bases, strict=True)), list(self._values)
        for cell, tensor in zip(self._cells, self._owners, strict=True):
            values[cell] += base_of[tensor]
        maps = [self._encode(layout, base_of[ref.tensor] + ref.offset) for ref, layout in self._maps]
        return self._struct.pack(*maps, *values)


_pack_once = functools.lru_cache(maxsize=4096)(Frame.pack)  # a layer's addresses mostly recur at every step
