"""Gives each attempt of a job its processes, and keeps spares for the next."""

import asyncio
import contextlib
from typing import Any

from mirrorflow.launch.spares import forecast
from mirrorflow.launch.spares.conditions import Conditions, Imports
from mirrorflow.launch.workers.environment import inherited
from mirrorflow.launch.workers.processes import WorkerGroup
from mirrorflow.launch.workers.resources import Share

#: From the script's import of its framework to the spares' start, unless a step is reported first.
SPARE_DELAY_SECONDS = 20.0
#: After so many attempts in a row whose spares had to start over, there are no more spares.
_MOST_MISSES = 2


class Starter:
    """Lasts as long as the launcher. `is_warm` says to keep spares for the next attempt.

    A worker's slot is its number on this host.
    """

    def __init__(self, command: list[str], *, is_warm: bool) -> None:
        self._command, self._is_warm = command, is_warm
        #: By slot, as its worker has last reported them.
        self._imports: dict[int, Imports] = {}
        #: The group of the attempt that runs, if another can follow, and that of the next.
        self._running: WorkerGroup | None = None
        self._next: WorkerGroup | None = None
        self._timer: asyncio.TimerHandle | None = None
        #: Of the attempt that runs: whether it is time for spares, and whether one started over.
        self._is_due = self._has_missed = False
        self._misses = 0

    def expect(self, shares: list[Share]) -> None:
        """The launcher has no workers, and waits for an attempt that will have these."""
        self._end_attempt()
        if not self._is_warm:
            return
        foreseen = forecast.of_command(self._command)
        for slot, share in enumerate(shares):
            if imports := self._imports.get(slot, foreseen):
                self._keep_spare(slot, share.environment(inherited()), share.cores, imports)

    def group(self, leftovers: list[str], *, is_last: bool) -> WorkerGroup:
        """For the attempt that begins now. `is_last` says that no other can follow."""
        self._end_attempt()
        group, self._next = self._next or WorkerGroup(), None
        group.begin(leftovers, reports_imports=self._is_warm and not is_last)
        self._running = group if group.reports_imports else None
        return group

    def note(self, notice: dict[str, Any]) -> None:
        """Takes each notice of a worker."""
        match notice:
            case {"slot": slot, "imports": fields}:
                self._imports[slot] = Imports.from_json(fields)
                self._prepare_later()
            case {"slot": slot, "uses_mirrorflow": fields} if slot in self._imports:
                self._imports[slot].conditions["mirrorflow"] = Conditions(*fields)
            case {"warm": True}:
                self._prepare_later()
            case {"warm": False}:
                self._has_missed = True
            case {"needs_cold": True}:
                self._is_warm = False
            case {"steps": _} if not self._is_due:
                self._prepare()

    def close(self) -> None:
        self._is_warm = False
        self._end_attempt()

    def _end_attempt(self) -> None:
        if self._timer:
            self._timer.cancel()
        if self._running:
            self._misses = self._misses + 1 if self._has_missed else 0
            self._is_warm &= self._misses < _MOST_MISSES
        if self._next and not self._is_warm:
            self._next.close()
            self._next = None
        self._running = self._timer = None
        self._is_due = self._has_missed = False

    def _prepare_later(self) -> None:
        """Not at once, since the spares' imports would slow the attempt's start."""
        if self._is_due:
            self._prepare()
        elif self._running and not self._timer:
            self._timer = asyncio.get_running_loop().call_later(SPARE_DELAY_SECONDS, self._prepare)

    def _prepare(self) -> None:
        self._is_due = True
        if self._running and self._is_warm and self._misses + self._has_missed < _MOST_MISSES:
            for slot, worker in enumerate(self._running.workers):
                if slot in self._imports:
                    self._keep_spare(slot, worker.environment, worker.cores, self._imports[slot])

    def _keep_spare(
        self, slot: int, environment: dict[str, str], cores: list[int], imports: Imports
    ) -> None:
        self._imports[slot] = imports
        with contextlib.suppress(OSError):  # The job can do without, as when memory is short.
            self._next = self._next or WorkerGroup()
            self._next.keep_spare(slot, self._command, environment, cores, imports)
