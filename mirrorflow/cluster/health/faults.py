"""What has gone wrong in a job, in the form in which it travels between processes."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from mirrorflow import errors

_LONGEST_LIST = 8
_ERRORS: dict[str, tuple[type[errors.WorkerError], str]] = {
    "died": (errors.WorkerLostError, "Its output, or its host's log, may say why."),
    "silent": (
        errors.WorkerLostError,
        "If such pauses are normal here, raise MIRRORFLOW_HEARTBEAT_TIMEOUT.",
    ),
    "failed": (errors.WorkerFailedError, "Its output says more."),
    "late": (errors.WorkerTimeoutError, "If it is only slow, raise MIRRORFLOW_TIMEOUT."),
    "ended": (errors.WorkerError, "Make the same calls, in the same order, on every worker."),
    "launcher": (errors.WorkerError, "The launcher's output says more."),
}


@dataclasses.dataclass(frozen=True)
class Fault:
    #: A key of `_ERRORS`.
    kind: str
    rank: int | None
    #: A clause that names the worker.
    cause: str
    #: Lines that follow the message, such as a stack.
    detail: str = ""

    @property
    def is_urgent(self) -> bool:
        """A worker that ended in good order matters only to those who wait for it."""
        return self.kind != "ended"

    def outweighs(self, earlier: "Fault | None") -> bool:
        """The first urgent fault is the cause, and later ones follow from it."""
        return earlier is None or self.is_urgent > earlier.is_urgent

    def error(self, waiting_at: str = "") -> errors.WorkerError:
        kind, remedy = _ERRORS[self.kind]
        expected = f"at {waiting_at}" if waiting_at else "to go on"
        message = f"Expected all workers {expected}, but {self.cause.rstrip('.')}. {remedy}"
        error = kind(f"{message}\n{self.detail}".rstrip())
        error.rank = self.rank
        return error

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)


def named(ranks: Sequence[int]) -> str:
    """As in "worker 1, worker 4 and 3 more"."""
    names = [f"worker {rank}" for rank in ranks[:_LONGEST_LIST]]
    names += [f"{len(ranks) - _LONGEST_LIST} more"] * (len(ranks) > _LONGEST_LIST)
    return " and ".join(filter(None, (", ".join(names[:-1]), names[-1])))
