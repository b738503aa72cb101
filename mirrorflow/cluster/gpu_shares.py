"""Divides GPUs among the workers that see the same ones, whatever has started them.

A local rank alone would not do. `srun --gres=gpu:4` gives all tasks one list of four GPUs, and
`srun --gpus-per-task=4` may give each task its own four under the same numbers.
"""

import collections
import functools
import hashlib
import logging
import os
from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from mirrorflow.cluster import gpus
from mirrorflow.cluster.description import Cluster
from mirrorflow.errors import ClusterError

_GROWTH = "TF_FORCE_GPU_ALLOW_GROWTH"
_log = logging.getLogger("mirrorflow")


class View(NamedTuple):
    """The GPUs that a worker sees before it takes its share."""

    #: Equal for workers that see the same GPUs.
    digest: str
    #: Among TensorFlow's physical GPUs.
    indexes: Sequence[int]
    #: Whether the worker can do without a GPU of its own. By default it takes all the memory.
    may_share: bool


def own_view(cluster: Cluster) -> View:
    """It does not start TensorFlow's runtime, which would open every GPU."""
    physical, visible = tf.config.list_physical_devices("GPU"), tf.config.get_visible_devices("GPU")
    if not visible:
        return View("", [], False)
    indexes, chosen = [physical.index(gpu) for gpu in visible], gpus.chosen()
    if chosen is not None and len(chosen) < len(physical):  # It was set after CUDA had read it.
        chosen = None
    names = [str(index) for index in range(len(physical))] if chosen is None else chosen
    listing = gpus.listed()
    seen = listing or _owner(cluster, len(physical)), [names[index] for index in indexes]
    is_limited = os.environ.get(_GROWTH) == "true" or any(
        tf.config.get_logical_device_configuration(gpu)
        or tf.config.experimental.get_memory_growth(gpu)
        for gpu in visible
    )
    digest = hashlib.blake2b(repr(seen).encode(), digest_size=8).hexdigest()
    # Only UUIDs could show that a scheduler has not given each worker its own GPU 0.
    may_be_own = not listing and chosen is not None and len(chosen) == 1
    return View(digest, indexes, is_limited or may_be_own)


def _owner(cluster: Cluster, count: int) -> object:
    """Whose numbering of the GPUs this process uses, where the driver lists no UUIDs."""
    if os.environ.get("SLURM_GPUS_PER_TASK", "").rpartition(":")[2].strip() == str(count):
        return cluster.rank
    return cluster.addresses[cluster.rank].host


def take_share(views: Sequence[View], rank: int) -> None:
    """Hides the other workers' GPUs from TensorFlow. `views` are all workers', in rank order."""
    for ranks in _crowded(views):
        if not all(views[other].may_share for other in ranks):
            raise ClusterError(
                f"Expected a GPU for each of the {len(ranks)} workers on the host of worker "
                f"{ranks[0]}, found {len(views[ranks[0]].indexes)}. Start fewer workers there, set "
                f"{gpus.VISIBLE} to nothing to train on CPUs, or set {_GROWTH}=true to share GPUs."
            )
    indexes = views[rank].indexes
    alike = [other for other, view in enumerate(views) if view.digest == views[rank].digest]
    if not indexes or len(alike) == 1:
        return
    notes: list[str] = []
    if len(alike) <= len(indexes):
        own = gpus.equal_shares(indexes, len(alike), notes.append)[alike.index(rank)]
    else:
        own = [indexes[alike.index(rank) % len(indexes)]]
        notes.append(f"{len(alike)} workers share {len(indexes)} GPU(s), so NCCL is not used.")
    physical = tf.config.list_physical_devices("GPU")
    try:
        tf.config.set_visible_devices([physical[index] for index in own], "GPU")
    except RuntimeError:
        raise ClusterError(
            f"Expected to divide {len(indexes)} GPUs among the {len(alike)} workers of this host, "
            f"but TensorFlow has already opened all of them in worker {rank}. Make the strategy "
            f"before any tensor, dataset or model, or give each worker its own {gpus.VISIBLE}."
        ) from None
    if notes and rank == alike[0]:
        _say_once(*notes)


@functools.cache
def _say_once(note: str) -> None:
    _log.warning("mirrorflow: %s", note)


def nccl_obstacle(views: Sequence[View]) -> str | None:
    """Why the job cannot use NCCL, as a clause. It takes a GPU of its own from each worker."""
    if without := [rank for rank, view in enumerate(views) if not view.indexes]:
        return f"worker {without[0]} has no GPU"
    if crowded := _crowded(views):
        return f"worker {crowded[0][0]} shares its GPU"
    return None


def _crowded(views: Sequence[View]) -> list[list[int]]:
    """The groups of workers that see the same GPUs, and fewer than one for each."""
    groups = collections.defaultdict(list)
    for rank, view in enumerate(views):
        groups[view.digest].append(rank)
    return [ranks for ranks in groups.values() if 0 < len(views[ranks[0]].indexes) < len(ranks)]
