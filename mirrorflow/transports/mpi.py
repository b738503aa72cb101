"""Collectives through `mpi4py`. Only its buffer interface is used, which never unpickles."""

import os
import time
from typing import Any

import numpy as np

from mirrorflow.cluster import mpi_world
from mirrorflow.errors import WorkerError
from mirrorflow.transports.protocol import Array, Patience, aligned

# A wait polls at full speed for this long, and then sleeps for a small part of its length.
_BUSY_SECONDS = 0.02
_LONGEST_SLEEP_SECONDS = 0.002


class MpiTransport:
    """Implements `Transport`. Blocking calls would spin, and see neither Ctrl-C nor a timeout."""

    name = "mpi"
    sums_on_gpu = False

    def __init__(self, rank: int) -> None:
        self._mpi = mpi_world.module()
        # Our own communicator, in the cluster's order, leaves the world to the program.
        self._communicator = mpi_world.world().Split(0, rank)
        self.rank: int = self._communicator.rank
        self.size: int = self._communicator.size
        self._unfinished: list[Any] = []

    def gather(self, words: Array, patience: Patience) -> Array:
        table = np.empty((self.size, len(words)), np.int64)
        self._wait(self._communicator.Iallgather(words, table), (words, table), patience)
        return table

    def broadcast(self, words: Array, root: int, patience: Patience) -> Array:
        buffer = words if root == self.rank else aligned(len(words), np.int64)
        self._wait(self._communicator.Ibcast(buffer, root), buffer, patience)
        return buffer

    def sum(self, values: Array, patience: Patience) -> Array:
        total = aligned(len(values), values.dtype)
        self._wait(self._communicator.Iallreduce(values, total), (values, total), patience)
        return total

    def _wait(self, request: Any, buffers: Any, patience: Patience) -> None:
        # MPI may still write to the buffers of a wait that was given up.
        self._unfinished.append(buffers)
        start = time.monotonic()
        try:
            while not request.Test():
                waited = time.monotonic() - start
                if waited < _BUSY_SECONDS:
                    os.sched_yield()
                else:
                    patience()
                    time.sleep(min(waited / 200, _LONGEST_SLEEP_SECONDS))
        except self._mpi.Exception as error:
            raise WorkerError(
                f"Expected to reach all {self.size} workers, but MPI failed: {error}. The output "
                "of the other workers may say why."
            ) from None
        self._unfinished.pop()
