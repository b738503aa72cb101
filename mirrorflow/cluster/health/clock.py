"""Time in which this process was running."""

import time

_LONGEST_GAP_SECONDS = 0.5


class Stopwatch:
    """Read it often. A long gap counts for little, so a job survives Ctrl-Z or a paused machine."""

    def __init__(self, longest_gap: float = _LONGEST_GAP_SECONDS) -> None:
        self._longest_gap = longest_gap
        self._last, self._elapsed = time.monotonic(), 0.0

    def read(self) -> float:
        now = time.monotonic()
        self._elapsed += min(now - self._last, self._longest_gap)
        self._last = now
        return self._elapsed
