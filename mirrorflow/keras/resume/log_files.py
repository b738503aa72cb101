"""Takes back what `CSVLogger` and `TensorBoard` wrote after the checkpoint that a run resumes."""

import contextlib
import csv
import os
import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from mirrorflow.checkpoint.storage import files
from mirrorflow.errors import CheckpointError
from mirrorflow.keras.callback_state.memory import labelled
from mirrorflow.keras.internals import require_attributes


class _Summaries:
    """`tf.summary`, but the names of new event files end in `suffix`."""

    def __init__(self, suffix: str) -> None:
        self._suffix = suffix

    def create_file_writer(self, folder: str) -> Any:
        return tf.summary.create_file_writer(folder, filename_suffix=self._suffix)

    def __getattr__(self, name: str) -> Any:
        return getattr(tf.summary, name)


class LogFiles:
    """Make it before the callbacks begin. `saved` is an earlier `state`, if the run has one."""

    def __init__(
        self,
        callbacks: Sequence[Any],
        saved: Mapping[str, Any] | None,
        override: Callable[[Any, str, Any], None],
    ) -> None:
        self._tables = labelled(c for c in callbacks if isinstance(c, keras.callbacks.CSVLogger))
        self._boards = labelled(c for c in callbacks if isinstance(c, keras.callbacks.TensorBoard))
        self._sizes: dict[str, Any] = (saved or {}).get("sizes", {})
        #: Ends the names of this run's event files, since other runs may share the folder.
        self._suffix: str = (saved or {}).get("suffix") or f".{secrets.token_hex(4)}.v2"
        for table in self._tables.values() if saved is not None else ():
            override(table, "append", True)
        for board in self._boards.values():
            require_attributes(board, "_summary_module", "_writers")
            while board._writers:
                board._writers.popitem()[1].close()
            override(board, "_summary_module", _Summaries(self._suffix))
        self._earlier = {label: self._event_files(board) for label, board in self._boards.items()}

    @property
    def grow_in_steps(self) -> bool:
        return any(board.update_freq != "epoch" for board in self._boards.values())

    def _event_files(self, board: Any) -> list[str]:
        """From the callback's `log_dir`, which may move."""

        def names_in(part: str) -> list[str]:
            folder = files.join(board.log_dir, part)
            return files.names_in(folder) if tf.io.gfile.exists(folder) else []

        def listed() -> list[str]:
            names = [
                f"{part}/{name}" for part in ("train", "validation") for name in names_in(part)
            ]
            return [name for name in names if name.endswith(self._suffix)]

        return files.reading(board.log_dir, listed)

    def state(self) -> dict[str, Any]:
        """How long each file is. One that cannot be measured is left out, and then never cut."""
        sizes: dict[str, Any] = {}
        for label, table in self._tables.items():
            with contextlib.suppress(*files.FAILURES):
                is_there = files.is_file(table.filename)
                sizes[label] = files.size_of(table.filename) if is_there else 0
        for label, board in self._boards.items():
            with contextlib.suppress(CheckpointError, *files.FAILURES):
                for writer in board._writers.values():
                    writer.flush()
                names = self._event_files(board)
                sizes[label] = {n: files.size_of(files.join(board.log_dir, n)) for n in names}
        return {"suffix": self._suffix, "sizes": sizes}

    def rewind(self, epoch: int) -> None:
        """As the run trains again, from somewhere in `epoch`. Only the first call acts."""
        sizes, self._sizes = self._sizes, {}
        try:
            for label in self._tables.keys() & sizes:
                _rewind_table(self._tables[label], sizes[label], epoch)
            for label in self._boards.keys() & sizes:
                for name in self._earlier[label]:
                    path = files.join(self._boards[label].log_dir, name)
                    files.retried(_cut, path, sizes[label].get(name))
        except files.FAILURES as error:
            raise CheckpointError(
                f"Expected to take the steps that run again out of the logs of {label}, received "
                f"an error ({files.reason(error)}). Make them writable, or move them away."
            ) from None


def _rewind_table(table: Any, size: int, epoch: int) -> None:
    """Only if the rest is this run's next epochs, since another `fit` may have added to it."""
    if not files.is_file(table.filename):
        return
    rest = files.retried(files.read, table.filename)[size:].decode(errors="replace")
    whole_lines = rest[: rest.rfind("\n") + 1].splitlines()
    firsts = [row[0] for row in csv.reader(whole_lines, delimiter=table.sep) if row]
    epochs = [first for first in firsts if first != "epoch"]
    if rest and epochs == [str(epoch + index) for index in range(len(epochs))]:
        table.csv_file.close()
        files.retried(_cut, table.filename, size)
        keys = table.keys
        keras.callbacks.CSVLogger.on_train_begin(table)
        table.keys = keys


def _cut(path: str, size: int | None) -> None:
    if size is None:
        files.remove(path)
    elif files.size_of(path) <= size:
        return
    elif files.is_local(path):
        os.truncate(path, size)
    else:
        files.replace(path, files.read(path)[:size])
