"""Keeps MPI's transfers moving while a step computes. MPI moves data only inside its own calls."""

import collections
import dataclasses
import math
import threading
import time
from collections.abc import Generator
from typing import Any

from mirrorflow.cluster.mpi import world
from mirrorflow.transports.protocol import Array, Finish, Patience

#: Yields the requests that must end before it can go on, and returns the result.
Stages = Generator[list[Any], None, Array]

#: A later transfer waits, so that its buffers are not taken long before it can use them.
_MOST_BYTES, _MOST_TRANSFERS = 32 << 20, 16
#: Between two polls. A thread that only yields its core would get it back milliseconds later.
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.0002, 0.002


@dataclasses.dataclass(eq=False)
class _Transfer:
    stages: Stages
    size: int
    due: float
    requests: list[Any] = dataclasses.field(default_factory=list)
    result: Array | None = None


class Progress:
    """Transfers begin in the order of their start, and several are on their way at once."""

    def __init__(self, *, has_thread: bool = True) -> None:
        self._active: list[_Transfer] = []
        self._queued: collections.deque[_Transfer] = collections.deque()
        self._lock, self._has_work = threading.Lock(), threading.Event()
        self._error: BaseException | None = None
        self._moved = 0.0
        self._needs_thread = has_thread

    def start(self, stages: Stages, size: int, delay: float = 0.0) -> Finish:
        """It begins after `delay` seconds, or when it is finished if that is sooner."""
        transfer = _Transfer(stages, size, time.monotonic() + delay)
        with self._lock:
            self._queued.append(transfer)
            self._advance_quietly()
            if self._active or self._queued:
                self._has_work.set()
        if self._needs_thread:
            self._needs_thread = False
            threading.Thread(target=self._poll, name="mirrorflow-send", daemon=True).start()

        def has_ended() -> bool:
            if self._error is not None:
                raise self._error
            if transfer.result is None:
                self._advance()
            return transfer.result is not None

        def finish(patience: Patience) -> Array:
            with self._lock:
                transfer.due = 0.0
                try:
                    world.wait_until(has_ended, self, patience)
                except BaseException as error:
                    self._error = error
                    raise
            assert transfer.result is not None
            return transfer.result

        return finish

    def _poll(self) -> None:
        while self._error is None and self._has_work.wait():
            still = time.monotonic() - self._moved if self._active else math.inf
            time.sleep(min(max(still / 200, _SHORTEST_PAUSE), _LONGEST_PAUSE))
            with self._lock:
                self._advance_quietly()
                if not (self._active or self._queued):
                    self._has_work.clear()

    def _advance_quietly(self) -> None:
        """An error is left for whoever finishes a transfer."""
        if self._error is None:
            try:
                self._advance()
            except Exception as error:
                self._error = error

    def _advance(self) -> None:
        have_ended = world.module().Request.Testall
        for transfer in [*self._active]:
            if have_ended(transfer.requests):
                self._go_on(transfer)
        while self._queued and self._queued[0].due <= time.monotonic() and self._has_room():
            self._active.append(self._queued.popleft())
            self._go_on(self._active[-1])

    def _has_room(self) -> bool:
        size = sum(transfer.size for transfer in self._active)
        return size < _MOST_BYTES and len(self._active) < _MOST_TRANSFERS

    def _go_on(self, transfer: _Transfer) -> None:
        self._moved = time.monotonic()
        try:
            transfer.requests = next(transfer.stages)
        except StopIteration as end:
            transfer.result, transfer.requests = end.value, []
            self._active.remove(transfer)
