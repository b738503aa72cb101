"""Hands steps to the workers that are up, and takes back those of a worker that goes down."""

import logging
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from mirrorflow._tf import op_errors, remote
from mirrorflow._tf.autograph import add_note
from mirrorflow.cluster import addresses
from mirrorflow.cluster.access.gate import Introductions
from mirrorflow.cluster.access.guard import Guard
from mirrorflow.cluster.access.hosts import JobHosts
from mirrorflow.cluster.health import limits
from mirrorflow.cluster.health.clock import Stopwatch
from mirrorflow.errors import ClusterError, WorkerLostError, WorkerTimeoutError
from mirrorflow.parameter_server import per_worker
from mirrorflow.parameter_server.health import last_resort, probe
from mirrorflow.parameter_server.programs.program import program_of
from mirrorflow.parameter_server.runner import Runner, update_metrics
from mirrorflow.parameter_server.steps import RemoteValue, Step, Steps
from mirrorflow.parameter_server.tasks import Task, Tasks

_POLL_SECONDS = 0.1
#: How long training waits for the other workers, once it could start.
_STRAGGLER_SECONDS = 10.0
#: How long an error that may come from a lost task waits for a probe to say so.
_CAUSE_SECONDS = 0.5
_RUNTIME_LAG_SECONDS = 2.0
#: gRPC takes no infinite limit.
_LONGEST_SILENCE_SECONDS = 86_400.0
#: A killed worker delays no call, so it stays in the runtime's cluster for this long. Each change
#: of that cluster leaves threads behind in the chief.
_RESTART_SECONDS = 30.0
_MOST_MISHAPS = 3
_NOT_STARTED = "has not started"
_log = logging.getLogger("mirrorflow")


def _is_of_network(error: Exception) -> bool:
    kinds = tf.errors.UnavailableError, tf.errors.AbortedError, tf.errors.CancelledError
    # A failed copy of a result is a `RuntimeError`, whose text depends on gRPC's release.
    texts = ":UNAVAILABLE:", "grpc_status:14"
    return isinstance(error, kinds) or any(text in str(error) for text in texts)


def _may_be_of_a_loss(error: Exception) -> bool:
    return _is_of_network(error) or "GRPC error" in str(error)


class Dispatcher:
    """One for each process, which can be connected to one cluster only."""

    def __init__(self, tasks: Tasks) -> None:
        self.tasks = tasks
        self._limits = limits.Limits.from_environment()
        self._steps = Steps()
        self._changed = self._steps.changed
        #: Why each task that is down is so.
        self._down = dict.fromkeys(tasks.all, _NOT_STARTED)
        self._awaited_until: dict[Task, float] = {}
        self._runners: dict[Task, Runner] = {}
        self._lost: str | None = None
        self._has_raised = threading.Event()
        self._is_started = False
        self.first_stream = 0
        #: The tasks that the runtime is being connected to again.
        self._connecting: list[Task] = []
        self._own = tasks.own_address()
        addresses.claim(self._own.port, "the coordinator").close()  # Before the long wait.
        is_local = self._own.is_loopback and all(task.address.is_loopback for task in tasks.all)
        self._guard = Guard(JobHosts(), "the coordinator", loopback_only=is_local)
        introductions = Introductions(self._guard)
        silence = min(self._limits.silence, _LONGEST_SILENCE_SECONDS)
        # Giving up a parameter server ends the job, so it gets longer.
        self._probes = {
            task: probe.Probe(
                task, silence * (2 if task.job == "ps" else 1), introductions, self._on_change
            )
            for task in tasks.all
        }
        for one in self._probes.values():
            one.start()
        # The runtime has one limit for all tasks. A probe, which can name the task, comes first.
        remote.limit_silence(2 * silence + _RUNTIME_LAG_SECONDS)
        self._start()
        remote.explain_errors(self.explained)
        threading.Thread(target=self._reconnect, name="mirrorflow-reconnect", daemon=True).start()
        threading.Thread(
            target=update_metrics, args=[self._steps], name="mirrorflow-metrics", daemon=True
        ).start()

    def _start(self) -> None:
        with self._changed:
            self._wait(lambda: not self._missing())
            self._changed.wait_for(lambda: not self._down, _STRAGGLER_SECONDS)
            for task in self._down:
                _log.warning("mirrorflow: Starting without %s, which joins once it is up.", task)
            up = [task for task in self.tasks.all if task not in self._down]
            self._is_started = True
        absent = Tasks.as_jobs(task for task in self.tasks.all if task not in up)
        with self._guard.starting_tensorflow(self._own.port):
            context = remote.connect(str(self._own), Tasks.as_jobs(self.tasks.all), absent)
        for one in self._probes.values():
            one.claim(context)
        remote.set_tasks(str(self._own), Tasks.as_jobs(up))
        self._connected = set(up)
        gpus = {device.name for device in tf.config.list_logical_devices("GPU")}
        has_gpus = all(task.device("GPU") in gpus for task in up if task.job == "worker")
        self.device_type = "GPU" if has_gpus else "CPU"
        with self._changed:
            self._add_runners(up)

    def _missing(self) -> list[Task]:
        """The tasks without which no step can run."""
        has_worker = any(task not in self._down for task in self.tasks.workers)
        return [t for t in self._down if t.job == "ps" or not has_worker or t in self._connecting]

    def _add_runners(self, tasks: list[Task]) -> None:
        for task in tasks:
            if task.job == "worker" and task not in self._down and task not in self._runners:
                device, position = task.device(self.device_type), self.tasks.workers.index(task)
                self._runners[task] = Runner(task, device, position, self)
                self._runners[task].start()

    # The program's side.

    def schedule(
        self, function: Any, args: Any, kwargs: Any, owner: Any = None, *, is_pure: bool = False
    ) -> RemoteValue:
        result, program = RemoteValue(self.wait), program_of(function)
        step = Step(function, program, args, kwargs, weakref.ref(result), owner, is_pure)
        with self._changed:
            self._wait(lambda: self._steps.has_room)
            self.raise_error()
            self._steps.add(step)
        return result

    def withdraw(self, owner: Any) -> None:
        """Cancels the owner's waiting steps, and waits for the others, whose errors it drops."""
        with self._changed:
            self._steps.withdraw(owner)
            self._wait(lambda: not self._steps.has_any_of(owner))
            self._steps.forget_error_of(owner)

    def join(self) -> None:
        with self._changed:
            self._wait(lambda: self._steps.is_idle)
            self.raise_error()

    def done(self) -> bool:
        with self._changed:
            self.raise_error()
            return self._steps.is_idle

    def wait(self, condition: Callable[[], bool]) -> None:
        with self._changed:
            self._wait(condition)

    def raise_error(self) -> None:
        """A step's, once, and only when no other step is running any more."""
        with self._changed:
            self._require_servers()
            if self._steps.error is not None:
                self._wait(lambda: self._steps.is_idle)
                error, self._steps.error = self._steps.error, None
                if error is not None:
                    raise error

    def _require_servers(self) -> None:
        if self._lost is not None:
            raise self._loss()

    def _loss(self) -> Exception:
        self._has_raised.set()
        return op_errors.also_op_error(
            WorkerLostError,
            f"Expected all parameter servers to keep their variables, but {self._lost}. "
            "Start it and this program again, and resume from a checkpoint.",
        )

    def explained(self, error: Exception) -> Exception:
        """Of the program's own call to a task, such as a read of a variable."""
        if per_worker.here.is_internal or not _may_be_of_a_loss(error):
            return error
        return error if self._answer(self.tasks.servers) or not self._lost else self._loss()

    def _answer(self, tasks: Sequence[Task]) -> bool:
        """Asks the tasks now, and waits until all have answered or one is down."""
        asked_at = time.monotonic()
        with self._changed:
            while not (self._lost or any(task in self._down for task in tasks)):
                silent = [task for task in tasks if self._probes[task].heard_at < asked_at]
                if not silent:
                    return True
                for task in silent:
                    self._probes[task].ask()
                self._changed.wait_for(lambda: self._lost, _POLL_SECONDS / 5)
        return False

    def _wait(self, condition: Callable[[], bool]) -> None:
        """Without a limit while steps can run."""
        stalled, has_warned, timeout = None, False, self._limits.timeout
        while not condition():
            self._require_servers()
            if missing := self._missing():
                refusals = [self._probes[task].refusal for task in missing]
                if not self._is_started and any(refusals):
                    raise ClusterError(max(refusals))
                stalled = stalled or Stopwatch()
                cause = "; ".join(f"{task} {self._down[task]}" for task in missing[:4])
                if stalled.read() > timeout:
                    raise WorkerTimeoutError(
                        f"Expected every parameter server and a worker within {timeout:g} s, but "
                        f"{cause}. Start it, or raise MIRRORFLOW_TIMEOUT."
                    )
                if stalled.read() > limits.warning_time(timeout) and not has_warned:
                    has_warned = True
                    _log.warning("mirrorflow: The coordinator is waiting: %s.", cause)
            else:
                stalled, has_warned = None, False
            self._changed.wait_for(lambda: self._lost or condition(), _POLL_SECONDS)

    # The runners' side.

    def next_step(self, runner: Runner) -> Step | None:
        def is_given_up() -> bool:
            return self._runners.get(runner.task) is not runner

        with self._changed:
            while True:
                self._changed.wait_for(lambda: is_given_up() or self._steps.can_start())
                if is_given_up():
                    return None
                if (step := self._steps.start(runner)) is not None:
                    return step

    def report(self, runner: Runner, value: Any, error: Exception | None) -> None:
        with self._changed:
            if error is not None:
                if _may_be_of_a_loss(error):
                    self._changed.wait_for(
                        lambda: self._lost or runner not in self._steps.running, _CAUSE_SECONDS
                    )
                step = self._steps.running.get(runner)
                if step is None or self._lost:
                    return
                if _is_of_network(error) and step.mishaps < _MOST_MISHAPS:
                    step.mishaps += 1
                    _log.warning(
                        "mirrorflow: A connection broke in a step on %s, which runs again.",
                        runner.task,
                    )
                    self._give_up(runner.task)
                    return
                add_note(error, f"Raised in a step on {runner.task.name}.")
            self._steps.finish(runner, value, error)

    # The probes' side.

    def _on_change(self, task: Task, why_down: str) -> None:
        with self._changed:
            if not why_down:
                del self._down[task]
            else:
                self._down[task] = why_down
                is_killed = why_down == probe.KILLED
                self._awaited_until[task] = time.monotonic() + _RESTART_SECONDS * is_killed
                if task.job == "worker" and self._is_started:
                    _log.warning("mirrorflow: %s %s. Its steps go to the others.", task, why_down)
                    self._give_up(task)
                elif self._is_started and self._lost is None:
                    self._lost, self._steps.is_paused = f"{task} {why_down}", True
                    for worker in list(self._runners):
                        self._give_up(worker)
                    last_resort.arm(self._lost, self._has_raised)
            self._changed.notify()

    def _give_up(self, task: Task) -> None:
        if (runner := self._runners.pop(task, None)) is not None:
            self._steps.take_back(runner)
            threading.Thread(target=runner.caller.cancel, daemon=True).start()

    def _reconnect(self) -> None:
        """Tells the runtime of workers that come or go. No step runs meanwhile."""

        def newcomers() -> list[Task]:
            return [t for t in self.tasks.workers if t not in self._down and t not in self._runners]

        def absentees() -> set[Task]:
            return {t for t in self._down if time.monotonic() >= self._awaited_until.get(t, 0)}

        def is_due() -> bool:
            # The runtime logs an error for each function that a lost worker has missed.
            return not self._lost and bool(newcomers() or self._connected & absentees())

        while True:
            with self._changed:
                while not is_due():
                    self._changed.wait_for(is_due, _RESTART_SECONDS)
                self._steps.is_paused = True
                self._changed.wait_for(lambda: not self._steps.running)
                self._connecting = [task for task in self.tasks.all if task not in self._down]
                joining = newcomers()
            if not self._connect_again(self._connecting):
                joining = []
            with self._changed:
                self._steps.is_paused, self._connecting = self._lost is not None, []
                # The runtime makes its kernels anew, and those with seeds would repeat their draws.
                self.first_stream += len(self.tasks.workers)
                self._add_runners(joining)
                for task in joining:
                    _log.warning("mirrorflow: %s has joined.", task)
                self._changed.notify()
            time.sleep(_CAUSE_SECONDS)  # An attempt that failed is not repeated at once.

    def _connect_again(self, tasks: list[Task]) -> bool:
        # The runtime would wait for ever for a frozen task that its probe has not noticed yet.
        if not self._answer(tasks):
            return False
        try:
            remote.set_tasks(str(self._own), Tasks.as_jobs(tasks))
        except tf.errors.OpError as error:
            _log.warning("mirrorflow: Could not reconnect yet: %s", error.message.splitlines()[0])
            return False
        self._connected = set(tasks)
        return True
