"""The callback that makes `fit` resumable.

A callback sees neither the data nor the moments between all other callbacks. So `Resume` only
holds the settings, and hooks in `fit` do the work.
"""

import os
import threading
import weakref
from collections.abc import Callable
from typing import Any

import keras

from mirrorflow.checkpoint.keeper import Settings
from mirrorflow.core import adapters
from mirrorflow.errors import ContextError
from mirrorflow.keras.callbacks import RESTORERS
from mirrorflow.keras.hooks import Hook
from mirrorflow.keras.resumed_fit import ResumedFit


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
        if not any(fit.model is self.model for fit in _here.fits):
            raise ContextError(
                "Expected `Resume` in the `fit` of a Keras 3 model, received another loop. For "
                "your own, use `mirrorflow.checkpoint.Resume`."
            )


class _Here(threading.local):
    def __init__(self) -> None:
        self.fits: list[ResumedFit] = []
        #: The newest, which as training begins is that of the training data.
        self.epochs: Callable[[], Any] = lambda: None


_here = _Here()


def _fit(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    try:
        return original(self, *args, **kwargs)
    finally:
        _close_fits_of(self)


def _close_fits_of(model: Any) -> None:
    for fit in [fit for fit in _here.fits if fit.model is model]:
        fit.close()


def _epoch_iterator(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> None:
    original(self, *args, **kwargs)
    _here.epochs = weakref.ref(self)


def _train_begin(original: Callable[..., Any], self: Any, logs: Any = None) -> None:
    resumes = [callback for callback in self.callbacks if isinstance(callback, Resume)]
    if not resumes or (epochs := _here.epochs()) is None:
        original(self, logs)
    elif resumes[1:] or any(isinstance(one, RESTORERS) for one in self.callbacks):
        raise ValueError(
            "Expected one callback that restores training, received `Resume` and another. Leave "
            "the other out."
        )
    else:
        _close_fits_of(self._model)
        ResumedFit(self, epochs, resumes[0]._settings, _here.fits).begin(
            lambda: original(self, logs)
        )


_MODULE = "backend.tensorflow.trainer"
HOOKS = (
    Hook(_MODULE, "Trainer.fit", _fit),
    Hook(_MODULE, "TFEpochIterator.__init__", _epoch_iterator),
    Hook("callbacks.callback_list", "CallbackList.on_train_begin", _train_begin),
)
