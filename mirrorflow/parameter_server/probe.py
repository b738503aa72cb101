"""Tells whether one of TensorFlow's servers is up, without the runtime, whose calls may hang."""

import contextlib
import select
import socket
import threading
import time
from collections.abc import Callable

from mirrorflow.parameter_server.tasks import Task

# HTTP/2's greeting, and an empty SETTINGS frame. A server's own threads must answer it.
_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\4\0\0\0\0\0"
# Without it a server hangs up after a minute, which a chief that was held up would take for a loss.
_SETTINGS_ACK = b"\0\0\0\4\1\0\0\0\0"
_PROBE_SECONDS = 1.0
_RETRY_SECONDS = 0.1


class Probe:
    """One connection is always open, so even a quick restart is seen.

    `on_change` is called on the probe's thread with why the task is down, or "" once it is up.
    """

    def __init__(self, task: Task, silence: float, on_change: Callable[[Task, str], None]) -> None:
        self._task, self._on_change = task, on_change
        self._silence = silence

    def start(self) -> None:
        threading.Thread(target=self._run, name="mirrorflow-probe", daemon=True).start()

    def answers(self) -> bool:
        """Asks now, on the calling thread."""
        try:
            self._greet().close()
        except OSError:
            return False
        return True

    def _run(self) -> None:
        while True:
            try:
                connection = self._greet()
            except OSError:
                time.sleep(_RETRY_SECONDS)
                continue
            self._on_change(self._task, "")
            self._on_change(self._task, self._follow(connection))

    def _follow(self, connection: socket.socket) -> str:
        """Returns when the server is down."""
        try:
            while True:
                with connection:
                    _hold(connection, _PROBE_SECONDS)
                    following = self._greet()
                    with contextlib.ExitStack() as on_error:
                        on_error.callback(following.close)
                        _hold(connection, 0)
                        on_error.pop_all()
                connection = following
        except TimeoutError:
            return f"has been silent for {self._silence:g} s: it is frozen, or cut off"
        except OSError:
            return "was killed, or has crashed"

    def _greet(self) -> socket.socket:
        connection = socket.create_connection(self._task.address, self._silence)
        with contextlib.ExitStack() as on_error:
            on_error.callback(connection.close)
            connection.sendall(_GREETING)
            if connection.getsockname() == connection.getpeername() or not connection.recv(4096):
                raise ConnectionError
            connection.sendall(_SETTINGS_ACK)
            on_error.pop_all()
        return connection


def _hold(connection: socket.socket, seconds: float) -> None:
    """Raises as soon as the other side closes."""
    events, deadline = select.poll(), time.monotonic() + seconds
    events.register(connection, select.POLLIN)
    while events.poll(1000 * max(deadline - time.monotonic(), 0)):
        if not connection.recv(4096):
            raise ConnectionError
