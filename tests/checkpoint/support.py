import contextlib
import signal

import keras
import numpy as np
import pytest
import tensorflow as tf

from mirrorflow.checkpoint import Resume
from tests.keras.support import network


class InterruptedRunError(Exception):
    pass


class Interrupt(keras.callbacks.Callback):
    """Ends `fit` after this many calls of its step function, as a crash would."""

    def __init__(self, calls, action=None):
        super().__init__()
        self._left, self._action = iter(range(calls - 1, -1, -1)), action

    def __getstate__(self):
        return {}  # Each run counts its own calls.

    def on_train_batch_end(self, batch, logs=None):
        if next(self._left, None) == 0:
            if self._action is None:
                raise InterruptedRunError
            self._action()


def interrupted(calls):
    return pytest.raises(InterruptedRunError) if calls else contextlib.nullcontext()


def ended_by(number):
    if number == signal.SIGINT:
        return pytest.raises(KeyboardInterrupt)
    return pytest.raises(SystemExit, match="143")


def with_dropout():
    return network(keras.layers.Dropout(0.3))


def assert_identical(got, wanted):
    assert len(got) == len(wanted)
    for one, other in zip(got, wanted, strict=True):
        np.testing.assert_array_equal(one, other)


def checkpoints_in(directory):
    return sorted(path.parent.name for path in directory.glob("*/resume.json"))


def count(directory, stop=None, size=1, every=2, after_step=lambda number: None, **options):
    """Adds up 0 to 9, and returns the sum and the numbers that this run saw."""
    total, seen = tf.Variable(tf.zeros(size, tf.int64)), []
    resume = Resume(directory, every, total=total, **options)
    for number in resume.batches(tf.data.Dataset.range(10)):
        if number == stop:
            break
        total.assign_add(tf.fill([size], number))
        seen.append(int(number))
        after_step(seen[-1])
    return int(total[0]), seen
