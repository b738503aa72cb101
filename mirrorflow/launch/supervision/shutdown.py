"""Ends a node's workers after a failure, once those that keep their last step have done so."""

import asyncio
import signal
from collections.abc import Callable

from mirrorflow.cluster.health.limits import LONGEST_HOLD, timeout_or
from mirrorflow.launch.supervision.frozen import is_frozen
from mirrorflow.launch.workers.processes import Worker, WorkerGroup

#: From a failure to SIGTERM, and from there to SIGKILL.
FAILURE_GRACE_SECONDS = 3.0
TERM_GRACE_SECONDS = 5.0
#: The same two before a restart, when nobody is served by waiting.
RESTART_GRACE_SECONDS = 0.5, 0.2
#: From the first exit of a worker that was asked to stop, for the others to save.
STOP_GRACE_SECONDS = 30.0

_POLL_SECONDS = 0.01


class Shutdown:
    """Serves one attempt. Workers that were signalled may be saving, and are not hurried."""

    def __init__(self, group: WorkerGroup, is_signalled: Callable[[], bool]) -> None:
        self._group, self._is_signalled = group, is_signalled
        self._holds_step: dict[int, bool] = {}
        self._stuck: int | None = None
        self._task: asyncio.Task[None] | None = None

    def note_holder(self, rank: int, is_held: bool) -> None:
        self._holds_step[rank] = is_held

    def begin(self, *, waited: float, stuck: int | None, restarts: bool, was_stopped: bool) -> None:
        """The failure was `waited` seconds ago. The worker `stuck` cannot act."""
        graces = RESTART_GRACE_SECONDS if restarts else (FAILURE_GRACE_SECONDS, TERM_GRACE_SECONDS)
        if restarts and self._holds_step:
            graces = 0.0, 0.0  # Their step is kept by then, and an exit takes seconds.
        elif was_stopped:
            graces = STOP_GRACE_SECONDS, TERM_GRACE_SECONDS
        self._stuck = stuck
        self._task = asyncio.create_task(self._run(graces[0] - waited, graces[1]))

    def hurry(self) -> None:
        """The job may go on elsewhere, so nothing here may train or write for much longer."""
        self.cancel()
        self._is_signalled = lambda: False
        self.begin(waited=0.0, stuck=self._stuck, restarts=True, was_stopped=False)

    def cancel(self) -> None:
        if self._task is not None:
            self._task.cancel()

    async def _run(self, until_term: float, until_kill: float) -> None:
        others = [worker for worker in self._group.workers if worker.rank != self._stuck]
        deadline = (now := asyncio.get_running_loop().time)() + timeout_or(LONGEST_HOLD)
        while any(map(self._is_keeping, others)) and now() < deadline:
            await asyncio.sleep(_POLL_SECONDS)
        await asyncio.sleep(until_term)
        if until_kill and not self._is_signalled():
            self._group.signal_all(signal.SIGTERM)
            await asyncio.sleep(until_kill)
        if not self._is_signalled():
            self._group.kill()

    def _is_keeping(self, worker: Worker) -> bool:
        is_alive = worker.process.returncode is None
        return self._holds_step.get(worker.rank, False) and is_alive and not is_frozen(worker)
