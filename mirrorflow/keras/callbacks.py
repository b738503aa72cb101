"""Leaves writing to the chief, stops all workers on the same step, and checks for drift."""

from collections.abc import Callable
from typing import Any

import keras

from mirrorflow._tf.strategies import workers_of
from mirrorflow.cluster.health import limits
from mirrorflow.errors import ReplicaMismatchError
from mirrorflow.keras.hooks import Hook, is_replicated
from mirrorflow.variables import drift
from mirrorflow.variables.broadcast import broadcast_variables

RESTORERS = (keras.callbacks.BackupAndRestore, keras.callbacks.OrbaxCheckpoint)
_WRITERS = (
    *RESTORERS,
    keras.callbacks.CSVLogger,
    keras.callbacks.ModelCheckpoint,
    keras.callbacks.ProgbarLogger,
    keras.callbacks.RemoteMonitor,
    keras.callbacks.TensorBoard,
)
_REMEDY = (
    "Callbacks must evaluate, predict and reduce alike on every worker. Subclasses of those that "
    "write, such as `ModelCheckpoint`, run on the chief alone: move such calls to another callback."
)


def _workers(model: Any) -> Any:
    return workers_of(getattr(model, "distribute_strategy", None))


def _set_model(original: Callable[..., Any], self: Any, model: Any) -> None:
    workers = _workers(model)
    if workers is not None and workers.rank:
        self.callbacks = [one for one in self.callbacks if not isinstance(one, _WRITERS)]
    original(self, model)


def _train_begin(original: Callable[..., Any], self: Any, logs: Any = None) -> None:
    """What the chief restores goes to all, so they need no shared disk."""
    model, workers = self._model, _workers(self._model)
    if workers is None:
        original(self, logs)
        return
    restores = any(isinstance(callback, RESTORERS) for callback in self.callbacks)
    restores = workers.share("the start of `fit`", restores)[0] and model.built
    if restores and model.optimizer is not None and not model.optimizer.built:
        with model.distribute_strategy.scope():
            model.optimizer.build(model.trainable_variables)
    original(self, logs)
    if restores:  # Sharded state, which the chief's restore writes, is served on the way.
        broadcast_variables([model.variables, getattr(model.optimizer, "variables", [])])
        model._initial_epoch = workers.share("the start of `fit`", model._initial_epoch)[0]


def _then_agree(flag: str | None, moment: str) -> Callable[..., None]:
    """A wrapper after which `flag` is set on every worker's model if it is on any."""

    def wrapper(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        model, workers = self._model, _workers(self._model)
        if workers is None:
            return
        if any(getattr(callback, "async_safe", False) for callback in self.callbacks):
            self._flush_futures()  # It could set the flag later.
        votes = workers.share(moment, bool(flag and getattr(model, flag, False)), remedy=_REMEDY)
        if flag and any(votes):
            setattr(model, flag, True)

    return wrapper


def _check_drift(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> None:
    """In strict mode, before any callback can save the weights."""
    model, workers = self._model, _workers(self._model)
    is_strict = limits.is_strict if workers is None else lambda: workers.strict
    if isinstance(model, keras.Model) and is_replicated(model) and is_strict():
        message = drift.report(drift.named_variables(model), "the end of an epoch")
        if message:
            raise ReplicaMismatchError(message)
    original(self, *args, **kwargs)


_MODULE = "callbacks.callback_list"
HOOKS = (
    Hook(_MODULE, "CallbackList.set_model", _set_model),
    Hook(_MODULE, "CallbackList.on_train_begin", _train_begin),
    *(
        Hook(_MODULE, f"CallbackList.{method}", _then_agree(flag, moment))
        for method, flag, moment in (
            ("on_train_batch_end", "stop_training", "the end of a step of `fit`"),
            ("on_epoch_end", "stop_training", "the end of an epoch"),
            ("on_train_end", None, "the end of `fit`"),
            ("on_test_batch_end", "stop_evaluating", "the end of a step of `evaluate`"),
            ("on_predict_batch_end", "stop_predicting", "the end of a step of `predict`"),
        )
    ),
    Hook(_MODULE, "CallbackList.on_epoch_end", _check_drift),
)
