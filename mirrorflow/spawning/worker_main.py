"""The script of each worker. It imports only what the function needs."""

import contextlib
import faulthandler
import io
import json
import os
import pickle
import signal
import sys
import traceback
from pathlib import Path
from typing import Any

if __name__ == "__main__":  # The caller may have found mirrorflow through a change to `sys.path`.
    FOLDER = Path(sys.argv[1])
    sys.path[:], sys.argv[:], IS_LIVE = pickle.loads((FOLDER / "settings").read_bytes())

from mirrorflow.errors import MirrorflowError
from mirrorflow.spawning import pickling
from mirrorflow.spawning.files import Files


def main(files: Files, is_live: bool) -> None:
    """In a live job the caller shows the chief's output, and wants only the chief's result."""
    rank = json.loads(os.environ["TF_CONFIG"])["task"]["index"]
    stack = os.open(files.stack(rank), os.O_WRONLY | os.O_CREAT)
    faulthandler.register(signal.SIGUSR1, stack, all_threads=False)
    faulthandler.enable(all_threads=False)
    if is_live:
        sys.excepthook = lambda *_: None  # The caller raises the first, and others follow from it.
        if rank == 0:
            _redirect(files.chief_streams)
    known: list[Any] = []
    try:
        (fn, args, kwargs), known = pickling.load(files.call)
        result = fn(*args, **kwargs)
        _answer(None if is_live and rank else result, files.result(rank), known, is_live)
    except SystemExit:
        raise
    except BaseException as error:
        frames = error.__traceback__ and error.__traceback__.tb_next  # From the function on.
        text = "".join(traceback.format_exception(type(error), error, frames))
        files.traceback(rank).write_text(text, "utf-8", "backslashreplace")
        with contextlib.suppress(Exception):  # The caller then makes do with the text.
            pickling.dump(_portable(error), files.error(rank), known)
        raise


def _redirect(pipes: tuple[Path, Path]) -> None:
    """The launcher passes on only whole lines, and a progress bar is none."""
    for path, stream in zip(pipes, (sys.stdout, sys.stderr), strict=True):
        assert isinstance(stream, io.TextIOWrapper)
        with path.open("wb") as pipe:
            os.dup2(pipe.fileno(), stream.fileno())
        stream.reconfigure(encoding="utf-8", errors="backslashreplace")


def _answer(result: Any, path: Path, known: list[Any], rescues: bool) -> None:
    try:
        pickling.dump(result, path, known, rescues=rescues)
    except (OSError, MemoryError, MirrorflowError):
        raise
    except Exception as error:
        raise TypeError(
            f"Expected a result that can be pickled, but {error}. Return arrays, numbers or a "
            "Keras model, and no strategy, dataset or open file."
        ) from error


def _portable(error: BaseException) -> tuple[str | None, object]:
    """pytest's own exceptions cannot be pickled, and so go by the function that raises them."""
    for outcome in ("skip", "xfail", "fail") if "pytest" in sys.modules else ():
        if isinstance(error, getattr(sys.modules["pytest"], outcome).Exception):
            return outcome, str(error)
    return None, error


if __name__ == "__main__":
    main(Files(FOLDER), IS_LIVE)
