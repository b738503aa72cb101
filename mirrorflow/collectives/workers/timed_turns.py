"""The turns of a traced job. Other jobs do not pay for its clock."""

import contextlib
import time
from collections.abc import Iterator

from mirrorflow.cluster.health.watch import Watch
from mirrorflow.collectives.workers import mismatch
from mirrorflow.collectives.workers.turns import Call, Turns, Unfinished
from mirrorflow.core import spans
from mirrorflow.transports.protocol import Array, Finish, Patience, Transport


class TimedTurns(Turns):
    def __init__(self, transport: Transport, watch: Watch, recorder: spans.Recorder) -> None:
        super().__init__(transport, watch)
        self._recorder = recorder
        self._waited = 0.0

    @contextlib.contextmanager
    def take(self, call: Call, part_of: Unfinished | None = None) -> Iterator[Patience]:
        with super().take(call, part_of) as patience:
            start, self._waited = time.time(), 0.0
            try:
                yield patience
            finally:
                if call.purpose != mismatch.LEAVING:
                    times = start, time.time(), self._waited
                    self._recorder.add(spans.Span(spans.COMMUNICATION, call.purpose, *times))

    def wait(self, finish: Finish, patience: Patience) -> Array:
        start = time.time()
        try:
            return super().wait(finish, patience)
        finally:
            self._waited += time.time() - start
