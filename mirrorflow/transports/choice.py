"""Picks a job's transport, starts it, and says which and why."""

import functools
import logging
from typing import Any

import tensorflow as tf

from mirrorflow._tf import collective_runtime
from mirrorflow.cluster import gpu_shares
from mirrorflow.cluster.description import Cluster
from mirrorflow.cluster.meeting import Meeting
from mirrorflow.cluster.mpi import start_up, world
from mirrorflow.cluster.transport_names import VARIABLE, from_environment
from mirrorflow.core.options import CommunicationImplementation
from mirrorflow.errors import ClusterError
from mirrorflow.transports.mpi import MpiTransport
from mirrorflow.transports.protocol import Transport
from mirrorflow.transports.ring import RingTransport

_log = logging.getLogger("mirrorflow")


def choose(meeting: Meeting, implementation: Any) -> tuple[str, str]:
    """The transport's name, and the reason for it as a clause."""
    name, reason = _agreed(meeting, *_asked_for(implementation))
    nccl_obstacle = gpu_shares.nccl_obstacle(meeting.views)
    if name == "auto" and nccl_obstacle is None:
        return "nccl", "the replicas are on GPUs"
    if name == "nccl" and nccl_obstacle is not None:
        raise ClusterError(
            f"Expected GPUs for NCCL, since {reason}, but {nccl_obstacle}. Give each worker its "
            "own, or choose auto."
        )
    if name in ("ring", "nccl"):
        return name, reason
    obstacle = start_up.obstacle(meeting, insist=name == "mpi")
    if not obstacle:
        return "mpi", reason if name == "mpi" else "it is available, and the fastest without NCCL"
    if name == "mpi":
        raise _without_mpi(obstacle)
    return "ring", f"MPI is not available: {obstacle}"


def require_possible(cluster: Cluster, implementation: Any, *, on_gpus: bool) -> None:
    """Refuses what it can without the other workers, for whom `choose` may wait."""
    name, reason = _asked_for(implementation)
    if name == "mpi" and (known := world.known_obstacle(cluster.size)):
        raise _without_mpi(known)
    if name == "nccl" and not on_gpus:
        raise ClusterError(
            f"Expected GPUs for NCCL, since {reason}, but TensorFlow sees none. Check the driver "
            "and CUDA_VISIBLE_DEVICES, or choose auto."
        )


def _asked_for(implementation: Any) -> tuple[str, str]:
    if implementation == CommunicationImplementation.AUTO:
        return from_environment(), f"{VARIABLE} asks for it"
    return implementation.name.lower(), "`CommunicationOptions` asks for it"


@functools.cache  # Later strategies check each other on the transport, where requests are answered.
def _agreed(meeting: Meeting, name: str, reason: str) -> tuple[str, str]:
    """Workers that ask for none follow the others."""
    names = meeting.share(name)
    asked = {one: names.index(one) for one in names if one != "auto"}
    if len(asked) > 1:
        received = " and ".join(f"{one} on worker {rank}" for one, rank in asked.items())
        raise ClusterError(
            f"Expected one transport on all workers, received {received}. Set {VARIABLE} and "
            "`CommunicationOptions` alike on every host."
        )
    if name == "auto" and asked:
        ((name, rank),) = asked.items()
        return name, f"worker {rank} asks for it"
    return name, reason


def _without_mpi(obstacle: str) -> ClusterError:
    return ClusterError(
        f"Expected MPI, which {VARIABLE} asks for, but {obstacle}. Mend that, or choose auto."
    )


def engine_of(name: str) -> str:
    """NCCL runs on the ring's server, of which a process can have only one."""
    return "ring" if name == "nccl" else name


def start(meeting: Meeting, name: str, reason: str) -> Transport:
    """Logs at WARNING, which Python shows without any set-up."""
    cluster = meeting.cluster
    if cluster.rank == 0:
        _log.warning("mirrorflow: %d workers use the %s transport; %s.", cluster.size, name, reason)
    if name == "mpi":
        return MpiTransport(cluster.rank, shares_memory=meeting.shares_memory)
    serves_graphs = name == "nccl" and collective_runtime.can_serve_graphs()
    if name == "nccl" and not serves_graphs and tf.executing_eagerly():
        _log.warning(
            "mirrorflow: Worker %d has used TensorFlow before its strategy, so Python must hand "
            "each tensor to NCCL, and wait for the GPU to do so. Make the strategy first.",
            cluster.rank,
        )
    with meeting.guard().starting_tensorflow(cluster.addresses[cluster.rank].port):
        transport = RingTransport(cluster, serves_graphs=serves_graphs)
    meeting.share(None)  # gRPC would wait a second before it calls a late server again.
    return transport
