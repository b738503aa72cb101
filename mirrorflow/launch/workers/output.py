"""Copies the workers' output to the launcher's, a whole prefixed line at a time.

All writing happens on threads, so that a stalled reader delays neither signals nor MPI.
"""

import asyncio
import codecs
import os
import queue
import select
import signal
import threading
import time
from collections.abc import Callable, Iterator

#: A longer line is broken into pieces of about this size.
MAX_LINE_BYTES = 1 << 20

_SNAPSHOT_SECONDS = 10
_ERASE_LINE = b"\r\x1b[K"
_NO_WRAP, _WRAP = b"\x1b[?7l", b"\x1b[?7h"


class _Destination:
    """A file, pipe or terminal. Standard output and error share one if they lead to one place."""

    def __init__(self, descriptor: int, on_closed: Callable[[], None]) -> None:
        self.is_terminal = os.isatty(descriptor)
        self._descriptor = descriptor
        self._on_closed = on_closed
        self._lock = threading.Lock()
        self._shows_progress = False

    def write(self, text: bytes, is_progress: bool = False) -> None:
        """Progress stays on the terminal only until the next write."""
        with self._lock:
            if is_progress:
                text = _NO_WRAP + text + _WRAP
            rest = memoryview(_ERASE_LINE + text if self._shows_progress else text)
            self._shows_progress = is_progress
            while rest:
                try:
                    rest = rest[os.write(self._descriptor, rest) :]
                except BlockingIOError:
                    select.select([], [self._descriptor], [])
                except ConnectionError:
                    return self._on_closed()
                except OSError:
                    return None  # A full disk or a lost terminal is no reason to lose the job.
        return None


class _Lines:
    """Cuts one stream into lines. Of a line redrawn with `\\r`, it keeps the latest state."""

    def __init__(self) -> None:
        self._pending = b""

    def feed(self, chunk: bytes) -> Iterator[bytes]:
        *lines, rest = (self._pending + chunk).split(b"\n")
        yield from map(_latest, lines)
        if b"\r" in rest:
            rest = b"\r" + _latest(rest) + (b"\r" if rest.endswith(b"\r") else b"")
        while len(rest) > MAX_LINE_BYTES:
            # Cut before a UTF-8 character, not inside it.
            _, end = codecs.utf_8_decode(rest[:MAX_LINE_BYTES], "ignore", False)
            yield _latest(rest[:end])
            rest = rest[end:]
        self._pending = rest

    @property
    def unfinished(self) -> bytes:
        return _latest(self._pending)

    @property
    def is_redrawn(self) -> bool:
        return self._pending.startswith(b"\r")


def _latest(line: bytes) -> bytes:
    if b"\r" not in line:
        return line
    return line.rstrip(b"\r\b").rpartition(b"\r")[2]


class Console:
    def __init__(self) -> None:
        #: Called, on any thread, when nobody reads the launcher's output any more.
        self.on_closed: Callable[[], None] = lambda: None
        #: Said again at the end, unless it is the last line anyway.
        self.last_words = ""
        self._last_said = ""
        self._stdout = self._stderr = _Destination(1, lambda: self.on_closed())
        if not os.path.sameopenfile(1, 2):
            self._stderr = _Destination(2, lambda: self.on_closed())
        self._stop_reader, self._stop_writer = os.pipe()
        self._copiers: list[threading.Thread] = []
        self._messages: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self._speaker = _start(self._speak)

    def say(self, message: str) -> None:
        self._messages.put(message)

    def pipes(self, label: str) -> tuple[int, int]:
        """A worker's standard output and error. The caller closes them."""
        prefix = f"[{label}] ".encode()
        return self._pipe(prefix, self._stdout), self._pipe(prefix, self._stderr)

    async def wait_for_pipes(self, seconds: float) -> None:
        """Returns when no process holds a worker's output any more, or after `seconds`."""
        deadline = time.monotonic() + seconds
        while any(copier.is_alive() for copier in self._copiers) and time.monotonic() < deadline:
            await asyncio.sleep(0.005)

    def close(self) -> None:
        """Writes all that is left, for as long as the reader takes, or until a signal."""
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        os.close(self._stop_writer)
        self._messages.put(None)
        for thread in [*self._copiers, self._speaker]:
            thread.join()
        if self.last_words not in ("", self._last_said):
            self._write(self.last_words)

    def _speak(self) -> None:
        while (message := self._messages.get()) is not None:
            self._write(message)

    def _write(self, message: str) -> None:
        self._last_said = message
        line = f"mirrorflow: {' '.join(message.splitlines())}\n"
        self._stderr.write(line.encode(errors="backslashreplace"))

    def _pipe(self, prefix: bytes, destination: _Destination) -> int:
        reader, writer = os.pipe()
        self._copiers.append(_start(lambda: self._copy(reader, prefix, destination)))
        return writer

    def _copy(self, reader: int, prefix: bytes, destination: _Destination) -> None:
        def write(text: bytes) -> None:
            destination.write(text)
            if destination is self._stderr:
                self._last_said = ""

        lines = _Lines()
        last_written = time.monotonic()
        for chunk in self._chunks(reader):
            if text := b"".join(prefix + line + b"\n" for line in lines.feed(chunk)):
                write(text)
                last_written = time.monotonic()
            if lines.is_redrawn and destination.is_terminal:
                destination.write(prefix + lines.unfinished, is_progress=True)
            elif lines.is_redrawn and time.monotonic() - last_written > _SNAPSHOT_SECONDS:
                write(prefix + lines.unfinished + b"\n")
                last_written = time.monotonic()
        if lines.unfinished:
            write(prefix + lines.unfinished + b"\n")

    def _chunks(self, reader: int) -> Iterator[bytes]:
        events = select.poll()
        events.register(reader, select.POLLIN)
        events.register(self._stop_reader, select.POLLIN)
        with open(reader, "rb", buffering=0) as pipe:
            while reader in (ready := dict(events.poll())):
                if chunk := pipe.read(MAX_LINE_BYTES):
                    yield chunk
                # One read empties a pipe, and a daemon that holds it must not keep us here.
                if not chunk or self._stop_reader in ready:
                    return


def _start(target: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=target, daemon=True)
    thread.start()
    return thread
