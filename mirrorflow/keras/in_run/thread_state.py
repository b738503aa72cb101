"""Keras keeps its settings per thread; replicas see those of the thread that called `run`."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

from mirrorflow.keras.internals import thread_settings

_replica = threading.local()


def of_caller() -> dict[str, Any]:
    """The settings of the thread that called `run`, or outside `run` those of this thread."""
    settings: dict[str, Any] | None = getattr(_replica, "caller", None)
    return vars(thread_settings.get()) if settings is None else settings


def carry() -> Callable[[], contextlib.AbstractContextManager[None]]:
    caller = of_caller()

    @contextlib.contextmanager
    def entered() -> Iterator[None]:
        _replica.caller = caller
        # Lists are stacks of open scopes, which each replica grows by itself.
        vars(thread_settings.get()).update(
            {name: list(v) if isinstance(v, list) else v for name, v in caller.items()}
        )
        yield

    return entered
