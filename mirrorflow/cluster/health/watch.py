"""A worker's view of its job's health. It starts the monitor, and raises what that finds."""

import contextlib
import dataclasses
import faulthandler
import json
import logging
import os
import queue
import signal
import socket
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from mirrorflow.cluster import departure, restarting
from mirrorflow.cluster.access import admission
from mirrorflow.cluster.addresses import Address
from mirrorflow.cluster.channel import Message
from mirrorflow.cluster.health import limits
from mirrorflow.cluster.health.clock import Stopwatch
from mirrorflow.cluster.health.connections import Place
from mirrorflow.cluster.health.faults import Fault
from mirrorflow.core import json_lines
from mirrorflow.errors import ClusterError, WorkerError

#: A worker that reaches no collective this long after a fault gets the error wherever it is.
#: Until then it can finish writing a file.
INTERRUPT_SECONDS = 1.5
#: It is put off this long at most, for a step that could not be kept if it were cut short.
_LONGEST_DELAY = 60.0
_REPORT_SECONDS = 3.0
_POLL_SECONDS = 0.1
#: How long a transport's error waits for the monitors to find its cause.
_CAUSE_SECONDS = 1.0
_FRAMES_SHOWN = 20
_LONGEST_CAUSE = 2000
_START = (
    "import sys; sys.path.append(sys.argv[1]); "
    "from mirrorflow.cluster.health.monitor import main; main()"
)
_log = logging.getLogger("mirrorflow")


class Watch:
    """Lasts until the process ends."""

    def __init__(self, addresses: Sequence[Address], rank: int, silence: float) -> None:
        self._rank = rank
        self._fault: Fault | None = None
        self._has_fault, self._joined = threading.Event(), threading.Event()
        self._refusal = ""
        self._seen: list[str] = []
        self._shared: queue.SimpleQueue[list[Any]] = queue.SimpleQueue()
        #: Whether the program has had the error, or is past caring.
        self._has_raised = False
        self._holders: list[Callable[[], bool]] = []
        self._delays = 0
        self._waiting = ""
        self._reports: queue.SimpleQueue[Fault] = queue.SimpleQueue()
        self._owner = threading.current_thread()
        self._sending = threading.RLock()
        is_local = all(address.is_loopback for address in addresses)
        hosts = sorted({address.host for address in addresses})
        place = Place(rank, len(addresses), *addresses[0], is_local, hosts, silence)
        self._start_monitor(place)
        self._interrupt = _spare_signal(0) if self._owner is threading.main_thread() else None
        if self._interrupt is not None:
            signal.signal(self._interrupt, self._on_interrupt)
        threading.Thread(target=self._listen, name="mirrorflow-watch", daemon=True).start()
        departure.on_end(self._leave)

    def _start_monitor(self, place: Place) -> None:
        self._socket, theirs = _socket_pair()
        # For a trial of MPI's start-up, and for the real one.
        pairs = [_socket_pair() for _ in range(2)]
        self._pmi, for_pmi = [own for own, _ in pairs], [other.detach() for _, other in pairs]
        dump, self._dump_writer = os.pipe()
        os.set_blocking(dump, False)
        if (dump_signal := _spare_signal(1)) is not None:
            faulthandler.register(dump_signal, self._dump_writer, all_threads=False)
        launcher = departure.launcher_descriptor()
        settings = {
            "place": dataclasses.asdict(place),
            "credentials": admission.credentials(),
            "pmi": for_pmi,
            "pid": os.getpid(),
            "dump": [dump_signal, dump],
            "launcher": launcher,
        }
        with theirs:
            self._monitor = subprocess.Popen(
                [sys.executable, "-I", "-S", "-c", _START, str(Path(__file__).parents[3])],
                env=os.environ | {"MIRRORFLOW_MONITOR": json.dumps(settings)},
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                pass_fds=[dump, *for_pmi, *([] if launcher is None else [launcher])],
            )
        for descriptor in dump, *for_pmi:
            os.close(descriptor)

    def join(self, purpose: str, timeout: float) -> list[str]:
        """Waits until every worker has a monitor. Returns the addresses that those have seen."""
        with self.waiting(purpose, timeout) as patience:
            while not self._joined.wait(_POLL_SECONDS):
                patience()
        if self._refusal:
            raise ClusterError(self._refusal)
        return self._seen

    def share(self, purpose: str, value: Any, timeout: float) -> list[Any]:
        """After `join`: every worker's small JSON value, in rank order. It needs no transport."""
        with self.waiting(purpose, timeout) as patience:
            self._send({"share": value, "topic": "worker"})
            while True:
                with contextlib.suppress(queue.Empty):
                    return self._shared.get(timeout=_POLL_SECONDS)
                patience()

    def serve_pmi(self, job: str, machines: list[int], files: list[str]) -> int:
        """Returns the descriptor on which the monitor serves MPI's start-up.

        It removes the `files` when the worker has ended.
        """
        self._send({"pmi": job, "machines": machines, "files": files})
        return self._pmi.pop().detach()

    @contextlib.contextmanager
    def waiting(self, purpose: str, timeout: float | None) -> Iterator[Callable[[], None]]:
        """Around a wait for the others. Call what it yields now and then, which may raise."""
        clock: Stopwatch | None = None
        has_warned = False

        def patience() -> None:
            nonlocal clock, has_warned
            self._raise_any(purpose)
            clock = clock or Stopwatch(_REPORT_SECONDS)
            if timeout is None:
                return
            if clock.read() > timeout:
                self._give_up(purpose, timeout)
            elif clock.read() > limits.warning_time(timeout) and not has_warned:
                has_warned = True
                self._warn(purpose, limits.warning_time(timeout))

        self._raise_any(purpose)
        self._waiting = purpose
        try:
            yield patience
        except WorkerError:
            if not self._has_raised and self._has_fault.wait(_CAUSE_SECONDS):
                self._raise_any(purpose)
            raise
        finally:
            self._waiting = ""

    def part(self, rank: int, cause: str) -> None:
        """All workers are about to exit, as they have agreed, because of one."""
        self._has_raised = True
        self._send({"launcher": {"blame": rank, "cause": cause}})
        self._send({"leaving": True})

    @property
    def has_fault(self) -> bool:
        return self._fault is not None and (self._fault.is_urgent or self._has_raised)

    @contextlib.contextmanager
    def holding_step(self, must_go_on: Callable[[], bool], timeout: float) -> Iterator[None]:
        """After a fault, this worker gets time. While it `must_go_on`, it is not interrupted."""
        self._holders.append(must_go_on)
        self._send({"grace": min(timeout, limits.LONGEST_HOLD)})
        restarting.hold_step(True)
        try:
            yield
        finally:
            self._holders.remove(must_go_on)
            if not self._holders:
                self._send({"grace": 0.0})
                restarting.hold_step(False)

    def take_charge(self) -> None:
        """The program deals with the fault, and needs no interrupt."""
        self._has_raised = True
        self._send({"raised": True})

    def _raise_any(self, purpose: str = "") -> None:
        if self._fault is not None:
            self.take_charge()
            raise self._fault.error(purpose) from None

    def _on_interrupt(self, *_: Any) -> None:
        if self._has_raised:
            return
        if self._delays < _LONGEST_DELAY / _POLL_SECONDS and any(one() for one in self._holders):
            self._delays += 1
            self._interrupt_in(_POLL_SECONDS)
        else:
            self._raise_any()

    def _interrupt_in(self, seconds: float) -> None:
        timer = threading.Timer(seconds, signal.pthread_kill, (self._owner.ident, self._interrupt))
        timer.daemon = True
        timer.start()

    def _survey(self) -> Fault:
        while not self._reports.empty():  # Answers to other workers' surveys.
            self._reports.get()
        self._send({"survey": True})
        try:
            return self._reports.get(timeout=_REPORT_SECONDS)
        except queue.Empty:
            return Fault("late", None, "some did not come")

    def _warn(self, purpose: str, seconds: float) -> None:
        report = self._survey()
        if self._fault is None:
            message = f"Worker {self._rank} has waited {seconds:g} s at {purpose}: {report.cause}."
            _log.warning("mirrorflow: %s", f"{message}\n{report.detail}".rstrip())

    def _give_up(self, purpose: str, timeout: float) -> None:
        report = self._survey()
        if self._fault is None:
            cause = f"after {timeout:g} s, {report.cause}"
            self._fault = dataclasses.replace(report, cause=cause)
            self._send({"fault": self._fault.to_json()})
        self._raise_any(purpose)

    def _leave(self, failure: departure.Failure | None) -> None:
        if failure is not None and not self._has_raised:
            cause = f"worker {self._rank} {failure.cause[:_LONGEST_CAUSE]}"
            self._send({"fault": Fault("failed", self._rank, cause).to_json()})
        self._has_raised = True
        self._send({"leaving": True})

    def _send(self, message: Message) -> None:
        with self._sending, contextlib.suppress(OSError):
            self._socket.sendall(json_lines.encode(message))

    def _listen(self) -> None:
        decoder = json_lines.Decoder()
        with contextlib.suppress(OSError):
            while chunk := self._socket.recv(1 << 16):
                for message in decoder.feed(chunk):
                    self._handle(message)
        cause = f"the process that watches over worker {self._rank} has ended"
        self._learn(Fault("died", self._rank, cause))

    def _handle(self, message: Message) -> None:
        match message:
            case {"fault": fields, "interrupts": interrupts}:
                self._learn(Fault(**fields))
                if interrupts and self._interrupt is not None:
                    self._interrupt_in(INTERRUPT_SECONDS)
            case {"report": fields}:
                self._reports.put(Fault(**fields))
            case {"probe": True}:
                self._send({"status": {"waiting": self._waiting, "stack": self._stack()}})
            case {"shared": values}:
                self._shared.put(values)
            case {"joined": _} | {"refused": _}:
                self._seen = message.get("joined", [])
                self._refusal = message.get("refused", "")
                self._joined.set()

    def _learn(self, fault: Fault) -> None:
        if fault.outweighs(self._fault):
            self._fault = fault
            self._has_fault.set()
            self._reports.put(fault)

    def _stack(self) -> str:
        """Of the thread that made the strategy, and then of the first replica that it runs."""
        replicas = [t for t in threading.enumerate() if t.name == "mirrorflow-replica-0"]
        tops = [sys._current_frames().get(t.ident or 0) for t in [self._owner, *replicas]]
        frames = [frame for top in filter(None, tops) for frame in traceback.extract_stack(top)]
        inner = f"{os.sep}tensorflow{os.sep}python{os.sep}"
        shown = [frame for frame in frames[:-1] if inner not in frame.filename] + frames[-1:]
        return "".join(traceback.format_list(shown[-_FRAMES_SHOWN:]))


def _socket_pair() -> tuple[socket.socket, socket.socket]:
    own, other = socket.socketpair()
    own.setblocking(True)  # Whatever the program has given `socket.setdefaulttimeout`.
    return own, other


def _spare_signal(index: int) -> int | None:
    """Real-time signals, which programs seldom use. Only Linux has them."""
    return int(signal.SIGRTMAX) - 4 - index if hasattr(signal, "SIGRTMAX") else None
