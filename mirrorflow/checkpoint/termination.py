"""Turns a request to end, on any worker, into one that all see at the same step."""

import functools
import os
import signal
import threading
import time
from typing import Any, NamedTuple

from mirrorflow.core.protocols import Workers

#: What a shell reports for a process that SIGTERM has ended.
EXIT_CODE = 128 + signal.SIGTERM


class Notice(NamedTuple):
    #: The worker that was asked first.
    rank: int
    seconds_ago: float


class Termination:
    """Only the main thread can catch a signal. On any other, SIGTERM ends the process at once."""

    def __init__(self, workers: Workers | None) -> None:
        self._workers = workers
        self._asked_at: float | None = None
        self._previous: Any = None
        if threading.current_thread() is threading.main_thread():
            self._previous = signal.signal(signal.SIGTERM, self.ask)
            _spare_forked_children()

    def ask(self, *_: Any) -> None:
        self._asked_at = self._asked_at or time.monotonic()

    def poll(self) -> Notice | None:
        """All workers call it together, and get the same answer."""
        own = None if self._asked_at is None else time.monotonic() - self._asked_at
        ages = [own] if self._workers is None else self._workers.share("a pause between steps", own)
        notices = [Notice(rank, age) for rank, age in enumerate(ages) if age is not None]
        return max(notices, key=lambda notice: notice.seconds_ago, default=None)

    def obey(self, notice: Notice) -> None:
        """All workers are about to exit. None takes another's exit for a failure."""
        self._asked_at = None
        if self._workers is not None:
            self._workers.part(notice.rank, f"worker {notice.rank} was asked to end")

    def close(self) -> None:
        """A signal that came after the last step takes its usual course now."""
        is_main = threading.current_thread() is threading.main_thread()
        if is_main and signal.getsignal(signal.SIGTERM) == self.ask:
            signal.signal(signal.SIGTERM, self._previous or signal.SIG_DFL)
            if self._asked_at is not None:
                signal.raise_signal(signal.SIGTERM)


@functools.cache
def _spare_forked_children() -> None:
    """They have no steps between which to answer, and would outlive `terminate`."""

    def put_back() -> None:
        while isinstance(
            owner := getattr(signal.getsignal(signal.SIGTERM), "__self__", None), Termination
        ):
            signal.signal(signal.SIGTERM, owner._previous or signal.SIG_DFL)

    os.register_at_fork(after_in_child=put_back)
