"""Checked collectives on arrays, between the processes of a job."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from mirrorflow._tf import graphs
from mirrorflow.collectives.workers import mismatch, wire
from mirrorflow.collectives.workers.headers import NOTHING, from_json, to_json
from mirrorflow.collectives.workers.requests import Requests
from mirrorflow.collectives.workers.scatters import Scatters
from mirrorflow.collectives.workers.spread_state import Request
from mirrorflow.collectives.workers.sums import packing
from mirrorflow.collectives.workers.sums.series import Series
from mirrorflow.collectives.workers.turns import Call, Turns
from mirrorflow.errors import WorkerError
from mirrorflow.transports.protocol import Array, Patience


class Link:
    def __init__(self, turns: Turns) -> None:
        self.transport, self.watch = turns.transport, turns.watch
        self.rank, self.size = self.transport.rank, self.transport.size
        self._turns, self._requests = turns, Requests(turns)
        self._headers, self.spread_state = self._requests.headers, self._requests.state
        self.scatters = Scatters(turns)

    @property
    def has_failed(self) -> bool:
        return self._turns.has_failed

    def sum(
        self, call: Call, arrays: Sequence[Array], *, compressed: bool = False, most_fused: int = 0
    ) -> list[Array]:
        """The options are those of `Packing`."""
        layout = packing.of_arrays(arrays, compressed, most_fused)
        packs = layout.packed(arrays)
        with self._turns.take(call) as patience:
            rows = self._headers.meet(call, layout.outline, layout.for_header(packs), patience)
            totals = layout.totals_in(rows)
            totals += [self.transport.sum(pack, patience) for pack in packs[len(totals) :]]
        return layout.unpacked(totals)

    def series(self, buckets: Sequence[tuple[list[packing.Kind], bool]], most_fused: int) -> Series:
        return Series(self._turns, self._headers, buckets, most_fused)

    @contextlib.contextmanager
    def agreed(self, call: Call, outline: str) -> Iterator[Patience]:
        """A turn for a collective that checks nothing, once all workers are known to agree."""
        with self._turns.take(call) as patience:
            self._headers.meet(call, outline, NOTHING, patience)
            yield patience

    def gather(self, call: Call, arrays: Sequence[Array]) -> list[list[Array]]:
        """Every worker's arrays, in rank order. Their sizes may differ."""
        outline = "; ".join(f"{wire.name_of(array.dtype)} of rank {array.ndim}" for array in arrays)
        with self._turns.take(call) as patience:
            rows = self._headers.meet(call, outline, wire.encode(arrays), patience)
        return [wire.decode(row, [array.dtype for array in arrays]) for row in rows]

    def reduce_scatter(self, call: Call, flats: Sequence[Any]) -> list[Any]:
        with self._turns.take(call) as patience:
            self._headers.meet(call, wire.outline(flats), NOTHING, patience)
            return [self.transport.reduce_scatter(flat, patience) for flat in flats]

    def gather_alike(self, call: Call, flats: Sequence[Any]) -> list[Any]:
        """A row from each worker. An array must fill whole words, and is not copied for sending."""
        with self._turns.take(call) as patience:
            self._headers.meet(call, wire.outline(flats), NOTHING, patience)
            graphs.release_arrays()  # The last weight but one can then give its buffer.
            return [
                self.transport.gather(flat.view(np.int64), patience).view(flat.dtype)
                for flat in flats
            ]

    def broadcast(self, call: Call, arrays: Sequence[Array], root: int) -> list[Array]:
        own = wire.encode(arrays) if root == self.rank else NOTHING
        with self._turns.take(call) as patience:
            rows = self._headers.meet(
                call, f"{wire.outline(arrays)}, from worker {root}", own, patience, root
            )
        return wire.decode(rows[root], [array.dtype for array in arrays])

    def from_chief(self, call: Call, array: Array) -> Array:
        """The others need not know its type or shape."""
        kind = self.share(call, None if self.rank else tf.as_dtype(array.dtype).name)[0]
        own = NOTHING if self.rank else wire.encode([array])
        with self._turns.take(call) as patience:
            rows = self._headers.meet(call, "", own, patience, 0)
        return wire.decode(rows[0], [np.dtype(tf.as_dtype(kind).as_numpy_dtype)])[0]

    def share(self, call: Call, value: Any) -> list[Any]:
        """Every worker's JSON value, in rank order."""
        with self._turns.take(call) as patience:
            return [*map(from_json, self._headers.meet(call, "", to_json(value), patience))]

    def request(self, call: Call, request: Request, whole: Array | None = None) -> list[Array]:
        with self._turns.take(call) as patience:
            return self._requests.make(request, patience, whole)

    def leave(self) -> bool:
        """Tells any worker that waits for this one. True if all the others are leaving too."""
        if self._turns.is_taken:  # Only a thread that was abandoned can hold it now.
            return False
        try:
            self.share(Call(mismatch.LEAVING), None)
            self.scatters.finish_all(Call(mismatch.LEAVING))
        except WorkerError:
            return False
        self._turns.close("the program has ended")
        return True
