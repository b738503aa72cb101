"""Runs a function on the real workers of a job that the launcher starts."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from mirrorflow.spawning.job import Job
from mirrorflow.spawning.pickling import Call

T = TypeVar("T")


def run_on_workers(
    fn: Callable[..., T],
    workers: int = 2,
    *,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    timeout: float | None = 300,
) -> list[T]:
    """Calls `fn(*args, **kwargs)` in each of `workers` new processes of one job on this machine.

    `fn` makes its own `MultiWorkerMirroredStrategy`. It, its arguments and its result are pickled
    through a private directory. Valid anywhere but in its workers, which share no context with
    the caller.

    Returns:
      Each worker's result, in rank order. Their output is printed.

    Raises:
      Exception: the one that the first worker to fail raised, with its traceback as a note.
      mirrorflow.errors.WorkerFailedError: a worker was killed, or exited.
      mirrorflow.errors.WorkerTimeoutError: after `timeout` seconds, with each worker's stack.
    """
    call = Call(fn, args, {} if kwargs is None else kwargs)
    with Job("run_on_workers", call, workers, timeout, is_live=False) as job:
        job.prepare()
        job.start()
        try:
            job.wait()
        finally:
            print(job.output, end="")
        if (failure := job.failure()) is not None:
            raise failure
        return [job.result(rank) for rank in range(job.workers)]
