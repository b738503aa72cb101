"""The steps that wait for a worker or run on one, and what becomes of them."""

import collections
import dataclasses
import weakref
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from mirrorflow._tf.autograph import unconverted
from mirrorflow.parameter_server.changes import Changes
from mirrorflow.parameter_server.programs.program import Program

#: `schedule` waits while this many steps do. Each holds its arguments in memory.
QUEUE_LENGTH = 1024
#: Stands among the runners for the thread that updates metrics.
CHIEF = object()


@unconverted
class RemoteValue(tf.distribute.coordinator.RemoteValue):
    """The result of a scheduled function. Valid on the coordinator, outside any `tf.function`."""

    def __init__(self, wait: Callable[[Callable[[], bool]], None]) -> None:
        self._wait = wait
        self._is_ready = False
        #: Whether it needs no worker any more, though its metrics may be yet to be updated.
        self._has_run = False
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


def map_arguments(change: Callable[[Any], Any], args: Any, kwargs: Any) -> tuple[Any, Any]:
    """Most are not nested, and `tf.nest` is slow to rebuild even a tuple."""

    def one(value: Any) -> Any:
        return tf.nest.map_structure(change, value) if tf.nest.is_nested(value) else change(value)

    return tuple(map(one, args)), {name: one(value) for name, value in kwargs.items()}


@dataclasses.dataclass(eq=False)
class Step:
    function: Any
    program: Program
    args: Any
    kwargs: Any
    result: "weakref.ref[RemoteValue]"
    #: Whoever may withdraw it.
    owner: Any
    #: It changes nothing, so it is dropped with its result, and only that gets its error. Its
    #: owner does the chief's part.
    is_pure: bool
    #: How often it has failed though no task was down.
    mishaps: int = 0
    is_withdrawn: bool = False
    #: What its worker has returned for the chief's part.
    taken: list[tf.Tensor] | None = None

    @property
    def is_wanted(self) -> bool:
        """Whether the chief needs what the worker returns."""
        return self.result() is not None or self.program.split is not None

    def settle(self, value: Any = None, error: BaseException | None = None) -> None:
        if (result := self.result()) is not None:
            result._value, result._error = value, error
            result._is_ready = result._has_run = True


class Steps:
    """Its methods need `changed`, which also guards the rest of the coordinator's state."""

    def __init__(self) -> None:
        self.changed = Changes()
        self.waiting: collections.deque[Step] = collections.deque()
        #: By the runner that has it, or `CHIEF`.
        self.running: dict[Any, Step] = {}
        #: Those that are yet to update their metrics, in the order in which they will.
        self._updates: dict[Step, None] = {}
        self.error: BaseException | None = None
        self._failed_owner: Any = None
        #: While it is set, nothing starts.
        self.is_paused = False

    @property
    def is_idle(self) -> bool:
        return not (self.waiting or self.running or self._updates)

    @property
    def has_room(self) -> bool:
        return len(self.waiting) < QUEUE_LENGTH and len(self._updates) < 2 * QUEUE_LENGTH

    def add(self, step: Step) -> None:
        self.waiting.append(step)
        if step.program.split is not None and not step.is_pure:
            self._updates[step] = None
        self.changed.notify()

    def can_start(self) -> bool:
        if self.is_paused or not self.waiting:
            return False
        step = self.waiting[0]
        return not (step in self._updates and step.program.is_exclusive) or step is self._first()

    def start(self, runner: Any) -> Step | None:
        """Takes the first step that waits. None means that nobody needs it any more."""
        step = self.waiting.popleft()
        if not (step.is_pure and step.result() is None):
            self.running[runner] = step
        if len(self.waiting) in (0, QUEUE_LENGTH - 1):
            self.changed.notify()
        return self.running.get(runner)

    def _first(self) -> Step | None:
        return next(iter(self._updates), None)

    def can_update(self) -> bool:
        step = self._first()
        return not (step is None or step.taken is None or self.is_paused)

    def start_update(self) -> Step:
        self.running[CHIEF] = next(iter(self._updates))
        return self.running[CHIEF]

    def finish(self, runner: Any, value: Any = None, error: BaseException | None = None) -> None:
        """A runner that was given up has no step any more."""
        if (step := self.running.pop(runner, None)) is None:
            return
        if error is None and runner is not CHIEF and step in self._updates:
            step.taken, step.args, step.kwargs = value, (), {}
            if (result := step.result()) is not None:
                result._has_run = True
        else:
            self._updates.pop(step, None)
            step.settle(value, error)
        if error is not None and not step.is_pure and self.error is None:
            self.error, self._failed_owner = error, step.owner
            while self.waiting:
                self._cancel(self.waiting.pop())
        self.changed.notify()

    def take_back(self, runner: Any) -> None:
        if (step := self.running.pop(runner, None)) is not None:
            may_repeat = self.error is None and not step.is_withdrawn
            self.waiting.appendleft(step) if may_repeat else self._cancel(step)
        self.changed.notify()

    def withdraw(self, owner: Any) -> None:
        """None of the owner's steps starts any more."""
        for step in [*self.waiting, *self.running.values()]:
            step.is_withdrawn |= step.owner is owner
        for step in [step for step in self.waiting if step.is_withdrawn]:
            self.waiting.remove(step)
            self._cancel(step)
        self.changed.notify()

    def has_any_of(self, owner: Any) -> bool:
        return any(step.owner is owner for step in [*self.running.values(), *self._updates])

    def forget_error_of(self, owner: Any) -> None:
        if self._failed_owner is owner:
            self.error = self._failed_owner = None

    def _cancel(self, step: Step) -> None:
        message = "Expected this step to run, but an earlier one failed. Schedule it again."
        self._updates.pop(step, None)
        step.settle(error=tf.errors.CancelledError(None, None, message))
