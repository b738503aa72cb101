"""Serves PMI-1, the text protocol by which the processes of an MPICH job find each other.

A request is one line of `name=value` fields, and gets one such line back. Workers put their
addresses in a key-value store, meet at a barrier, and get the others'. No tensor passes here.
"""

import asyncio
import contextlib
import itertools
import socket
from collections.abc import Callable

from mirrorflow.launch.plan import Plan


class PmiServer:
    """The part of a job's store that serves one node's workers.

    Args:
        on_wait: A worker has started MPI or entered a barrier, and so waits for the others.
        on_barrier: All of this node's workers wait. Every node must `merge` the argument.
        on_abort: A rank called `MPI_Abort` with a code.
    """

    def __init__(
        self,
        plan: Plan,
        node_rank: int,
        on_wait: Callable[[], None],
        on_barrier: Callable[[dict[str, str]], None],
        on_abort: Callable[[int, int], None],
    ) -> None:
        self._plan = plan
        self._local_workers = len(plan.ranks(node_rank))
        self._on_wait, self._on_barrier, self._on_abort = on_wait, on_barrier, on_abort
        self._store = {"PMI_process_mapping": process_mapping([len(n.ports) for n in plan.nodes])}
        self._unshared: dict[str, str] = {}
        self._waiting: list[asyncio.StreamWriter] = []
        self._nodes_at_barrier = 0
        self.started: set[int] = set()
        self.finalized: set[int] = set()

    @property
    def has_waiters(self) -> bool:
        return bool(self._waiting)

    async def serve(self, rank: int, connection: socket.socket) -> None:
        reader, writer = await asyncio.open_connection(sock=connection)
        # A worker that dies is reported by its exit. ValueError is a line without an end.
        with contextlib.closing(writer), contextlib.suppress(OSError, ValueError):
            while line := await reader.readline():
                request = _fields(line.decode("latin-1"))
                if request.get("cmd") == "barrier_in":
                    self._enter_barrier(writer)
                elif request.get("cmd") == "abort":
                    self._on_abort(rank, int(request.get("exitcode", 1)))
                elif reply := self._answer(rank, request):
                    writer.write(f"cmd={reply}\n".encode("latin-1"))
                    await writer.drain()

    def merge(self, entries: dict[str, str]) -> None:
        """Takes one node's new entries, and opens the barrier after the last node's."""
        self._store |= entries
        self._nodes_at_barrier += 1
        if self._nodes_at_barrier == len(self._plan.nodes):
            released, self._waiting, self._nodes_at_barrier = self._waiting, [], 0
            for writer in released:
                writer.write(b"cmd=barrier_out rc=0\n")

    def _enter_barrier(self, writer: asyncio.StreamWriter) -> None:
        self._waiting.append(writer)
        self._on_wait()
        if len(self._waiting) == self._local_workers:
            entries, self._unshared = self._unshared, {}
            self._on_barrier(entries)

    def _answer(self, rank: int, request: dict[str, str]) -> str | None:
        match request:
            case {"cmd": "init"}:
                self.started.add(rank)
                self._on_wait()
                code = 0 if request.get("pmi_version") == "1" else -1
                return f"response_to_init rc={code} pmi_version=1 pmi_subversion=1"
            case {"cmd": "get_maxes"}:
                return "maxes rc=0 kvsname_max=256 keylen_max=64 vallen_max=1024"
            case {"cmd": "get_appnum"}:
                return "appnum rc=0 appnum=0"
            case {"cmd": "get_universe_size"}:
                return f"universe_size rc=0 size={self._plan.size}"
            case {"cmd": "get_my_kvsname"}:
                return f"my_kvsname rc=0 kvsname={self._plan.name}"
            case {"cmd": "put", "key": key, "value": value}:
                self._store[key] = self._unshared[key] = value
                return "put_result rc=0"
            case {"cmd": "get", "key": key} if key in self._store:
                return f"get_result rc=0 value={self._store[key]}"
            case {"cmd": "get"}:
                return "get_result rc=-1 msg=key_not_found"
            case {"cmd": "finalize"}:
                self.finalized.add(rank)
                return "finalize_ack rc=0"
            case {"cmd": command}:
                return f"{command.removesuffix('_name')}_result rc=-1 msg=not_supported"
            case {"mcmd": command}:
                return f"{command}_result rc=-1 msg=not_supported"
        return None


def _fields(line: str) -> dict[str, str]:
    # A value comes last, and may hold spaces.
    head, has_value, value = line.rstrip("\n").partition(" value=")
    fields = dict(field.partition("=")[::2] for field in head.split())
    return fields | {"value": value} if has_value else fields


def process_mapping(workers_per_node: list[int]) -> str:
    """Which ranks share a host, as blocks of (first node, nodes, workers on each)."""
    blocks, first = [], 0
    for workers, run in itertools.groupby(workers_per_node):
        nodes = len(list(run))
        blocks.append(f"({first},{nodes},{workers})")
        first += nodes
    return f"(vector,{','.join(blocks)})"
