"""NCCL's all-reduce between the GPUs of one process.

TensorFlow's op for it checks no sizes, cannot be cancelled, and waits for ever unless every GPU
starts it. So it gets only sums that are sure to match, and they start on all GPUs or on none.
"""

import functools
import math
import sys
import uuid
from collections.abc import Sequence

import tensorflow as tf

from mirrorflow._tf import graphs
from mirrorflow.collectives import fusion
from mirrorflow.collectives.cross_device_ops import CrossDeviceOps
from mirrorflow.collectives.local.all_reduce import BalancedAllReduce, PackedAllReduce, Parts
from mirrorflow.collectives.sequence import CallSequence
from mirrorflow.core import devices as device_names
from mirrorflow.errors import DeviceError

#: Of gradients, here and between workers. It is PyTorch's, and has not been timed.
BUCKET_BYTES = 25 << 20
# TensorFlow keeps int32 tensors in host memory, out of NCCL's reach.
_DTYPES = (tf.float16, tf.float32, tf.float64, tf.int64)


class NcclAllReduce(PackedAllReduce):
    """Sums with NVIDIA's NCCL.

    It copies instead when run eagerly, for dtypes that NCCL lacks, for shapes that are not known
    while tracing, and between logical GPUs of one card.

    Args:
      num_packs: how many packs to fuse the tensors into; 0 sends each alone.
    """

    @functools.cached_property
    def _sequence(self) -> CallSequence:
        return CallSequence()

    def _all_sum(self, packs: Sequence[Parts], devices: Sequence[str]) -> list[Parts]:
        if any(device_names.type_of(device) != "GPU" for device in devices):
            raise DeviceError(
                f"Expected GPUs for `NcclAllReduce`, received {', '.join(devices)}. Leave "
                "`cross_device_ops` out to have it chosen by device type."
            )
        is_possible = _can_order() and device_names.are_separate_cards(devices)
        copied = {i: parts for i, parts in enumerate(packs) if not (is_possible and _suit(parts))}
        totals = BalancedAllReduce()._all_sum([*copied.values()], devices)
        results = dict(zip(copied, totals, strict=True))
        return [results.get(i) or self._sum(parts, devices) for i, parts in enumerate(packs)]

    def _sum(self, parts: Parts, devices: Sequence[str]) -> Parts:
        ready = _join(parts, devices)
        start = functools.partial(_start, parts, devices)
        # If a replica fails before it has its part, no other may be left waiting.
        with graphs.unrecorded(), tf.control_dependencies([ready]):
            # Two calls of one traced function share its key, so they must not overlap.
            sums = start() if graphs.uses_sessions() else self._sequence.in_turn(start)
        results = []
        for total, device in zip(sums, devices, strict=True):
            with tf.device(device), tf.control_dependencies(sums):  # One fetch starts them all.
                results += graphs.with_gradient([total], [ready], list)
        return results


class _InBuckets(NcclAllReduce):
    """Sums go in the order in which they were traced, so that they overlap a backward pass."""

    def _plan(self, columns: Sequence[Parts]) -> list[fusion.Bucket]:
        order, graph = [*range(len(columns))], graphs.current_graph()
        size = sum(fusion.size_in_bytes(parts[0]) for parts in columns)
        if graph is not None and size > BUCKET_BYTES:
            places = {id(t): at for at, op in enumerate(graph.get_operations()) for t in op.outputs}
            order.sort(key=lambda index: places.get(id(columns[index][0]), -1))
        plan = fusion.plan([columns[index] for index in order], BUCKET_BYTES, math.inf)
        return [[order[place] for place in bucket] for bucket in plan]


def _can_order() -> bool:
    """Eager ops run one by one, and nothing orders the function calls in a session's graph."""
    return not (tf.executing_eagerly() or (graphs.uses_sessions() and tf.inside_function()))


def _suit(parts: Parts) -> bool:
    return parts[0].dtype in _DTYPES and all(part.shape.num_elements() for part in parts)


def _join(parts: Parts, devices: Sequence[str]) -> tf.Tensor:
    """An empty tensor that waits for all parts, and that has the gradient of their sum.

    The op's own gradient would start an all-reduce only on the GPUs whose result is used.
    """
    signals = []
    for part, device in zip(parts, devices, strict=True):
        with tf.device(device):
            with tf.control_dependencies([part]):
                # With no static shape, it can take a gradient of any.
                empty = tf.compat.v1.placeholder_with_default(tf.zeros([0], part.dtype), None)
            signals += graphs.with_gradient([empty], [part], list)
    with tf.device(devices[0]):
        return tf.add_n(signals)


def _start(parts: Parts, devices: Sequence[str]) -> Parts:
    key = f"mirrorflow_{uuid.uuid4().hex}"
    sums = []
    for part, device in zip(parts, devices, strict=True):
        with tf.device(device):
            sums.append(
                tf.raw_ops.NcclAllReduce(
                    input=part, reduction="sum", num_devices=len(devices), shared_name=key
                )
            )
    return sums


def default_for(devices: Sequence[str]) -> CrossDeviceOps:
    """NCCL between whole CUDA GPUs on Linux, and balanced copies everywhere else."""
    on_gpus = all(device_names.type_of(device) == "GPU" for device in devices)
    has_nccl = tf.test.is_built_with_cuda() and sys.platform == "linux"
    if on_gpus and has_nccl and device_names.are_separate_cards(devices):
        return _InBuckets()
    return BalancedAllReduce()
