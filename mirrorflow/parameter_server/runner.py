"""The thread that feeds one worker, for as long as that worker's process lives."""

import threading
import weakref
from typing import Any, Protocol

from mirrorflow._tf import remote
from mirrorflow.parameter_server import per_worker
from mirrorflow.parameter_server.per_worker import PerWorkerValues
from mirrorflow.parameter_server.steps import CHIEF, Step, Steps, map_arguments
from mirrorflow.parameter_server.tasks import Task


class Dispatcher(Protocol):
    #: The random stream of the first worker. Each later worker has the next.
    first_stream: int

    def next_step(self, runner: "Runner") -> Step | None:
        """Waits for one. None means that the runner has been given up."""

    def report(self, runner: "Runner", value: Any, error: Exception | None) -> None: ...


class Runner:
    def __init__(self, task: Task, device: str, position: int, dispatcher: Dispatcher) -> None:
        """`position` is among the cluster's workers, whose indexes may have gaps."""
        self.task, self._position = task, position
        self.caller = remote.Caller(device)
        self._dispatcher = dispatcher
        self._own: weakref.WeakKeyDictionary[PerWorkerValues, Any] = weakref.WeakKeyDictionary()

    @property
    def _stream(self) -> int:
        return self._dispatcher.first_stream + self._position

    def start(self) -> None:
        threading.Thread(target=self._serve, name="mirrorflow-runner", daemon=True).start()

    def _serve(self) -> None:
        per_worker.here.worker, per_worker.here.is_internal = self.task.index, True
        with self.caller.entered():
            while self._run_next():
                pass

    def _run_next(self) -> bool:
        """Its own frame, so that an idle runner keeps no step's tensors alive."""
        if (step := self._dispatcher.next_step(self)) is None:
            return False
        try:
            args, kwargs = map_arguments(self._argument, step.args, step.kwargs)
            run = step.program.run if step.is_wanted else step.program.run_unheard
            value = self.caller.call(run, step.function, args, kwargs, self._position, self._stream)
            value = remote.fetched(value) if step.is_wanted else None
        except Exception as error:
            self._dispatcher.report(self, None, error)
        else:
            self._dispatcher.report(self, value, None)
        return True

    def _argument(self, value: Any) -> Any:
        if not isinstance(value, PerWorkerValues):
            return value
        if value not in self._own:
            self._own[value] = value._make(self._position, self._stream, self.caller)
        return self._own[value]


def update_metrics(steps: Steps) -> None:
    """The thread that does the chief's part of each step, in the order of `schedule`."""
    per_worker.here.is_internal = True
    while True:
        _update_next(steps)


def _update_next(steps: Steps) -> None:
    with steps.changed:
        steps.changed.wait_for(steps.can_update)
        step = steps.start_update()
    assert step.taken is not None
    outcome: tuple[Any, Exception | None]
    try:
        outcome = step.program.finish(step.taken), None
    except Exception as error:
        outcome = None, error
    with steps.changed:
        steps.finish(CHIEF, *outcome)
