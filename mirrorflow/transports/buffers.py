"""Arrays for results, which TensorFlow takes over without a copy, and which are used again."""

import sys
from typing import Any

import numpy as np

from mirrorflow.transports.protocol import Array

_ALIGNMENT = 64
#: The system's allocator reuses smaller blocks by itself. Larger ones come as fresh pages.
_SMALLEST_KEPT = 128 << 10
#: A free block is given back once this many requests have passed it by.
_IDLE_REQUESTS = 64


class Buffers:
    """A block is free again when no array or tensor refers to it."""

    def __init__(self) -> None:
        #: Each block, and the number of the request at which it was last seen in use.
        self._blocks: list[list[Any]] = []
        self._requests = 0
        self._references_when_free = _references([np.empty(0)])

    def take(self, count: int, dtype: Any) -> Array:
        """An uninitialized array."""
        size = count * np.dtype(dtype).itemsize
        block = self._block(size + _ALIGNMENT)
        start = -block.ctypes.data % _ALIGNMENT
        array: Array = block[start : start + size].view(dtype)
        return array

    def _block(self, size: int) -> Array:
        if size < _SMALLEST_KEPT:
            return np.empty(size, np.uint8)
        self._requests += 1
        found = None
        for entry in self._blocks:
            if _references(entry) > self._references_when_free:
                entry[1] = self._requests
            elif found is None and len(entry[0]) == size:
                found, entry[1] = entry[0], self._requests
        self._blocks = [e for e in self._blocks if self._requests - e[1] < _IDLE_REQUESTS]
        if found is None:
            found = np.empty(size, np.uint8)
            self._blocks.append([found, self._requests])
        return found


def _references(entry: list[Any]) -> int:
    return sys.getrefcount(entry[0])
