"""The steps that wait for a worker or run on one, and what becomes of them."""

import collections
import dataclasses
import threading
import weakref
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from mirrorflow._tf.autograph import unconverted

#: `schedule` waits while this many steps do. Each holds its arguments in memory.
QUEUE_LENGTH = 1024


@unconverted
class RemoteValue(tf.distribute.coordinator.RemoteValue):
    """The result of a scheduled function. Valid on the coordinator, outside any `tf.function`."""

    def __init__(self, wait: Callable[[Callable[[], bool]], None]) -> None:
        self._wait = wait
        self._is_ready = False
        self._value: Any = None
        self._error: BaseException | None = None

    def get(self) -> Any:
        """Waits for the function, and returns its tensors or raises its error."""
        self._wait(lambda: self._is_ready)
        if self._error is not None:
            raise self._error
        return self._value

    def fetch(self) -> Any:
        """Like `get`, with NumPy values in place of dense tensors."""
        return tf.nest.map_structure(lambda v: v.numpy() if hasattr(v, "numpy") else v, self.get())


@dataclasses.dataclass(eq=False)
class Step:
    function: Any
    args: Any
    kwargs: Any
    result: "weakref.ref[RemoteValue]"
    #: It changes nothing, so it is dropped with its result, and only that gets its error.
    is_pure: bool
    #: How often it has failed though no task was down.
    mishaps: int = 0

    def settle(self, value: Any = None, error: BaseException | None = None) -> None:
        if (result := self.result()) is not None:
            result._value, result._error, result._is_ready = value, error, True


class Steps:
    """Its methods need `changed`, which also guards the rest of the coordinator's state."""

    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.waiting: collections.deque[Step] = collections.deque()
        #: By the runner that has it.
        self.running: dict[Any, Step] = {}
        self.error: BaseException | None = None

    @property
    def is_idle(self) -> bool:
        return not (self.waiting or self.running)

    def finish(self, runner: Any, value: Any = None, error: BaseException | None = None) -> None:
        """A runner that was given up has no step any more."""
        if (step := self.running.pop(runner, None)) is None:
            return
        step.settle(value, error)
        if error is not None and not step.is_pure and self.error is None:
            self.error = error
            while self.waiting:
                self._cancel(self.waiting.pop())
        self.changed.notify_all()

    def take_back(self, runner: Any) -> None:
        if (step := self.running.pop(runner, None)) is not None:
            self.waiting.appendleft(step) if self.error is None else self._cancel(step)
        self.changed.notify_all()

    @staticmethod
    def _cancel(step: Step) -> None:
        message = "Expected this step to run, but an earlier one failed. Schedule it again."
        step.settle(error=tf.errors.CancelledError(None, None, message))
