"""What the workers of a job learn of each other before any transport starts."""

import contextlib
import hashlib
import os
import socket
from pathlib import Path
from typing import Any

from mirrorflow.cluster import gpu_shares
from mirrorflow.cluster.access import interfaces
from mirrorflow.cluster.access.guard import Guard
from mirrorflow.cluster.access.hosts import JobHosts
from mirrorflow.cluster.description import Cluster
from mirrorflow.cluster.health.watch import Watch
from mirrorflow.cluster.mpi import world

CREATION = "the creation of a strategy"


class Meeting:
    """One for each cluster that the process is in."""

    def __init__(self, cluster: Cluster, silence: float) -> None:
        self.cluster = cluster
        self._own_view, self._hosts = gpu_shares.own_view(cluster), JobHosts()
        self.watch = Watch(cluster.addresses, cluster.rank, silence)
        self._timeout = 0.0
        self.views: list[gpu_shares.View] = []
        #: For each rank, a number that is equal for workers that can share memory.
        self.machines: list[int] = []

    def wait_for_all(self, timeout: float) -> None:
        """`timeout` also holds for the later waits."""
        self._timeout = timeout
        self._hosts.add(self.watch.join(CREATION, timeout))
        if not self.views:
            own = self._own_view, _machine(), interfaces.own_addresses()
            views, machines, addresses = zip(*self.share(own), strict=True)
            self._hosts.add({address for of_worker in addresses for address in of_worker})
            self._hosts.look_up()
            numbers = {machine: number for number, machine in enumerate(dict.fromkeys(machines))}
            self.machines = [numbers[machine] for machine in machines]
            self.views = [gpu_shares.View(*view) for view in views]
        self.guard_mpi()

    @property
    def shares_memory(self) -> bool:
        return len({*self.machines}) == 1

    def share(self, value: Any) -> list[Any]:
        """Every worker's JSON value, in rank order."""
        return self.watch.share(CREATION, value, self._timeout)

    def waiting(self) -> contextlib.AbstractContextManager[Any]:
        return self.watch.waiting(CREATION, self._timeout)

    def guard(self) -> Guard:
        is_local = all(address.is_loopback for address in self.cluster.addresses)
        return Guard(self._hosts, f"worker {self.cluster.rank}", loopback_only=is_local)

    def guard_mpi(self) -> None:
        """Once every worker has started it, and so has made all of its connections."""
        owner = f"MPI in worker {self.cluster.rank}"
        while world.unguarded:
            Guard(self._hosts, owner, loopback_only=True).protect(world.unguarded.pop())


def _machine() -> str:
    """Containers of one host have the same kernel, but their own memory files and networks."""
    marks: list[object] = [socket.gethostname()]
    with contextlib.suppress(OSError):
        marks.append(Path("/proc/sys/kernel/random/boot_id").read_text())
        marks += [os.readlink(f"/proc/self/ns/{kind}") for kind in ("net", "ipc", "pid")]
        marks += [os.stat("/dev/shm").st_dev, os.getuid()]
    return hashlib.blake2b(repr(marks).encode(), digest_size=8).hexdigest()
