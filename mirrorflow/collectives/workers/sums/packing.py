"""Lays out the arrays of one sum. A step repeats its sums, so each layout is worked out once."""

import dataclasses
import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from mirrorflow.collectives.workers import wire
from mirrorflow.collectives.workers.headers import NOTHING, ROOM
from mirrorflow.transports.protocol import Array

#: Above this many bytes, copying an array into a pack costs more than summing it alone.
_LARGEST_FUSED = 256 << 10


class Kind(NamedTuple):
    dtype: np.dtype[Any]
    shape: tuple[int, ...]


@dataclasses.dataclass
class _Pack:
    dtype: np.dtype[Any]
    #: Where each array lies in it, by that array's number.
    places: dict[int, slice] = dataclasses.field(default_factory=dict)
    length: int = 0

    @property
    def words(self) -> int:
        return wire.words_for(self.length * self.dtype.itemsize)


class Packing:
    """Half-precision arrays travel as float32, unless `compressed`.

    A pack is full at `most_fused` bytes, unless that is 0.
    """

    def __init__(self, kinds: Sequence[Kind], compressed: bool, most_fused: int) -> None:
        self.kinds, self.outline = kinds, wire.outline(kinds, most_fused)
        self._summable: Any = np.ravel if compressed else wire.summable
        packs: dict[Hashable, _Pack] = {}
        taken: dict[Any, int] = {}
        for index, (dtype, shape) in enumerate(kinds):
            sample, count = self._summable(np.zeros(1, dtype)), math.prod(shape)
            key: Hashable = index
            if count * dtype.itemsize <= _LARGEST_FUSED:
                before = taken.get(sample.dtype, 0)
                key = sample.dtype, most_fused and before // most_fused
                taken[sample.dtype] = before + count * sample.nbytes
            pack = packs.setdefault(key, _Pack(sample.dtype))
            pack.places[index] = slice(pack.length, pack.length + count * len(sample))
            pack.length = pack.places[index].stop
        self._packs = sorted(packs.values(), key=lambda pack: pack.words)
        #: The places in a header of the first packs, which fit there.
        self._in_header: list[slice] = []
        for pack in self._packs:
            start = self._in_header[-1].stop if self._in_header else 0
            if start + pack.words <= ROOM:
                self._in_header.append(slice(start, start + pack.words))

    def packed(self, arrays: Sequence[Array]) -> list[Array]:
        """An array that travels alone is not copied."""
        flats = [[self._summable(arrays[index]) for index in pack.places] for pack in self._packs]
        return [np.concatenate(parts) if len(parts) > 1 else parts[0] for parts in flats]

    def for_header(self, packs: Sequence[Array]) -> Array:
        if not self._in_header:
            return NOTHING
        words = np.zeros(self._in_header[-1].stop, np.int64)
        for place, pack in zip(self._in_header, packs, strict=False):
            words[place].view(pack.dtype)[: len(pack)] = pack
        return words

    def totals_in(self, headers: Sequence[Array]) -> list[Array]:
        """Of the first packs, given what each worker has made with `for_header`."""
        return [
            functools.reduce(
                np.add, [own[place].view(pack.dtype)[: pack.length] for own in headers]
            )
            for place, pack in zip(self._in_header, self._packs, strict=False)
        ]

    def unpacked(self, totals: Sequence[Array]) -> list[Array]:
        results = [NOTHING] * len(self.kinds)
        for pack, total in zip(self._packs, totals, strict=True):
            for index, place in pack.places.items():
                results[index] = wire.restored(total[place], *self.kinds[index])
        return results


def of_arrays(arrays: Sequence[Array], compressed: bool, most_fused: int) -> Packing:
    return _cached(tuple([(array.dtype, array.shape) for array in arrays]), compressed, most_fused)


@functools.lru_cache(maxsize=1024)
def _cached(kinds: tuple[Any, ...], compressed: bool, most_fused: int) -> Packing:
    return Packing([*map(Kind._make, kinds)], compressed, most_fused)
