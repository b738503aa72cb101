"""`spawn`: a job that a notebook or a script starts, watches and can interrupt."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from mirrorflow.errors import WorkerError
from mirrorflow.spawning import gpu_memory
from mirrorflow.spawning.display import Display
from mirrorflow.spawning.job import Job
from mirrorflow.spawning.pickling import Call

T = TypeVar("T")


def spawn(
    fn: Callable[..., T],
    workers: int = 2,
    args: Sequence[Any] = (),
    *,
    kwargs: Mapping[str, Any] | None = None,
    timeout: float | None = None,
) -> T:
    """Calls `fn(*args, **kwargs)` in each of `workers` new processes of one job on this machine.

    `fn` makes its own `MultiWorkerMirroredStrategy`, model and dataset. It is pickled with the
    values that it uses. The chief's output is shown while the job runs. An interrupt raises
    `KeyboardInterrupt` on every worker, so that a `Resume` can save, and a second one kills them.
    Valid anywhere but in a worker of its own; the workers share no context with the caller.

    Returns:
      The chief's result.

    Raises:
      Exception: the one that the first worker to fail raised, with its traceback as a note.
      mirrorflow.errors.WorkerFailedError: a worker was killed, or exited.
      mirrorflow.errors.WorkerTimeoutError: after `timeout` seconds, with each worker's stack.
    """
    call = Call(fn, args, {} if kwargs is None else kwargs)
    with _ended_by_sigterm_later(), Job("spawn", call, workers, timeout, is_live=True) as job:
        files = job.prepare()
        gpu_memory.warn_if_taken()
        display = Display(files, job)
        job.start()
        try:
            job.wait(display.update)
        except KeyboardInterrupt as interrupt:
            has_returned = files.result(0).exists()
            job.send_signal(signal.SIGTERM if isinstance(interrupt, _Terminated) else signal.SIGINT)
            display.say("mirrorflow: Stopping the workers. Interrupt again to kill them.\n")
            job.wait(display.update)
            # A function that catches the interrupt returns its result, as it would here.
            if (failure := job.failure()) is not None or has_returned:
                is_news = not isinstance(failure, KeyboardInterrupt | WorkerError)
                for note in [] if is_news else getattr(failure, "__notes__", [])[-1:]:
                    interrupt.add_note(note)
                raise interrupt.with_traceback(None) from (failure if is_news else None)
        finally:
            display.finish()
        if (failure := job.failure()) is not None:
            raise failure
        with gpu_memory.taken_as_needed():
            result: T = job.result(0)
        return result


class _Terminated(KeyboardInterrupt):
    """This process got SIGTERM."""


@contextlib.contextmanager
def _ended_by_sigterm_later() -> Iterator[None]:
    """The workers would otherwise be killed with this process, before they could save."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    received = []

    def interrupt(number: int, _: Any) -> None:
        received.append(number)
        if len(received) == 1:  # `timeout` and some schedulers signal the process and its group.
            raise _Terminated

    signal.signal(signal.SIGTERM, interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if received:
            signal.raise_signal(signal.SIGTERM)
