"""Several sums under one header, each of which starts when its arrays are ready and does not wait.

After the header nothing checks what arrives, so every worker must send all that it has announced.
One whose step has failed sends zeros at its next collective, and says so in the last sum.
"""

import functools
import itertools
import weakref
from collections.abc import Sequence

import numpy as np

from mirrorflow._tf import graphs
from mirrorflow.collectives.workers.headers import NOTHING, Headers
from mirrorflow.collectives.workers.sums.packing import Kind, Packing
from mirrorflow.collectives.workers.turns import Call, Turns
from mirrorflow.errors import ReplicaMismatchError
from mirrorflow.transports import buffers
from mirrorflow.transports.protocol import Array, Finish, Patience


class Series:
    """Runs once for each `begin`, which `send` for each bucket and then `receive` must follow.

    Args:
      buckets: the kinds of each one's arrays, and whether those are compressed.
    """

    def __init__(
        self,
        turns: Turns,
        headers: Headers,
        buckets: Sequence[tuple[Sequence[Kind], bool]],
        most_fused: int,
    ) -> None:
        self._turns, self._headers, self._transport = turns, headers, turns.transport
        *earlier, (kinds, compressed) = buckets
        failures = Kind(np.dtype(np.float32), (self._transport.size,))
        self._packings = [
            Packing(*bucket, most_fused) for bucket in (*earlier, ([*kinds, failures], compressed))
        ]
        self._outline = "; ".join(packing.outline for packing in self._packings)
        self._started: list[list[Finish]] = []

    def begin(self, call: Call) -> Array:
        """The step counts as running for as long as a tensor holds the result."""
        with self._turns.take(call) as patience:
            self._headers.meet(call, self._outline, NOTHING, patience)
            ticket = buffers.aligned(1, np.bool_)
            self._ticket, self._call = weakref.ref(ticket.base), call
            self._started, self._turns.unfinished = [], self
        return ticket

    def send(self, arrays: Sequence[Array]) -> None:
        with self._turns.take(self._call, self):
            self._start(arrays, has_failed=False)

    def receive(self) -> list[Array]:
        """The sums of all buckets' arrays."""
        with self._turns.take(self._call, self) as patience:
            *totals, failures = self._totals(patience)
        if failures.any():
            raise ReplicaMismatchError(
                f"Expected every worker's part of {self._call}, but the step of worker "
                f"{failures.argmax()} failed before it had sent all, and its program went on. Its "
                "output may say why. Skip a failed step on every worker, or on none."
            )
        return totals

    def at_once(self, call: Call, arrays: Sequence[Array]) -> list[Array]:
        ticket, remaining = self.begin(call), iter(arrays)
        try:
            for packing in self._packings:
                self.send([*itertools.islice(remaining, len(packing.kinds))])
            return self.receive()
        finally:
            del ticket  # A traceback would keep it.

    def is_running(self) -> bool:
        graphs.release_arrays()
        return self._ticket() is not None

    def complete(self, patience: Patience) -> None:
        while len(self._started) < len(self._packings):
            kinds = self._packings[len(self._started)].kinds
            own = kinds[:-1] if self._is_at_last else kinds
            self._start([np.zeros(shape, dtype) for dtype, shape in own], has_failed=True)
        self._totals(patience)

    @property
    def _is_at_last(self) -> bool:
        return len(self._started) == len(self._packings) - 1

    def _start(self, arrays: Sequence[Array], *, has_failed: bool) -> None:
        if self._is_at_last:
            failures = np.zeros(self._transport.size, np.float32)
            failures[self._transport.rank] = has_failed
            arrays = [*arrays, failures]
        packs = self._packings[len(self._started)].packed(arrays)
        start = self._transport.start_sum
        self._started.append([start(p) if len(p) else functools.partial(_same, p) for p in packs])

    def _totals(self, patience: Patience) -> list[Array]:
        started, self._started, self._turns.unfinished = self._started, [], None
        return [
            total
            for packing, finishes in zip(self._packings, started, strict=True)
            for total in packing.unpacked([self._turns.wait(one, patience) for one in finishes])
        ]


def _same(empty: Array, _: Patience) -> Array:
    return empty
