"""One call of a function on the workers of a job that the launcher starts."""

import contextlib
import numbers
import pickle
import re
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NoReturn

import psutil

from mirrorflow.core.options import require_count
from mirrorflow.errors import ClusterError, ContextError, WorkerFailedError, WorkerTimeoutError
from mirrorflow.launch.cli import BAD_INPUT
from mirrorflow.launch.workers import state_folder
from mirrorflow.launch.workers.processes import start_guard
from mirrorflow.spawning import pickling, routine_lines
from mirrorflow.spawning.files import Files

_WORKER_SCRIPT = Path(__file__).with_name("worker_main.py")
_ROOT = str(_WORKER_SCRIPT.parents[2])
# The caller may have found mirrorflow through a change to `sys.path`.
_LAUNCH = (
    "import sys; sys.path.append(sys.argv.pop(1)); "
    "from mirrorflow.__main__ import main; sys.exit(main())"
)
_GUARD = "import os; os.read(0, 1); os.killpg(0, 9)"
_DUMP_SECONDS = 0.5
_DYING_SECONDS = 10.0
#: A crash's message may be followed by a stack of 100 frames.
_LINES_SHOWN = 150
_LINES_IN_NOTE = 30
_POLL_SECONDS = 0.05
_FRAMES_SHOWN = 25


class Job(contextlib.ExitStack):
    """No process or file outlasts its `with` block, or its caller's process.

    Args:
      name: of the public function, for messages.
      is_live: as for the workers' `main`.
    """

    def __init__(
        self, name: str, call: pickling.Call, workers: int, timeout: float | None, *, is_live: bool
    ) -> None:
        super().__init__()
        _require_no_worker(name)
        self.workers = require_count(workers, "workers", minimum=1)
        _require_usable(name, call, timeout)
        self._call, self._timeout, self._is_live = call, timeout, is_live

    def prepare(self) -> Files:
        self._files = files = Files(Path(self.enter_context(state_folder.temporary("call"))))
        settings = [*sys.path, _ROOT], sys.argv, self._is_live
        (files.folder / "settings").write_bytes(pickle.dumps(settings))
        self._definitions = pickling.dump_call(self._call, files.call)
        files.log.touch()
        return files

    def start(self) -> None:
        # In the guard's group, the launcher ends with this process, and gets none of its signals.
        guard = start_guard(_GUARD)
        self.callback(guard.communicate)
        # With --nnodes, the launcher replaces any TF_CONFIG of the caller's.
        run = ["run", "--nnodes", "1", "-n", str(self.workers), str(_WORKER_SCRIPT)]
        with self._files.log.open("ab") as log:
            self._launcher = subprocess.Popen(
                [sys.executable, "-P", "-c", _LAUNCH, _ROOT, *run, str(self._files.folder)],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                process_group=guard.pid,
            )
        self.callback(self._kill)
        self._started = time.monotonic()

    def wait(self, meanwhile: Callable[[], None] = lambda: None) -> None:
        """Until the job has ended. After the timeout, it raises."""
        while self._launcher.poll() is None:
            if self._timeout is not None and time.monotonic() - self._started > self._timeout:
                self._give_up()
            meanwhile()
            time.sleep(_POLL_SECONDS)

    def _give_up(self) -> NoReturn:
        self.send_signal(signal.SIGUSR1)
        time.sleep(_DUMP_SECONDS)
        self._kill()
        raise WorkerTimeoutError(
            f"Expected all workers to return within {self._timeout:g} s. If they are only slow, "
            f"raise `timeout`.\n{''.join(map(self._stack, range(self.workers)))}"
        )

    def send_signal(self, number: int) -> None:
        """The launcher passes it on."""
        self._launcher.send_signal(number)

    @property
    def output(self) -> str:
        return _text(self._files.log)

    def result(self, rank: int) -> Any:
        return pickling.load(self._files.result(rank), self._definitions).value

    def failure(self) -> BaseException | None:
        """Of a job that has ended: the first cause, if a result is missing."""
        code, ranks = self._launcher.returncode, range(self.workers)
        missing = [rank for rank in ranks if not self._files.result(rank).exists()]
        if not (code or missing):
            return None
        lines = routine_lines.removed_from(self.output).splitlines()
        verdict = "".join(lines[-1:]).removeprefix("mirrorflow: ")
        culprit = re.match(r"The job failed: worker (\d+)", verdict)
        if code == BAD_INPUT and not culprit:
            return ClusterError(verdict + " Here, -n is `workers`." * (" -n" in verdict))
        rank = int(culprit[1]) if culprit else None
        if rank is not None:  # The others' lines would only say that it is gone.
            lines = [line for line in lines if line.startswith((f"[{rank}] ", "mirrorflow: "))]
            if (error := self._raised_on(rank, lines)) is not None:
                return error
        parts = lines[-_LINES_SHOWN:]
        if not code:
            parts.append(f"Worker {missing[0]} exited before the function returned.")
        if self._is_live:  # No worker has printed its own.
            tracebacks = map(self._traceback, ranks if rank is None else [rank, *ranks])
            parts.append(next(filter(None, tracebacks), ""))
        failure = WorkerFailedError(
            "\n".join(["Expected a result from every worker, received this output:", *parts])
        )
        failure.rank = rank
        return failure

    def _raised_on(self, rank: int, lines: list[str]) -> BaseException | None:
        try:
            outcome, content = pickling.load(self._files.error(rank), self._definitions).value
        except Exception:  # It raised none, or one that cannot be made again.
            return None
        if outcome:
            content += f"\n{self._traceback(rank)}" * (outcome == "fail")
            content = getattr(sys.modules["pytest"], outcome).Exception(content)
        error: BaseException = content
        printed = [line for line in lines if line.startswith("[")][-_LINES_IN_NOTE:]
        if self._is_live and printed:
            error.add_note("\n".join([f"The last output of worker {rank}:", *printed]))
        if not outcome:
            error.add_note(self._traceback(rank))
        return error

    def _traceback(self, rank: int) -> str:
        text = _text(self._files.traceback(rank))
        return text and f"Raised on worker {rank}:\n{text}"

    def _stack(self, rank: int) -> str:
        """The innermost call comes first."""
        if not (frames := _text(self._files.stack(rank)).splitlines(keepends=True)[1:]):
            return f"Worker {rank} is not in the function.\n"
        return f"Worker {rank} is at:\n{''.join(frames[:_FRAMES_SHOWN])}"

    def _kill(self) -> None:
        """Waits for the workers too, since the next job may need their GPUs and directories."""
        if self._launcher.poll() is not None:
            return
        children: list[psutil.Process] = []
        with contextlib.suppress(psutil.Error):
            children = psutil.Process(self._launcher.pid).children()
        self._launcher.kill()  # Its workers end with it.
        self._launcher.wait()
        deadline = time.monotonic() + _DYING_SECONDS
        while any(map(_is_alive, children)) and time.monotonic() < deadline:
            time.sleep(0.01)


def _require_no_worker(name: str) -> None:
    """Each worker would start workers of its own, without end."""
    if getattr(sys.modules.get("__main__"), "__file__", None) == str(_WORKER_SCRIPT):
        raise ContextError(
            f"Expected `{name}` outside the workers that it starts, received a call in one. If a "
            'module calls it when it is imported, put that under `if __name__ == "__main__":`.'
        )


def _require_usable(name: str, call: pickling.Call, timeout: float | None) -> None:
    fn, args, kwargs = call
    if not callable(fn) or not isinstance(args, list | tuple):
        raise TypeError(
            f"Expected a function and a tuple of `args`, received {type(fn).__name__} and "
            f"{type(args).__name__}. Write `{name}(fn, 2, args=(x,))`."
        )
    if not (isinstance(kwargs, Mapping) and all(isinstance(key, str) for key in kwargs)):
        raise TypeError(
            f"Expected a dict of names as `kwargs`, received {kwargs!r:.60}. Write "
            f"`{name}(fn, 2, kwargs={{'epochs': 3}})`."
        )
    if not (timeout is None or (isinstance(timeout, numbers.Real) and timeout > 0)):
        raise ValueError(
            f"Expected seconds above 0 as `timeout`, received {timeout!r}. For no limit, pass None."
        )


def _text(path: Path) -> str:
    return path.read_text("utf-8", "replace") if path.exists() else ""


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
