"""Saves one call of `fit` between its steps, and puts it back where it was."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from mirrorflow._tf.strategies import workers_of
from mirrorflow.checkpoint.input_position import InputPosition
from mirrorflow.checkpoint.keeping.notes import Outline
from mirrorflow.checkpoint.loop import root_of
from mirrorflow.checkpoint.run_saver import RunSaver
from mirrorflow.checkpoint.settings import Settings
from mirrorflow.checkpoint.snapshots import Snapshot
from mirrorflow.keras.callback_state.memory import CallbackMemory
from mirrorflow.keras.fit.callbacks import STEP_DONE
from mirrorflow.keras.hooks import overridden
from mirrorflow.keras.internals import require_attributes
from mirrorflow.keras.resume.fit_outline import FitOutline
from mirrorflow.keras.resume.log_files import LogFiles
from mirrorflow.keras.resume.resumed_epochs import ResumedEpochs

_NEVER = 1 << 62


class ResumedFit:
    """One call of `fit` that has a `Resume` among its callbacks."""

    def __init__(
        self, callbacks: Any, epochs: Any, settings: Settings, running: list["ResumedFit"]
    ) -> None:
        self.model, self._callbacks, self._epochs = callbacks._model, callbacks, epochs
        require_attributes(self.model, "_initial_epoch")
        require_attributes(epochs, "_current_iterator", "_num_batches", "_steps_seen")
        self._before_validation: Snapshot | None = None
        self._logs: Any = None
        self._is_stopped = self._is_finished = False
        workers = workers_of(self.model.distribute_strategy)
        self._saver = RunSaver(settings, workers, self._objects, self._describe, self._outline)
        self._position = self._saver.position
        self._data = functools.partial(InputPosition, self._saver, settings, workers)
        self._must_restore = self._saver.is_within_epoch
        self._undo = contextlib.ExitStack()
        self._undo.callback(self._saver.close)
        running.append(self)
        self._undo.callback(running.remove, self)

    def close(self) -> None:
        self._undo.close()

    @contextlib.contextmanager
    def _closed_on_error(self) -> Iterator[None]:
        """`model.fit(callbacks=[Resume(...)])` looks `fit` up before its hook is set."""
        with contextlib.ExitStack() as on_error:
            on_error.callback(self.close)
            yield
            on_error.pop_all()

    def begin(self, start_callbacks: Callable[[], None]) -> None:
        saver, callbacks = self._saver, self._callbacks.callbacks
        with self._closed_on_error():
            self._input = ResumedEpochs(self._epochs, self._data(), self._position)
            saved = saver.loop_state()
            logged = saved.get("log_files", {}) if saver.is_resumed else None
            self._log_files = LogFiles(callbacks, logged, self._override)
            start_callbacks()
            self._memory = CallbackMemory(callbacks)
            self._outlines = FitOutline(self._callbacks, self._memory, self._input, self._log_files)
            if saver.is_resumed:
                self._input.restore(saved["input"], self._warm_up)
                self._restore()
                first = _NEVER if saved["stopped"] else self._position.epoch
                self._override(self.model, "_initial_epoch", first)
            self._take_over()

    def _warm_up(self, iterator: Any) -> None:
        """A step builds all that is built late, and traces as the first step of the run did."""
        with contextlib.suppress(StopIteration, tf.errors.OutOfRangeError):
            self.model.train_function(iterator)

    def _restore(self) -> None:
        self._saver.restore(self._input.generators_in_use)
        saved = self._saver.loop_state()
        self._memory.restore(saved["callbacks"])
        self._logs = saved["logs"]

    def _objects(self) -> tf.train.Checkpoint:
        return root_of({"model": self.model})

    def _describe(self) -> dict[str, Any]:
        self._callbacks._flush_futures()
        return self._common_state() | {
            "input": self._input.state(),
            "callbacks": self._memory.state(),
            "log_files": self._log_files.state(),
        }

    def _outline(self) -> Outline:
        return self._outlines.now(self._position.epoch, self._common_state())

    def _common_state(self) -> dict[str, Any]:
        logs = self._logs if isinstance(self._logs, dict) else {}
        return {
            "logs": {k: v for k, v in logs.items() if isinstance(v, tf.Tensor | float)},
            "stopped": self._is_stopped,
        }

    def _override(self, owner: Any, name: str, value: Any) -> None:
        self._undo.enter_context(overridden(owner, name, value))

    def _around(self, name: str, before: Any = None, after: Any = None) -> None:
        """Adds to a method of the callback list."""
        actions = [*filter(None, (before, getattr(self._callbacks, name), after))]

        def wrapper(*args: Any, **kwargs: Any) -> None:
            with self._closed_on_error():
                for action in actions:
                    action(*args, **kwargs)

        self._override(self._callbacks, name, wrapper)

    def _take_over(self) -> None:
        of_metrics, catch = (
            self.model._get_metrics_result_or_logs,
            self._epochs.catch_stop_iteration,
        )

        def epoch_logs(logs: Any) -> Any:
            """A resumed epoch may have no step left, and so no logs."""
            return of_metrics(logs or self._logs or {})

        @contextlib.contextmanager
        def around_steps() -> Iterator[None]:
            with self._closed_on_error():
                with catch():
                    yield
                self._steps_done()

        def evaluate_in_order(*args: Any, **kwargs: Any) -> Any:
            if not kwargs.get("_use_cached_eval_dataset"):  # A callback evaluates other data.
                return evaluate(*args, **kwargs)
            with self._input.validation.running(self.model._eval_epoch_iterator):
                return evaluate(*args, **kwargs)

        evaluate = self.model.evaluate
        self._override(self.model, "evaluate", evaluate_in_order)
        self._override(self.model, "_get_metrics_result_or_logs", epoch_logs)
        self._epochs._enumerate_iterator = self._steps
        self._epochs.catch_stop_iteration = around_steps
        self._around("on_epoch_begin", before=self._epoch_begins)
        self._override(self._callbacks, STEP_DONE, self._step_done)
        self._around("on_test_begin", before=self._validation_begins)
        self._around("on_test_batch_end", after=self._validation_step_done)
        self._around("on_epoch_end", after=self._epoch_done)
        self._around("on_train_end", before=self._finish, after=lambda logs=None: self.close())

    def _epoch_begins(self, epoch: int, logs: Any = None) -> None:
        self._position.epoch = epoch

    def _steps(self) -> Iterator[tuple[int, int, Any]]:
        steps = self._input.steps(had_begun=self._must_restore)
        if self._must_restore:  # Keras has reset the metrics, and callbacks have begun the epoch.
            self._must_restore = False
            self._restore()
        self._log_files.rewind(self._position.epoch)
        for step in steps:
            self._saver.pause()
            yield step

    def _step_done(self, batch: int, logs: Any = None) -> None:
        self._position.total += batch + 1 - self._position.step
        self._position.step, self._logs = batch + 1, logs
        self._saver.step_done()

    def _steps_done(self) -> None:
        if self.model.stop_training:  # A later run takes up the rest of this epoch.
            self._saver.finish(within_epoch=True)
            self._is_finished = True
        else:
            self._saver.pause(may_save=False)

    def _validation_begins(self, logs: Any = None) -> None:
        """It overwrites the metrics, so a signal during it saves this."""
        self._before_validation = None if self._is_finished else self._saver.snapshot()

    def _validation_step_done(self, batch: int, logs: Any = None) -> None:
        if self._before_validation is not None:
            self._saver.exit_if_asked(self._before_validation)

    def _epoch_done(self, epoch: int, logs: Any = None) -> None:
        self._position.epoch, self._position.step = epoch + 1, 0
        self._before_validation = None
        self._input.note_start()
        # Before Keras puts averaged or best weights in their place, which a rerun does again.
        if self.model.stop_training or epoch + 1 == self._callbacks.params.get("epochs"):
            self._finish()

    def _finish(self, logs: Any = None) -> None:
        if not self._is_finished:
            # Other callbacks may stop for a reason that does not last, such as a time limit.
            self._is_stopped = any(
                isinstance(callback, keras.callbacks.EarlyStopping) and callback.stopped_epoch > 0
                for callback in self._callbacks.callbacks
            )
            self._saver.finish()
            self._is_finished = True
