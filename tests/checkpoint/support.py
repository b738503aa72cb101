import contextlib

import keras
import numpy as np
import pytest

from tests.keras.support import network


class InterruptedRunError(Exception):
    pass


class Interrupt(keras.callbacks.Callback):
    """Ends `fit` after this many calls of its step function, as a crash would."""

    def __init__(self, calls, action=None):
        super().__init__()
        self._left, self._action = iter(range(calls - 1, -1, -1)), action

    def on_train_batch_end(self, batch, logs=None):
        if next(self._left, None) == 0:
            if self._action is None:
                raise InterruptedRunError
            self._action()


def interrupted(calls):
    return pytest.raises(InterruptedRunError) if calls else contextlib.nullcontext()


def with_dropout():
    return network(keras.layers.Dropout(0.3))


def assert_identical(got, wanted):
    assert len(got) == len(wanted)
    for one, other in zip(got, wanted, strict=True):
        np.testing.assert_array_equal(one, other)


def checkpoints_in(directory):
    return sorted(path.parent.name for path in directory.glob("*/resume.json"))
