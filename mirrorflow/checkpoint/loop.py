"""Resumable custom training loops."""

import contextlib
import hashlib
import linecache
import os
import sys
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from mirrorflow._tf import checkpoints
from mirrorflow._tf.autograph import unconverted
from mirrorflow.checkpoint import contents, randomness
from mirrorflow.checkpoint.input_position import InputPosition
from mirrorflow.checkpoint.run_saver import RunSaver
from mirrorflow.checkpoint.settings import DEFAULT_SECONDS, Settings
from mirrorflow.checkpoint.snapshots import Position
from mirrorflow.core import adapters, context
from mirrorflow.errors import ContextError

_VARIABLES = "all_variables"
#: The directories in which a loop of this process has run to its end.
_finished: set[str] = set()


@unconverted
class Resume:
    """Gives a custom loop its epochs and batches, saves it between steps, and resumes it.

    Valid eagerly, outside `run`. With several workers, all run the same loop.

    Args:
      directory: for this run alone. Only the chief needs to reach it.
      every_steps: how often to save. The default is after each epoch.
      every_seconds: it also saves when this long has passed without a save. None turns that off.
      keep: how many checkpoints to keep.
      data_may_change: go on with other data, in place of refusing it. An interrupted pass that
        cannot be carried on starts again.
      shared: every worker reaches `directory`, and writes its own part of sharded variables there.
      **objects: what to save, as for `tf.train.Checkpoint`: models, optimizers, metrics, variables.

    >>> import tempfile
    >>> directory = tempfile.TemporaryDirectory()
    >>> total = tf.Variable(0, dtype=tf.int64)
    >>> resume = mirrorflow.checkpoint.Resume(directory.name, every_steps=2, total=total)
    >>> for epoch in resume.epochs(2):
    ...     for batch in resume.batches(tf.data.Dataset.range(5)):
    ...         _ = total.assign_add(batch)
    >>> int(total), resume.step
    (20, 10)
    >>> directory.cleanup()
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
        **objects: Any,
    ) -> None:
        self._settings = Settings.checked(
            directory, every_steps, every_seconds, keep, data_may_change, shared
        )
        if not objects or _VARIABLES in objects:
            raise TypeError(
                f"Expected the objects to save, by any name but {_VARIABLES!r}, received "
                f"{sorted(objects)}. Pass them like `model=model, optimizer=optimizer`."
            )
        tf.train.Checkpoint(**_trackable(objects))  # It refuses what it cannot save.
        self._objects = objects
        self._saver: RunSaver | None = None
        self._position = Position()
        self._dataset: Any = None
        self._is_finished = False
        self._has_batches = self._must_restore = False

    @property
    def step(self) -> int:
        """How many batches the run has finished, before any restart too."""
        return self._position.total

    def epochs(self, count: int) -> Iterator[int]:
        """Restores the objects, and yields the numbers of the epochs that are left of `count`.

        An epoch that does not call `batches` is saved at its end.
        """
        return self._epochs(count, self._settings.directory in _finished)

    def _epochs(self, count: int, checks_finished: bool) -> Iterator[int]:
        """Only `batches` shows the data. So to check a finished run's, it enters the last epoch."""
        if not tf.executing_eagerly() or context.frame().peers is not None or self._saver:
            raise ContextError(
                "Expected one loop of `Resume` at a time, outside `run` and any `tf.function`. "
                "Loop in Python, and pass each batch to the traced step."
            )
        adapters.load()
        workers = contents.workers_among(tf.train.Checkpoint(**_trackable(self._objects)))
        start: dict[str, Any] = {}
        saver = self._saver = RunSaver(self._settings, workers, self._root, start.copy)
        try:
            position = self._position = saver.position
            self._must_restore = saver.is_within_epoch
            self._data = InputPosition(saver, self._settings, workers)
            saver.restore()
            self._is_finished = position.epoch >= count
            start["command"] = command = saver.of_chief(_command_digest())
            checks_finished |= saver.loop_state().get("command", command) != command
            if self._is_finished and checks_finished and self._data.has_earlier_data:
                self._has_batches = False
                yield position.epoch - 1
                saver.restore()
            while position.epoch < count:
                self._has_batches = False
                if self._must_restore:  # The loop may draw this epoch's data before `batches`.
                    randomness.restore_own(saver.loop_state().get("random", []), workers)
                start["random"] = randomness.of_all(workers)
                saver.expect_pause(is_soon=False)
                yield position.epoch
                saver.expect_pause(is_soon=True)
                position.epoch, position.step = position.epoch + 1, 0
                self._must_restore = False
                if not self._has_batches:
                    saver.pause_between_epochs()
            saver.finish()
            _finished.add(self._settings.directory)
        finally:
            self._saver = self._dataset = None
            vars(self).pop("_data", None)  # It holds an iterator.
            saver.close()

    def batches(self, dataset: Any) -> Iterator[Any]:
        """Yields what is left of the current epoch's pass over a dataset, distributed or not.

        A batch counts as done when the loop asks for the next. Outside `epochs`, the pass is the
        whole run.
        """
        if self._saver is None:
            with contextlib.closing(self._epochs(1, True)) as only:  # type: ignore[type-var]
                for _ in only:
                    yield from self.batches(dataset)
            return
        if self._has_batches:
            raise ContextError(
                "Expected one call of `batches` in each epoch, received a second. Loop over other "
                "data, such as a validation set, directly."
            )
        saver, position, self._has_batches = self._saver, self._position, True
        saver.expect_pause(is_soon=True)
        if self._dataset is not dataset:
            self._data.use(dataset, lambda: (position.epoch, position.step))
            self._dataset = dataset
        if self._is_finished:
            return
        position.step = self._data.resume(position.epoch, position.step)
        self._data.passes.renumber(position.step)
        if self._must_restore:  # The loop may have reset its metrics since `epochs` did this.
            saver.restore()
        # The epoch before is saved only now, with this one's data, which may be another.
        saver.pause()
        # No save falls after the last batch, or the resumed epoch would have none.
        for count, batch in enumerate(self._data.open(position.epoch)):
            if count:
                saver.pause()
            yield batch
            position.step, position.total = position.step + 1, position.total + 1
            saver.step_done()
        saver.pause(may_save=False, may_keep=False)

    def _root(self) -> tf.train.Checkpoint:
        return root_of(self._objects)


def _command_digest() -> str:
    """Another script, or other arguments, may mean other data."""
    script = linecache.getlines(getattr(sys.modules["__main__"], "__file__", None) or "")
    return hashlib.sha256(ascii([script, sys.argv[1:]]).encode()).hexdigest()


def _trackable(objects: dict[str, Any]) -> dict[str, Any]:
    """A Keras metric or seed generator is nothing to TensorFlow, but its variables are."""

    def stand_in(one: Any) -> Any:
        if checkpoints.is_trackable(one):
            return one
        return getattr(one, "variables", getattr(one, "state", one))

    converted: dict[str, Any] = tf.nest.map_structure(stand_in, objects)
    return converted


def root_of(objects: dict[str, Any]) -> tf.train.Checkpoint:
    given = tf.nest.flatten(objects)
    variables = [one for lister in adapters.variable_listers for one in lister(given)]
    return tf.train.Checkpoint(**_trackable(objects), **{_VARIABLES: variables})
