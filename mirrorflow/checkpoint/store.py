"""The directory in which a run keeps its checkpoints. `docs/faults.md` describes the format."""

import contextlib
import json
import logging
import os
import re
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from mirrorflow.errors import CheckpointError

FORMAT_VERSION = 1

_MANIFEST = "resume.json"
_TENSORS = "tensors"
_FOLDER = re.compile(r"resume-(\d{8,})")
_OUR_FILE = re.compile(
    r"resume\.json(\.draft)?|tensors(\.part\d+)?\.(index|data-\d+-of-\d+)(\.tempstate\d+)?"
)
_CHUNK_BYTES = 16 << 20
#: What a file system raises, through Python or through TensorFlow.
FAILURES = (OSError, tf.errors.OpError)

_log = logging.getLogger("mirrorflow")
_files = tf.io.gfile


class Saved(NamedTuple):
    #: As `tf.train.Checkpoint.read` takes it.
    prefix: str
    state: dict[str, Any]


class _DamagedError(Exception):
    """The message is a clause."""


class Store:
    """Used by the chief alone. A checkpoint is a folder, and counts once its manifest is there."""

    def __init__(self, directory: str, keep: int) -> None:
        self._directory, self._keep = directory, keep
        self._damaged: set[int] = set()
        try:
            _files.makedirs(directory)
            self._numbers()
            if _is_local(directory) and not os.access(directory, os.W_OK | os.X_OK):
                raise PermissionError("it is not writable")
        except FAILURES as error:
            raise CheckpointError(
                f"Expected a directory to save in, received {directory!r} ({reason(error)}). "
                "Choose another."
            ) from None

    def latest(self) -> Saved | None:
        """The newest good checkpoint."""
        for number in reversed(self._numbers()):
            folder = self._folder(number)
            if not self._is_complete(number):
                _log.warning("mirrorflow: Passing over %s, whose save did not finish.", folder)
                continue
            try:
                return _verified(folder)
            except _DamagedError as error:
                _log.warning("mirrorflow: Passing over %s, which is damaged: %s.", folder, error)
                self._damaged.add(number)
        if self._damaged:
            raise CheckpointError(
                f"Expected a good checkpoint in {self._directory!r}, received only damaged ones. "
                "Put back a copy, or move the directory away to train from the start."
            )
        return None

    def save(self, write_tensors: Callable[[str], None], state: dict[str, Any]) -> str:
        """Returns the new folder. After a failure, the directory is as it was."""
        number = max(self._numbers(), default=0) + 1
        folder = self._folder(number)
        try:
            _files.makedirs(folder)
            write_tensors(_files.join(folder, _TENSORS))
            names = sorted(filter(_OUR_FILE.fullmatch, _files.listdir(folder)))
            for name in names:
                _flush(_files.join(folder, name))
            files = {name: _measure(_files.join(folder, name)) for name in names}
            self._commit(folder, {"version": FORMAT_VERSION, "files": files, "state": state})
        except BaseException:
            self._remove(number)
            raise
        self._prune()
        return folder

    def _commit(self, folder: str, manifest: dict[str, Any]) -> None:
        path = _files.join(folder, _MANIFEST)
        with _files.GFile(draft := f"{path}.draft", "w") as file:
            file.write(json.dumps(manifest | {"crc32": _checksum(manifest)}))
        _flush(draft)
        _files.rename(draft, path)
        _flush(folder)
        _flush(self._directory)

    def _prune(self) -> None:
        numbers = self._numbers()
        good = [n for n in numbers if n not in self._damaged and self._is_complete(n)]
        for number in set(numbers) - set(good[-self._keep :]):
            self._remove(number)

    def _remove(self, number: int) -> None:
        """Only the files that a save makes, with the manifest first."""
        folder = self._folder(number)
        if os.path.islink(folder):
            return
        with contextlib.suppress(*FAILURES):
            for name in sorted(filter(_OUR_FILE.fullmatch, _files.listdir(folder))):
                _files.remove(_files.join(folder, name))
            if _is_local(folder):
                os.rmdir(folder)
            elif not _files.listdir(folder):
                _files.rmtree(folder)

    def _numbers(self) -> list[int]:
        matches = (_FOLDER.fullmatch(name.rstrip("/")) for name in _files.listdir(self._directory))
        return sorted(int(match[1]) for match in matches if match)

    def _folder(self, number: int) -> str:
        return str(_files.join(self._directory, f"resume-{number:08}"))

    def _is_complete(self, number: int) -> bool:
        folder = self._folder(number)
        return bool(_files.isdir(folder) and _files.exists(_files.join(folder, _MANIFEST)))


def _verified(folder: str) -> Saved:
    try:
        with _files.GFile(_files.join(folder, _MANIFEST), "rb") as file:
            manifest = json.loads(file.read())
        version = int(manifest["version"])
    except (*FAILURES, ValueError, LookupError, TypeError, RecursionError, OverflowError):
        raise _DamagedError(f"{_MANIFEST} cannot be read") from None
    if version > FORMAT_VERSION:
        raise CheckpointError(
            f"Expected a checkpoint of format version {FORMAT_VERSION} in {folder!r}, received "
            f"version {version}. Resume it with the mirrorflow release that saved it, or later."
        )
    if manifest.pop("crc32", None) != _checksum(manifest):
        raise _DamagedError(f"{_MANIFEST} has changed")
    for name, measures in manifest["files"].items():
        try:
            if _measure(_files.join(folder, name)) != measures:
                raise _DamagedError(f"{name} has changed")
        except FAILURES as error:
            raise _DamagedError(f"{name} cannot be read ({reason(error)})") from None
    return Saved(_files.join(folder, _TENSORS), manifest["state"])


def _checksum(manifest: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(manifest, sort_keys=True).encode())


def _measure(path: str) -> dict[str, int]:
    size = checksum = 0
    with _files.GFile(path, "rb") as file:
        while chunk := file.read(_CHUNK_BYTES):
            size, checksum = size + len(chunk), zlib.crc32(chunk, checksum)
    return {"bytes": size, "crc32": checksum}


def _flush(path: str) -> None:
    """So that the manifest cannot outlast the tensors in a power cut."""
    if _is_local(path):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            # Some network file systems refuse it for a folder.
            with contextlib.suppress(*([OSError] if os.path.isdir(path) else [])):
                os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _is_local(path: str) -> bool:
    return "://" not in path


def reason(error: BaseException) -> str:
    text = getattr(error, "message", None) or getattr(error, "strerror", None) or str(error)
    return re.sub(r"\{\{.*?\}\} ?| \[Op:.*", "", text.splitlines()[0] if text else repr(error))
