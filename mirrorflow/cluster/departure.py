"""Notices that this process's program has ended, and whether it failed."""

import atexit
import contextlib
import functools
import os
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

_exit_statuses: list[Any] = []


class Failure(NamedTuple):
    cause: str
    #: As `sys.exit` takes it.
    status: Any = 1


def on_exit(callback: Callable[[Failure | None], None]) -> None:
    _watch_sys_exit()
    owner = os.getpid()

    def leave() -> None:
        if os.getpid() == owner:  # Not in a forked child.
            _tell_launcher()
            callback(_failure())

    atexit.register(leave)


class _Witness:
    """Lives as long as a `SystemExit`. An uncaught one is dropped outside all Python code."""

    def __init__(self, status: Any) -> None:
        self._status = status

    def __del__(self) -> None:
        if sys._getframe().f_back is None:
            _exit_statuses[:] = [self._status]


@functools.cache
def _watch_sys_exit() -> None:
    """Python tells exit handlers of an uncaught exception, but not of an exit status."""
    original = sys.exit

    @functools.wraps(original)
    def watched(status: Any = None, /) -> NoReturn:
        try:
            original(status)
        except SystemExit as error:
            vars(error)["_mirrorflow_witness"] = _Witness(status)
            raise

    sys.exit = watched


def _failure() -> Failure | None:
    error = getattr(sys, "last_value", None)
    if error is not None:
        return Failure(f"{type(error).__name__}: {error}")
    return next((Failure(f"exit status {s}", s) for s in _exit_statuses if s), None)


def _tell_launcher() -> None:
    """The others may fail and exit before this process has, so it could not tell who was first."""
    with contextlib.suppress(KeyError, ValueError, OSError):
        os.write(int(os.environ.pop("MIRRORFLOW_LAUNCHER_FD")), b"leaving\n")
