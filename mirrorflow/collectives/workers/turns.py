"""Lets one thread at a time make a collective, under the watch, until one fails."""

import contextlib
import dataclasses
import functools
import threading
import time
from collections.abc import Callable, Iterator
from typing import Protocol

import tensorflow as tf

from mirrorflow._tf.call_stacks import Stack
from mirrorflow.cluster.health.watch import Watch
from mirrorflow.collectives.naming import profiler_name
from mirrorflow.errors import ReplicaMismatchError, WorkerError
from mirrorflow.transports.protocol import Array, Finish, Patience, Transport

_POLL_SECONDS = 0.001


@dataclasses.dataclass(frozen=True)
class Call:
    """What a worker is doing. All must have the same `purpose`; `detail` is only for errors."""

    purpose: str
    detail: str = ""
    remedy: str = "Make the same calls, in the same order, on every worker."
    timeout: float | None = None
    #: Where the program makes the call, as `path:line`.
    line: str = ""
    #: Gives the user's calls that led here, if workers compare them.
    stack: Callable[[], Stack] = tuple
    #: The purpose, without what only numbers the call.
    kind: str = ""
    #: Stands for what the worker has changed outside the steps. All must have the same.
    stamp: int = 0

    def __str__(self) -> str:
        return self.purpose + (f" ({self.line})" if self.line else "")


class Unfinished(Protocol):
    """A collective of several turns, between which no other may come."""

    def is_running(self) -> bool:
        """False once its step has ended without it."""

    def complete(self, patience: Patience) -> None:
        """Does the rest, without that step."""


class Turns:
    def __init__(self, transport: Transport, watch: Watch) -> None:
        self.transport, self.watch = transport, watch
        self._lock = threading.Lock()
        #: Why no collective can run any more.
        self._closed: str | None = None
        self._has_failed = False
        self.unfinished: Unfinished | None = None

    @property
    def is_taken(self) -> bool:
        return self._lock.locked()

    @property
    def has_failed(self) -> bool:
        return self._has_failed or self.watch.has_fault

    def close(self, reason: str) -> None:
        self._closed = reason

    @contextlib.contextmanager
    def take(self, call: Call, part_of: Unfinished | None = None) -> Iterator[Patience]:
        while True:
            with self._lock:
                other = None if self._closed or self.unfinished is part_of else self.unfinished
                if other is None or not other.is_running():
                    yield from self._turn(call, other)
                    return
            # Another thread is in a step.
            with self.watch.waiting(str(call), call.timeout) as patience:
                while self.unfinished is other and other.is_running():
                    patience()
                    time.sleep(_POLL_SECONDS)

    def _turn(self, call: Call, left_over: Unfinished | None) -> Iterator[Patience]:
        with (
            tf.profiler.experimental.Trace(profiler_name(call.purpose)),
            self.watch.waiting(str(call), call.timeout) as patience,
        ):
            if self._closed:
                raise WorkerError(
                    f"Expected all workers at {call.purpose}, but they are no longer connected: "
                    f"{self._closed}"
                )
            try:
                if left_over is not None:
                    left_over.complete(patience)
                yield patience
            except ReplicaMismatchError:
                raise  # All have raised it, so they are still in step.
            except BaseException as error:
                self._closed = str(error) or type(error).__name__
                self._has_failed = isinstance(error, WorkerError)
                raise

    def wait(self, finish: Finish, patience: Patience) -> Array:
        """For a transfer that ends once the last worker has come."""
        return finish(patience)

    def exchange_headers(self, header: Array, patience: Patience) -> Array:
        return self.wait(functools.partial(self.transport.gather, header), patience)
