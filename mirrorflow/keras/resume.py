"""The callback that makes `fit` resumable.

A callback sees neither the data nor the moments between all other callbacks. So `Resume` only
holds the settings, and hooks around `fit` do the work.
"""

import contextlib
import contextvars
import inspect
import os
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from mirrorflow._tf.strategies import workers_of
from mirrorflow.checkpoint.keeper import Keeper, Settings, Snapshot
from mirrorflow.checkpoint.loop import root_of
from mirrorflow.core import adapters
from mirrorflow.errors import ContextError
from mirrorflow.keras.callbacks import RESTORERS
from mirrorflow.keras.hooks import Hook, overridden
from mirrorflow.keras.resumed_epochs import ResumedEpochs
from mirrorflow.keras.saved_state import CallbackMemory

_NEVER = 1 << 62


class Resume(keras.callbacks.Callback):
    """Saves `fit` as it goes. Run the same program again, and it carries on from there.

    It saves weights, optimizer, metrics, random state, the other callbacks' state, and the
    position in the data. On SIGTERM, all workers save at the same step and exit with code 143.
    Valid in `fit` of a Keras 3 model, under any mirrorflow strategy or none.

    Args:
      directory: for this `fit` alone. Only the chief needs to reach it.
      every_steps: how often to save. The default is after each epoch.
      keep: how many checkpoints to keep.
    """

    def __init__(
        self, directory: str | os.PathLike[str], every_steps: int | None = None, *, keep: int = 2
    ) -> None:
        super().__init__()
        self._settings = Settings.checked(directory, every_steps, keep)
        adapters.load()

    def on_train_begin(self, logs: Any = None) -> None:
        fit = _current.get()
        if fit is None or fit.keeper is None:
            raise ContextError(
                "Expected `Resume` in the `fit` of a Keras 3 model, received another loop. For "
                "your own, use `mirrorflow.checkpoint.Resume`."
            )


class _Fit:
    """One call of `fit`. It does nothing unless a `Resume` turns up among the callbacks."""

    def __init__(self, model: Any, *, validates: bool, first_epoch: int) -> None:
        self.model, self._validates, self._first_epoch = model, validates, first_epoch
        self.epochs: Any = None
        self.keeper: Keeper | None = None
        self.undo = contextlib.ExitStack()
        self._before_validation: Snapshot | None = None
        self._logs: Any = None
        self._is_training = self._is_finished = False

    def begin(
        self, callbacks: Any, settings: Settings, start_callbacks: Callable[[], None]
    ) -> None:
        model, self._callbacks = self.model, callbacks
        workers = workers_of(model.distribute_strategy)
        keeper = self.keeper = Keeper(settings, workers, self._objects, self._describe)
        self.undo.callback(keeper.close)
        self._input = ResumedEpochs(self.epochs, keeper.passes(self.epochs._distributed_dataset))
        self._epoch_state, self._is_stopped = self._input.state(), False
        for callback in callbacks.callbacks:
            if keeper.is_resumed and isinstance(callback, keras.callbacks.CSVLogger):
                self._override(callback, "append", True)
        start_callbacks()
        self._memory = CallbackMemory(callbacks.callbacks)
        self._must_restore = keeper.is_resumed
        position = keeper.position
        if position.epoch < self._first_epoch:
            position.epoch, position.step = self._first_epoch, 0
        if keeper.is_resumed:
            saved = keeper.loop_state()
            self._input.restore(saved["input"], keeper.position.step, self._warm_up)
            self._restore(keeper)
            self._is_stopped = saved["stopped"]
        self._override(model, "_initial_epoch", _NEVER if self._is_stopped else position.epoch)
        self._take_over(keeper)

    def _warm_up(self, iterator: Any) -> None:
        """A step builds all that is built late, and traces as the first step of the run did."""
        with contextlib.suppress(StopIteration, tf.errors.OutOfRangeError):
            self.model.train_function(iterator)

    def _restore(self, keeper: Keeper) -> None:
        keeper.restore()
        saved = keeper.loop_state()
        self._memory.restore(saved["callbacks"])
        self._logs = saved["logs"]

    def _objects(self) -> tf.train.Checkpoint:
        return root_of({"model": self.model})

    def _describe(self) -> dict[str, Any]:
        self._callbacks._flush_futures()
        logs = self._logs if isinstance(self._logs, dict) else {}
        return {
            "input": self._epoch_state,
            "callbacks": self._memory.state(),
            "logs": {k: v for k, v in logs.items() if isinstance(v, tf.Tensor | float)},
            "stopped": self._is_stopped,
        }

    def _override(self, owner: Any, name: str, value: Any) -> None:
        self.undo.enter_context(overridden(owner, name, value))

    def _take_over(self, keeper: Keeper) -> None:
        model, callbacks, position = self.model, self._callbacks, keeper.position

        def after(owner: Any, name: str, action: Callable[..., None]) -> None:
            original = getattr(owner, name)

            def wrapper(*args: Any, **kwargs: Any) -> None:
                original(*args, **kwargs)
                action(*args, **kwargs)

            self._override(owner, name, wrapper)

        def step_done(end: int, logs: Any = None) -> None:
            position.total += end + 1 - position.step
            position.step, self._logs = end + 1, logs

        def epoch_done(epoch: int, logs: Any = None) -> None:
            position.epoch, position.step = epoch + 1, 0
            self._epoch_state, self._before_validation = self._input.state(), None

        def validation_step_done(*_: Any) -> None:
            if self._before_validation is not None:
                keeper.exit_if_asked(self._before_validation)

        def epoch_logs(logs: Any) -> Any:
            """Keras asks between the last step and validation. A resumed epoch may have no step."""
            if self._is_training and model.stop_training:
                keeper.finish()  # A later run takes up the rest of this epoch.
                self._is_finished = True
            elif self._is_training:
                keeper.pause(may_save=False)
                if self._validates:
                    self._before_validation = keeper.snapshot()
            logs = logs or (self._logs if self._is_training else None) or {}
            self._is_training = False
            return of_metrics(logs)

        of_metrics = model._get_metrics_result_or_logs
        self._override(model, "_get_metrics_result_or_logs", epoch_logs)
        self.epochs._enumerate_iterator = lambda: self._steps(keeper)
        after(callbacks, "on_train_batch_end", step_done)
        after(callbacks, "on_epoch_end", epoch_done)
        after(callbacks, "on_test_batch_end", validation_step_done)

    def _steps(self, keeper: Keeper) -> Iterator[tuple[int, int, Any]]:
        if self._must_restore:  # Keras has reset the metrics, and callbacks have begun the epoch.
            self._must_restore = False
            self._restore(keeper)
        self._epoch_state, self._is_training = self._input.state(), True
        for step in self._input.steps(keeper.position.step):
            keeper.pause()
            yield step

    def finish(self) -> None:
        if self.keeper is not None and not self._is_finished:
            # Other callbacks may stop for a reason that does not last, such as a time limit.
            self._is_stopped = any(
                isinstance(callback, keras.callbacks.EarlyStopping) and callback.stopped_epoch > 0
                for callback in self._callbacks.callbacks
            )
            self.keeper.finish()


_current: contextvars.ContextVar[_Fit | None] = contextvars.ContextVar("fit", default=None)


def _fit(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    given = dict(zip([*inspect.signature(original).parameters][1:], args, strict=False)) | kwargs
    validates = given.get("validation_data") is not None or bool(given.get("validation_split"))
    fit = _Fit(self, validates=validates, first_epoch=given.get("initial_epoch", 0))
    token = _current.set(fit)
    try:
        with fit.undo:
            history = original(self, *args, **kwargs)
            fit.finish()
            return history
    finally:
        _current.reset(token)


def _epoch_iterator(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> None:
    original(self, *args, **kwargs)
    fit = _current.get()
    if fit is not None and fit.epochs is None:  # Later ones are for validation.
        fit.epochs = self


def _train_begin(original: Callable[..., Any], self: Any, logs: Any = None) -> None:
    fit = _current.get()
    resumes = [callback for callback in self.callbacks if isinstance(callback, Resume)]
    if not resumes or fit is None or fit.keeper is not None:
        original(self, logs)
    elif resumes[1:] or any(isinstance(one, RESTORERS) for one in self.callbacks):
        raise ValueError(
            "Expected one callback that restores training, received `Resume` and another. Leave "
            "the other out."
        )
    else:
        fit.begin(self, resumes[0]._settings, lambda: original(self, logs))


_MODULE = "backend.tensorflow.trainer"
HOOKS = (
    Hook(_MODULE, "Trainer.fit", _fit),
    Hook(_MODULE, "TFEpochIterator.__init__", _epoch_iterator),
    Hook("callbacks.callback_list", "CallbackList.on_train_begin", _train_begin),
)
