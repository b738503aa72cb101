"""Collectives through `mpi4py`. Only its buffer interface is used, which never unpickles."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mirrorflow.cluster.mpi import world
from mirrorflow.transports.buffers import Buffers
from mirrorflow.transports.progress import Progress, Stages
from mirrorflow.transports.protocol import COMPRESSED, Array, Finish, Patience

#: In bytes.
LARGEST_MESSAGE = 1 << 30
#: From this many bytes for each worker, our own sum is faster than MPICH's, which copies.
_SMALLEST_CHUNK = 64 << 10
#: In seconds. The headers that begin a step would otherwise queue behind the next one's input.
_SCATTER_DELAY = 0.002
#: Every MPI has this many.
_TAGS = 1 << 15


class MpiTransport:
    """Implements `Transport`. MPI must have started."""

    def __init__(self, rank: int, *, shares_memory: bool) -> None:
        # Our own communicator, in the cluster's order, leaves the world to the program.
        self._communicator = world.module().COMM_WORLD.Split(0, rank)
        self._for_scatters = self._communicator.Dup()  # They overlap the other calls.
        self.rank: int = self._communicator.rank
        self.size: int = self._communicator.size
        self._buffers, self._sums = Buffers(), Progress()
        # In shared memory a receiver copies a message when it needs it, with no help.
        self._scatters = Progress(has_thread=not shares_memory)
        self._scatter_delay = 0.0 if shares_memory or self.rank else _SCATTER_DELAY
        # Sums that are on their way together may reach their second stage in any order.
        self._tags = itertools.cycle(range(2, _TAGS, 2))
        #: Starting from the next one, so that not all call on the same worker first.
        self._others = [(self.rank + step) % self.size for step in range(1, self.size)]

    def gather(self, words: Array, patience: Patience) -> Array:
        if words.nbytes < _SMALLEST_CHUNK and self.size * words.nbytes <= LARGEST_MESSAGE:
            table = np.empty((self.size, len(words)), np.int64)
            requests = [self._communicator.Iallgather(words, table)]
        else:
            table = self._buffers.take(self.size * len(words), np.int64).reshape(self.size, -1)
            table[self.rank] = words
            requests = self._swap([words] * self.size, [table[rank] for rank in self._others])
        world.wait(requests, (words, table), patience)
        return table

    def broadcast(self, words: Array, root: int, patience: Patience) -> Array:
        buffer = words if root == self.rank else np.empty(len(words), np.int64)
        world.wait(_begin(self._communicator.Ibcast, buffer, root), buffer, patience)
        return buffer

    def sum(self, values: Array, patience: Patience) -> Array:
        return _run(self._summing(values, 0), patience)

    def start_sum(self, values: Array) -> Finish:
        return self._sums.start(self._summing(values, next(self._tags)), values.nbytes)

    def reduce_scatter(self, values: Array, patience: Patience) -> Array:
        total = self._buffers.take(len(values) // self.size, values.dtype)
        return _run(self._summing_own_chunk(values, total, 0), patience)

    def start_scatter(self, messages: Sequence[Array] | None, size: int) -> Finish:
        return self._scatters.start(self._scattering(messages, size), size, self._scatter_delay)

    def _scattering(self, messages: Sequence[Array] | None, size: int) -> Stages:
        link = self._for_scatters
        if messages is not None:
            yield [one for to in self._others for one in _begin(link.Isend, messages[to], to)]
            return messages[0]
        own = self._buffers.take(size, np.uint8)
        yield _begin(link.Irecv, own, 0)
        return own

    def _summing(self, values: Array, tag: int) -> Stages:
        """Of a large array, each worker sums one chunk, and sends the result to all."""
        total = self._buffers.take(len(values), values.dtype)
        if values.nbytes < _SMALLEST_CHUNK * self.size and values.dtype not in COMPRESSED.values():
            yield [self._communicator.Iallreduce(values, total)]
            return total
        results = self._chunks(total)
        mine = yield from self._summing_own_chunk(values, results[self.rank], tag)
        yield self._swap([mine] * self.size, [results[rank] for rank in self._others], tag + 1)
        return total

    def _summing_own_chunk(self, values: Array, mine: Array, tag: int) -> Stages:
        own = self._chunks(values)
        terms = [mine, *(self._buffers.take(len(mine), mine.dtype) for _ in self._others[1:])]
        yield self._swap(own, terms, tag)
        terms.append(own[self.rank])
        with np.errstate(all="ignore"):  # As in TensorFlow, an overflow is a result.
            if values.dtype in COMPRESSED.values():
                mine[:] = sum(term.astype(np.float32) for term in terms)
            else:
                for term in terms[1:]:
                    mine += term
        return mine

    def _chunks(self, array: Array) -> list[Array]:
        bounds = [len(array) * rank // self.size for rank in range(self.size + 1)]
        return [array[start:end] for start, end in itertools.pairwise(bounds)]

    def _swap(self, by_rank: list[Array], incoming: list[Array], tag: int = 0) -> list[Any]:
        """`incoming` has an array for each of the others, in their order."""
        link, requests = self._communicator, []
        for array, rank in zip(incoming, self._others, strict=True):
            requests += _begin(link.Irecv, array, rank, tag)
        for rank in self._others:
            requests += _begin(link.Isend, by_rank[rank], rank, tag)
        return requests


def _run(stages: Stages, patience: Patience) -> Array:
    try:
        while True:
            world.wait(next(stages), stages, patience)
    except StopIteration as end:
        result: Array = end.value
        return result


def _begin(start: Callable[..., Any], array: Array, *to: int) -> list[Any]:
    """One request for each piece, since MPI counts in 32 bits. Pieces arrive in order."""
    whole, most = array.view(np.uint8), LARGEST_MESSAGE
    return [start(whole[at : at + most], *to) for at in range(0, len(whole), most)]
