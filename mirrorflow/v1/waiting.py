"""Polls with back-off, and logs what a long wait is for."""

import contextlib
import logging
import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence

_FIRST_PAUSE_SECS = 0.05
_REPORT_EVERY_SECS = 30.0
_NAMES_SHOWN = 50

_log = logging.getLogger("mirrorflow")


def polls(max_wait_secs: float | None, longest_pause_secs: float) -> Iterator[float]:
    """Yields the seconds left: at once, after doubling pauses, and last at the deadline."""
    limit = math.inf if max_wait_secs is None else max_wait_secs
    if math.isnan(limit):
        raise ValueError(
            "Expected seconds as `max_wait_secs`, received NaN. For no limit, pass None."
        )
    deadline = time.monotonic() + limit
    pause = min(_FIRST_PAUSE_SECS, longest_pause_secs)
    while True:
        yield max(deadline - time.monotonic(), 0.0)
        left = deadline - time.monotonic()
        if left <= 0:
            return
        time.sleep(min(pause, left))
        pause = min(2 * pause, longest_pause_secs)


@contextlib.contextmanager
def reported(awaited: Callable[[], str]) -> Iterator[None]:
    """Warns at intervals while the body runs, from a thread, because a session's run blocks."""
    start, finished = time.monotonic(), threading.Event()

    def report() -> None:
        while not finished.wait(_REPORT_EVERY_SECS):
            _log.warning(
                "Still waiting, after %.0f s, for %s.", time.monotonic() - start, awaited()
            )

    reporter = threading.Thread(target=report, name="mirrorflow-wait", daemon=True)
    reporter.start()
    try:
        yield
    finally:
        finished.set()
        reporter.join()


def listed(names: Sequence[str]) -> str:
    hidden = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {hidden} more" if hidden > 0 else "")
