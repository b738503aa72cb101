"""Arrays for results, which TensorFlow takes over without a copy, and which are used again."""

import contextlib
import dataclasses
import math
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from mirrorflow.transports.protocol import Array

_ALIGNMENT = 64
#: The system's allocator reuses smaller blocks by itself. Larger ones come as fresh pages.
_SMALLEST_KEPT = 128 << 10
#: Bytes in all, for blocks of a size that has been asked for only once.
_MOST_UNPROVEN = 32 << 20
#: A free block is given back once this many requests have passed it by.
_IDLE_REQUESTS = 64
#: Any block is let go if it is not taken for this many of the gaps between its size's requests,
_IDLE_GAPS = 4
#: within these bounds.
_LEAST_SECONDS, _MOST_SECONDS = 1.0, 60.0
_SIZES_REMEMBERED = 1024


@dataclasses.dataclass
class _Block:
    memory: Array
    #: The number of the request at which it was last seen in use.
    request: int = 0
    expiry: float = math.inf
    is_proven: bool = False

    def references(self) -> int:
        return sys.getrefcount(self.memory)


def aligned(count: int, dtype: Any, memory: Callable[[int], Array] | None = None) -> Array:
    """An uninitialized array that TensorFlow need not copy. `memory` gives that many bytes."""
    size = count * np.dtype(dtype).itemsize
    block = memory(size + _ALIGNMENT) if memory else np.empty(size + _ALIGNMENT, np.uint8)
    start = -block.ctypes.data % _ALIGNMENT
    array: Array = block[start : start + size].view(dtype)
    return array


class Buffers:
    """A block is free again when no array or tensor refers to it.

    It is kept for as long as its size is asked for, as by the steps of a loop.
    """

    def __init__(self) -> None:
        self._blocks: list[_Block] = []
        #: When each size was last asked for, and the two longest gaps between its requests.
        self._sizes: dict[int, tuple[float, list[float]]] = {}
        self._requests = 0
        self._references_when_free = _Block(np.empty(0)).references()
        self._lock = threading.Lock()
        self._is_watched = False

    def take(self, count: int, dtype: Any) -> Array:
        """An uninitialized array."""
        return aligned(count, dtype, self._memory)

    def _memory(self, size: int) -> Array:
        if size < _SMALLEST_KEPT:
            return np.empty(size, np.uint8)
        with self._lock:
            is_proven = size in self._sizes
            block = self._free_block(size)
            if block is None:
                block = _Block(np.empty(size, np.uint8))
                unproven = sum(len(kept.memory) for kept in self._blocks if not kept.is_proven)
                if is_proven or unproven + size <= _MOST_UNPROVEN:
                    self._blocks.append(block)
                    self._watch()
            block.request, block.is_proven = self._requests, is_proven
            block.expiry = self._note_request(size)
            return block.memory

    def _free_block(self, size: int) -> _Block | None:
        self._requests += 1
        found = None
        for block in self._blocks:
            if block.references() > self._references_when_free:
                block.request = self._requests
            elif found is None and len(block.memory) == size:
                found, block.request = block, self._requests
        self._blocks = [b for b in self._blocks if self._requests - b.request < _IDLE_REQUESTS]
        return found

    def _note_request(self, size: int) -> float:
        """Returns the time until which a block of this size is worth keeping."""
        now = time.monotonic()
        last, gaps = self._sizes.pop(size, (now, [0.0, 0.0]))
        gaps = sorted([*gaps, now - last])[1:]
        self._sizes[size] = now, gaps
        if len(self._sizes) > _SIZES_REMEMBERED:
            del self._sizes[next(iter(self._sizes))]
        # One gap alone does not show a loop.
        return now + min(max(_IDLE_GAPS * gaps[0], _LEAST_SECONDS), _MOST_SECONDS)

    def _watch(self) -> None:
        """On a thread, since there may never be another request."""
        if not self._is_watched:
            with contextlib.suppress(RuntimeError):  # No thread starts while Python exits.
                threading.Thread(target=self._expire, name="mirrorflow-memory", daemon=True).start()
                self._is_watched = True

    def _expire(self) -> None:
        while True:
            time.sleep(_LEAST_SECONDS / 2)
            with self._lock:
                now = time.monotonic()
                self._blocks = [block for block in self._blocks if block.expiry > now]
                if not self._blocks:
                    self._is_watched = False
                    return
