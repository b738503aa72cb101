"""The lock of the coordinator's state, whose changes wake only the threads that they concern."""

import threading
import time
from collections.abc import Callable
from typing import Any


class Changes:
    """Like a `threading.Condition`, with which each step would wake every thread twice."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._waiters: dict[threading.Condition, Callable[[], Any]] = {}

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    def wait_for(self, condition: Callable[[], Any], timeout: float | None = None) -> None:
        """Other threads call `condition` too, so it must change nothing."""
        deadline = None if timeout is None else time.monotonic() + timeout
        while not condition():
            left = None if deadline is None else deadline - time.monotonic()
            if left is not None and left <= 0:
                return
            own = threading.Condition(self._lock)
            try:
                self._waiters[own] = condition
                own.wait(left)
            finally:
                self._waiters.pop(own, None)

    def notify(self) -> None:
        for waiter, condition in [*self._waiters.items()]:
            if condition():
                waiter.notify()
