"""Runs one function per replica, each on its own thread, one thread at a time.

A thread runs until it reaches a meeting or its end, and then the next one does. When all wait
at a meeting, the calling thread settles it, and the next round starts.
"""

import contextlib
import contextvars
import ctypes
import dataclasses
import queue
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from mirrorflow._tf.autograph import add_note
from mirrorflow.errors import ReplicaMismatchError

#: How long an interrupted call waits for a replica that is inside one long native call.
_GRACE_SECONDS = 2.0
#: A Ctrl-C that the system hands to another thread does not wake a waiting main thread.
_SIGNAL_CHECK_SECONDS = 0.1


class Observer(Protocol):
    """The owner's part in a round. Unless noted, methods are called on the calling thread."""

    def overlap_begins(self) -> None:
        """Called on a replica's thread, at the last moment when it is the only one running."""

    def turn_ended(self, rank: int) -> None: ...

    def excuse(self, rank: int) -> None:
        """Unblocks any replica that is waiting, outside a meeting, for `rank`."""

    def round_ended(self) -> None: ...

    def settle(self, requests: Sequence[Any]) -> Sequence[Any]:
        """Returns each replica's reply to its request at a meeting."""


class _Abandoned(BaseException):
    """Unwinds a replica whose call has failed elsewhere."""


@dataclasses.dataclass
class _Stop:
    """Why a thread stopped: for a meeting if `waiting`, else for good."""

    value: Any = None
    waiting: bool = False
    error: BaseException | None = None


class Turns:
    """One call across `size` replica threads."""

    def __init__(self, size: int, observer: Observer) -> None:
        self._size = size
        self._observer = observer
        self._replies: list[queue.SimpleQueue[Any]] = [queue.SimpleQueue() for _ in range(size)]
        self._events: queue.SimpleQueue[tuple[int, _Stop | None]] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._running: set[int] = set()
        self._abandoned = False
        self._stepped_aside = False
        #: Whether threads have stopped taking turns, because one had to wait for the others.
        self.overlapping = False

    def run(self, main: Callable[[int], Any]) -> list[Any]:
        """Returns `main(rank)` of every replica, or raises the first error."""
        try:
            for rank in range(self._size):
                thread = threading.Thread(
                    target=contextvars.copy_context().run,
                    args=(self._thread_main, main, rank),
                    name=f"mirrorflow-replica-{rank}",
                    daemon=True,
                )
                self._threads.append(thread)
                thread.start()
            replies: Sequence[Any] = [None] * self._size
            meetings = 0
            while True:
                stops = self._round(replies)
                if not any(stop.waiting for stop in stops):
                    return [stop.value for stop in stops]
                _require_all_waiting(stops, meetings)
                replies = self._observer.settle([stop.value for stop in stops])
                meetings += 1
        finally:
            self._end_threads()

    def meet(self, rank: int, request: Any) -> Any:
        """On a replica's thread: waits for the others, and returns the reply."""
        self._events.put((rank, _Stop(request, waiting=True)))
        return self._await_turn(rank)

    def step_aside(self, rank: int) -> None:
        """On a replica's thread: lets the others run, since it is about to wait for them."""
        if not self._stepped_aside:
            self._stepped_aside = True
            self._observer.overlap_begins()
        self._events.put((rank, None))

    def _await_turn(self, rank: int) -> Any:
        reply = None if self._abandoned else self._replies[rank].get()
        if self._abandoned:
            raise _Abandoned
        return reply

    def _thread_main(self, main: Callable[[int], Any], rank: int) -> None:
        try:
            try:
                self._await_turn(rank)
                stop = _Stop(main(rank))
            except BaseException as error:
                stop = _Stop(error=error)
            self._events.put((rank, stop))
        except _Abandoned:
            return

    def _round(self, replies: Sequence[Any]) -> list[_Stop]:
        stops: dict[int, _Stop] = {}

        def failed() -> bool:
            return any(stop.error is not None for stop in stops.values())

        for rank in range(self._size):
            if failed():
                break
            self._running.add(rank)
            self._replies[rank].put(replies[rank])
            while self._running and not self.overlapping:
                self._receive(stops)
            self._observer.turn_ended(rank)
        while self._running:
            self._excuse_stopped()
            self._receive(stops)
        self._observer.round_ended()
        # The first error in time is the cause; the rest followed from it.
        for rank, stop in stops.items():
            if stop.error is not None:
                add_note(stop.error, f"Raised in replica {rank} of {self._size}.")
                raise stop.error
        return [stops[rank] for rank in range(self._size)]

    def _receive(self, stops: dict[int, _Stop]) -> None:
        rank, stop = self._next_event()
        if stop is None:
            self.overlapping = True
        else:
            stops[rank] = stop
            self._running.discard(rank)

    def _next_event(self) -> tuple[int, _Stop | None]:
        while True:
            with contextlib.suppress(queue.Empty):
                return self._events.get(timeout=_SIGNAL_CHECK_SECONDS)

    def _excuse_stopped(self) -> None:
        for rank in set(range(self._size)) - self._running:
            self._observer.excuse(rank)

    def _end_threads(self) -> None:
        self._abandoned = True
        for rank in self._running:  # Only after an interrupt.
            ctypes.pythonapi.PyThreadState_SetAsyncExc(
                ctypes.c_ulong(self._threads[rank].ident or 0), ctypes.py_object(_Abandoned)
            )
        if self._running and self.overlapping:
            for rank in range(self._size):
                self._observer.excuse(rank)
        deadline = time.monotonic() + _GRACE_SECONDS
        for rank, thread in enumerate(self._threads):
            self._replies[rank].put(None)
            if thread.is_alive():
                thread.join(max(deadline - time.monotonic(), 0.1))


def _require_all_waiting(stops: Sequence[_Stop], meetings: int) -> None:
    waiting = [stop.waiting for stop in stops]
    if not all(waiting):
        late, done = waiting.index(True), waiting.index(False)
        raise ReplicaMismatchError(
            "Expected all replicas to reach the same number of merge points (`merge_call`, "
            f"`all_reduce`, `all_gather` or an aggregated write), but replica {done} returned "
            f"after {meetings} while replica {late} reached another: {stops[late].value}. Make "
            "these calls on every replica, whatever its id or data."
        )
