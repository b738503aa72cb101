"""Runs one node's workers until the job ends, and finds the job's exit code.

What happens to a worker is published on the bus, and acted on when it comes back, so every node
sees the same events in the same order.
"""

import asyncio
import contextlib
import signal
from collections.abc import Callable
from typing import Any, NamedTuple

from mirrorflow.cluster.health.faults import named
from mirrorflow.cluster.health.limits import Limits
from mirrorflow.cluster.mpi.pmi import PmiServer
from mirrorflow.cluster.mpi.settings import shared_memory_files
from mirrorflow.core import json_lines
from mirrorflow.errors import WorkerError
from mirrorflow.launch.nodes.bus import Message, failure
from mirrorflow.launch.nodes.member import Assignment
from mirrorflow.launch.options import Options
from mirrorflow.launch.supervision.first_failure import VANISHED, Ending, FirstFailure
from mirrorflow.launch.supervision.frozen import first_frozen
from mirrorflow.launch.supervision.shutdown import Shutdown
from mirrorflow.launch.supervision.signals import Signals
from mirrorflow.launch.supervision.useful_time import UsefulTime
from mirrorflow.launch.workers.output import Console
from mirrorflow.launch.workers.processes import Worker
from mirrorflow.launch.workers.resources import Share
from mirrorflow.launch.workers.starter import Starter

#: How long the launcher waits for the exit of a worker that has failed or began to leave first,
#: and how long the others may outlive a worker that vanished from an MPI job with code 0.
LEAVER_SECONDS = 5.0

# For helpers that tidy up after a worker, such as multiprocessing's resource tracker.
_HELPER_SECONDS = 0.5


class Outcome(NamedTuple):
    code: int
    #: The first cause of a failure, as a clause.
    reason: str
    culprit: int | None
    #: Whether this launcher takes part in no further attempt.
    is_final: bool
    #: Whether the workers were asked to stop, for a host that came or went.
    was_stopped: bool
    has_lost_host: bool


def verdict(reason: str, *, is_over: bool = True) -> str:
    return f"{'The job failed' if is_over else 'This host has left the job'}: {reason}."


class Supervisor:
    """Serves one attempt."""

    def __init__(
        self,
        assignment: Assignment,
        options: Options,
        console: Console,
        starter: Starter,
        useful: UsefulTime,
    ) -> None:
        plan, node_rank, bus = self._plan, self._node_rank, self._bus = assignment
        self._console, self._useful = console, useful
        self._loop = asyncio.get_running_loop()
        self._starter = starter
        leftovers = shared_memory_files(plan.name, node_rank)
        self._group = starter.group(leftovers, is_last=not plan.may_restart)
        self._shutdown = Shutdown(self._group, lambda: self._signals.received is not None)
        self._pmi = PmiServer(
            plan.name,
            [index for index, node in enumerate(plan.nodes) for _ in node.ports],
            len(plan.ranks(node_rank)),
            len(plan.nodes),
            on_wait=self._check_waiters,
            on_barrier=lambda entries: bus.publish({"barrier": entries}),
            on_abort=lambda rank, code: self._publish_ending(rank, Ending.of_abort(code)),
        )
        self._tasks: list[asyncio.Task[None]] = []
        self._running: dict[int, Worker] = {}
        self._leavers: set[int] = set()
        self._failures = FirstFailure()
        self._code: int | None = None
        self._failed_at: float | None = None
        self._signals = Signals(self, self._group.signal_all, options.grace_period, console.say)
        self._reason = ""
        self._is_final = self._was_stopped = self._has_lost_host = self._has_signalled = False
        self._culprit: int | None = None
        self._timers: list[asyncio.TimerHandle] = []
        self._decoders: dict[int, json_lines.Decoder] = {}

    async def run(
        self, command: list[str], environments: list[dict[str, str]], shares: list[Share]
    ) -> Outcome:
        try:
            self._loop.add_signal_handler(signal.SIGCHLD, self._reap)
            self._signals.watch()
            self._console.on_closed = self._output_closed
            ranks = self._plan.ranks(self._node_rank)
            for rank, environment, share in zip(ranks, environments, shares, strict=True):
                self._start(rank, command, environment, share)
            if self._plan.is_elastic:
                self._tasks.append(asyncio.create_task(self._watch_for_frozen()))
            while self._running or (self._code is None and self._others_remain()):
                self._handle(await self._bus.receive())
            await self._console.wait_for_pipes(_HELPER_SECONDS)
            is_final = self._is_final or self._signals.received is not None
            code, reason, culprit = self._code or 0, self._reason, self._culprit
            return Outcome(code, reason, culprit, is_final, self._was_stopped, self._has_lost_host)
        finally:
            for timer in self._timers:
                timer.cancel()
            for task in self._tasks:
                task.cancel()
            self._shutdown.cancel()
            self._signals.close()
            self._loop.remove_signal_handler(signal.SIGCHLD)
            for worker in self._group.workers:
                self._loop.remove_reader(worker.notices)
            self._group.close()

    def _later(self, seconds: float, action: Callable[..., None], *arguments: Any) -> None:
        self._timers.append(self._loop.call_later(seconds, action, *arguments))

    def _others_remain(self) -> bool:
        return len(self._failures.endings) < self._plan.size

    def _start(
        self, rank: int, command: list[str], environment: dict[str, str], share: Share
    ) -> None:
        try:
            output = self._console.pipes(self._plan.label(rank))
            worker = self._group.start(rank, command, environment, share.cores, output)
        except OSError as error:
            raise WorkerError(f"Could not start {self._plan.describe(rank)}: {error}.") from None
        self._running[rank] = worker
        self._decoders[rank] = json_lines.Decoder()
        self._loop.add_reader(worker.notices, self._read_notice, worker)
        if worker.pmi:
            self._tasks.append(asyncio.create_task(self._pmi.serve(rank, worker.pmi)))

    # Events on this node.

    def _read_notice(self, worker: Worker) -> None:
        chunk = b""
        with contextlib.suppress(ConnectionError):
            chunk = worker.notices.recv(1 << 16)
        if not chunk:
            self._loop.remove_reader(worker.notices)
        for notice in self._decoders[worker.rank].feed(chunk):
            self._starter.note(notice)
            match notice:
                case {"holds_step": is_held}:
                    self._shutdown.note_holder(worker.rank, is_held)
                case {"steps": report} if worker is self._group.workers[0]:
                    self._useful.note(*report)
                case {"leaving": True}:
                    self._leavers.add(worker.rank)
                    self._bus.publish({"leaving": worker.rank})
                    if failed := notice.get("failed"):
                        self._bus.publish({"reported": worker.rank, "ending": failed})
                case {"blame": rank, "cause": cause, "kind": "silent" | "late" as kind}:
                    # No exit code is to come, and the other nodes may be out of reach.
                    self._fail_everywhere(1, cause, worker.rank if rank is None else rank, kind)
                case {"blame": rank, "cause": cause}:
                    self._bus.publish({"blame": rank, "cause": cause})
                    # To a worker that is ending, any closed connection looks like a death.
                    is_ending = worker.rank in self._leavers or worker.process.poll() is not None
                    if notice.get("kind") == "died" and not is_ending:
                        self._bus.publish({"reported": rank, "ending": list(VANISHED)})

    def _tell_monitors(self, message: Message) -> None:
        for worker in self._running.values():
            with contextlib.suppress(OSError):
                worker.notices.send(json_lines.encode(message))

    def _reap(self) -> None:
        for rank, worker in list(self._running.items()):
            if (returncode := worker.process.poll()) is not None:
                del self._running[rank]
                self._publish_ending(rank, Ending.of_process(returncode, rank in self._pmi.started))
                self._bus.wake()
                if rank in self._pmi.started - self._pmi.finalized:
                    self._later(LEAVER_SECONDS, self._check_deserter, rank)

    async def _watch_for_frozen(self) -> None:
        while True:
            rank = await first_frozen(self._running, Limits.from_environment().silence)
            self._fail_everywhere(1, f"{self._plan.describe(rank)} is frozen", rank, "silent")
            self._running[rank].process.kill()  # Even after a signal, since other hosts wait.

    def _publish_ending(self, rank: int, ending: Ending) -> None:
        self._bus.publish({"ended": rank, "ending": list(ending)})

    def _output_closed(self) -> None:
        self._console.on_closed = lambda: None
        reason = f"{self._launcher}'s output was closed"
        with contextlib.suppress(RuntimeError):  # The job is over, and the loop closed.
            self._loop.call_soon_threadsafe(self._fail_everywhere, 128 + signal.SIGPIPE, reason)

    @property
    def _launcher(self) -> str:
        return f"node {self._node_rank}" if len(self._plan.nodes) > 1 else "the launcher"

    # Events of the whole job.

    def _handle(self, message: Message) -> None:
        match message:
            case {"barrier": entries}:
                self._pmi.merge(entries)
            case {"leaving": rank}:
                self._failures.leaving(rank)
            case {"blame": rank, "cause": cause}:
                self._failures.blamed(rank, cause)
            case {"reported": rank, "ending": fields}:
                self._failures.reported(rank, Ending(*fields))
                self._later(LEAVER_SECONDS, self._blame, False)
            case {"ended": rank, "ending": fields}:
                self._failures.ended(rank, Ending(*fields))
                if self._failures.any_failed and self._failed_at is None:
                    self._failed_at = self._loop.time()
                    self._later(LEAVER_SECONDS, self._blame, False)
                if self._was_stopped:  # Whatever its code, its work is not done.
                    code, how, _ = Ending(*fields)
                    reason = f"{self._plan.describe(rank)} {how}"
                    self._fail(code or 128 + signal.SIGTERM, reason, rank, "")
                self._blame(patient=True)
                self._check_waiters()
            case {"node": node_rank} if self._plan.is_elastic and self._is_done(node_rank):
                pass
            case {"failure": reason, "code": code, "rank": rank, "kind": kind}:
                self._fail(code, reason, rank, kind)
            case {"cut_off": True} if self._plan.is_elastic:
                self._shutdown.hurry()
            case {"stop": cause} if self._code is None:
                # An arrival is of no use to an attempt that is ending anyway.
                if cause == "signal" or not self._failures.any_left:
                    self._was_stopped = True
                    self._ask_once(signal.SIGTERM)

    def _is_done(self, node_rank: int) -> bool:
        endings = map(self._failures.endings.get, self._plan.ranks(node_rank))
        return all(ending and not ending.code for ending in endings)

    def _ask_once(self, number: int) -> None:
        if not self._has_signalled:
            self._has_signalled = True
            self._tell_monitors({"signalled": True})
            self.pass_on(number)

    def _blame(self, patient: bool) -> None:
        rank = self._failures.first_failure(patient)
        if rank is not None:
            code, how, _ = self._failures.account(rank)
            self._fail_everywhere(code, f"{self._plan.describe(rank)} {how}", rank)

    def _check_waiters(self) -> None:
        """On one host, `MPI_Init` waits in shared memory rather than at a barrier of ours."""
        if not self._failures.any_failed:
            for rank, ending in self._failures.endings.items():
                if self._pmi.has_waiters or (self._pmi.started and not ending.started_mpi):
                    self._fail_for_absence(rank, "while others wait for it to start or end MPI")

    def _check_deserter(self, rank: int) -> None:
        """After `os._exit(0)` the others would wait in their next collective for ever."""
        excused = self._failures.any_failed or self._failures.gave_notice(rank)
        if self._others_remain() and not excused:
            self._fail_for_absence(rank, "without ending MPI, and the others did not follow")

    def _fail_for_absence(self, rank: int, detail: str) -> None:
        self._fail_everywhere(1, f"{self._plan.describe(rank)} exited with code 0 {detail}", rank)

    def _fail_everywhere(
        self, code: int, reason: str, rank: int | None = None, kind: str = ""
    ) -> None:
        if self._code is None or (rank is None and not self._is_final):
            self._is_final |= rank is None
            self._fail(code, reason, rank, kind)
            own = {"node": self._node_rank} if rank is None else {}
            self._bus.publish(failure(code, reason, rank, kind) | own)
            self._bus.wake()

    def _fail(self, code: int, reason: str, rank: int | None, kind: str) -> None:
        self._has_lost_host |= rank is None
        self._is_final |= rank is None and not self._plan.is_elastic
        if self._code is None:
            self._code, self._culprit, self._reason = code, rank, reason
            if not self._plan.is_elastic:  # There, one line gives the cause and what follows.
                self._console.say(verdict(reason))
            kind = kind or ("launcher" if rank is None else "died" if code > 128 else "failed")
            self._tell_monitors({"fault": {"kind": kind, "rank": rank, "cause": reason}})
            # A lone worker has no monitor, and would train on.
            if self._plan.size == 1 and self._plan.is_elastic:
                self._ask_once(signal.SIGTERM)
            self._shutdown.begin(
                waited=self._loop.time() - (self._failed_at or self._loop.time()),
                stuck=rank if kind in ("silent", "late") else None,
                restarts=self._plan.may_restart and not self._is_final,
                was_stopped=self._was_stopped,
            )

    # What `Signals` asks for.

    def pass_on(self, number: int) -> None:
        self._group.signal_workers(number)

    def ask_to_end(self, number: signal.Signals) -> None:
        if self._plan.is_elastic and self._running:
            self._bus.publish({"stop": "signal"})
        self._ask_once(number)
        if not self._running:
            self.kill(number)

    def kill(self, cause: signal.Signals) -> None:
        self._fail_everywhere(128 + cause, f"{self._launcher} was ended by {cause.name}")
        self._group.kill()

    def awaited(self) -> str:
        return named([*self._running]) if self._running else "the other nodes' workers"
