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

from mirrorflow.checkpoint.settings import DEFAULT_SECONDS, Settings
from mirrorflow.core import adapters
from mirrorflow.errors import ContextError
from mirrorflow.keras import features
from mirrorflow.keras.fit.writers import RESTORERS
from mirrorflow.keras.resume import sources
from mirrorflow.keras.resume.resumed_fit import ResumedFit


class Resume(keras.callbacks.Callback):
    """Saves `fit` as it goes. Run the same program again, and it carries on from there.

    It saves weights, optimizer, metrics, random state, the other callbacks' state, and the
    position in the data. On SIGTERM or Ctrl-C, all workers save at the same step, and then exit
    with code 143 or raise `KeyboardInterrupt`.

    Valid in `fit` of a Keras 3 model, under any mirrorflow strategy or none.

    Args:
      directory: for this `fit` alone. Only the chief needs to reach it.
      every_steps: how often to save. The default is after each epoch.
      every_seconds: it also saves when this long has passed without a save. None turns that off.
      keep: how many checkpoints to keep.
      data_may_change: go on with other data, in place of refusing it. An interrupted pass that
        cannot be carried on starts again.
      shared: every worker reaches `directory`, and writes its own part of sharded variables there.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        every_steps: int | None = None,
        *,
        every_seconds: float | None = DEFAULT_SECONDS,
        keep: int = 2,
        data_may_change: bool = False,
        shared: bool = False,
    ) -> None:
        super().__init__()
        self._settings = Settings.checked(
            directory, every_steps, every_seconds, keep, data_may_change, shared
        )
        adapters.load()
        features.RESUME_FIT.require()
        features.RESUME_OBJECTS.require()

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


def close_fits_of(model: Any) -> None:
    for fit in [fit for fit in _here.fits if fit.model is model]:
        fit.close()


def note_input(epochs: Any, x: Any) -> None:
    """Before Keras has looked into `x`."""
    epochs.given = sources.Given.of(x)
    _here.epochs = weakref.ref(epochs)


def begin(callbacks: Any, start_callbacks: Callable[[], None]) -> None:
    """At the start of any `fit`, with its `CallbackList`."""
    resumes = [callback for callback in callbacks.callbacks if isinstance(callback, Resume)]
    if not resumes or (epochs := _here.epochs()) is None:
        start_callbacks()
    elif resumes[1:] or any(isinstance(one, RESTORERS) for one in callbacks.callbacks):
        raise ValueError(
            "Expected one callback that restores training, received `Resume` and another. Leave "
            "the other out."
        )
    else:
        close_fits_of(callbacks._model)
        ResumedFit(callbacks, epochs, resumes[0]._settings, _here.fits).begin(start_callbacks)
