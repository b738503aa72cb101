"""The interface of a reduction algorithm, and the simplest one."""

from collections.abc import Iterable, Sequence
from typing import Any

import tensorflow as tf

from mirrorflow._tf.autograph import unconverted
from mirrorflow._tf.values import ValuesBase
from mirrorflow.collectives import combine, naming
from mirrorflow.core import devices
from mirrorflow.core.options import parse_communication_options, parse_reduce_op
from mirrorflow.core.values import Mirrored, PerReplica


def devices_of(destinations: Any) -> tuple[str, ...]:
    """The devices named by a string, or holding a tensor, variable or distributed value."""
    if isinstance(destinations, str) and destinations:
        return (devices.canonical(destinations),)
    holders = destinations.values if isinstance(destinations, ValuesBase) else [destinations]
    found = []
    for holder in holders:
        if isinstance(holder, tf.SparseTensor | tf.RaggedTensor):
            holder = tf.nest.flatten(holder, expand_composites=True)[0]
        if not (tf.is_tensor(holder) or isinstance(holder, tf.IndexedSlices)):
            raise ValueError(
                "Expected a device name, tensor, variable or distributed value as "
                f"`destinations`, received {destinations!r}. To reach every replica, pass the "
                "per-replica value itself or a mirrored variable."
            )
        found.append(devices.canonical(devices.of(holder) or devices.current()))
    return tuple(found)


def _as_per_replica(value: Any) -> PerReplica:
    parts = value.values if isinstance(value, ValuesBase) else [value]
    return PerReplica([combine.as_operand(part) for part in parts])


@unconverted
class CrossDeviceOps(tf.distribute.CrossDeviceOps):
    """How per-replica values are combined. Valid in cross-replica context.

    A subclass overrides `reduce_implementation`, and `batch_reduce_implementation` if it can
    do better than one value at a time.
    """

    def __init__(self) -> None:
        """TensorFlow's constructor only sets up its own implementation."""

    def reduce(
        self, reduce_op: Any, per_replica_value: Any, destinations: Any, options: Any = None
    ) -> Any:
        """Sums or averages a value's parts, and returns the result on `destinations`."""
        reduce_op, options = parse_reduce_op(reduce_op), parse_communication_options(options)
        with naming.scope(f"{reduce_op.name} reduction"):
            value = _as_per_replica(per_replica_value)
            return self.reduce_implementation(reduce_op, value, destinations, options)

    def batch_reduce(
        self,
        reduce_op: Any,
        value_destination_pairs: Iterable[tuple[Any, Any]],
        options: Any = None,
    ) -> list[Any]:
        """Like `reduce`, for several values that can share transfers."""
        reduce_op, options = parse_reduce_op(reduce_op), parse_communication_options(options)
        with naming.scope(f"{reduce_op.name} reduction"):
            pairs = [(_as_per_replica(value), target) for value, target in value_destination_pairs]
            return self.batch_reduce_implementation(reduce_op, pairs, options)

    def broadcast(self, tensor: Any, destinations: Any) -> Any:
        """Returns a copy of `tensor` on each of the destinations' devices."""
        return self.broadcast_implementation(tensor, destinations)

    def reduce_implementation(
        self, reduce_op: Any, per_replica_value: PerReplica, destinations: Any, options: Any
    ) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define `reduce_implementation`.")

    def batch_reduce_implementation(
        self, reduce_op: Any, value_destination_pairs: Sequence[tuple[Any, Any]], options: Any
    ) -> list[Any]:
        return [
            self.reduce_implementation(reduce_op, value, destinations, options)
            for value, destinations in value_destination_pairs
        ]

    def broadcast_implementation(self, tensor: Any, destinations: Any) -> Any:
        value = combine.as_operand(tensor)
        copies = [combine.copy_to(device, value) for device in devices_of(destinations)]
        return copies[0] if len(copies) == 1 else Mirrored(copies)


@unconverted
class BatchingOps(CrossDeviceOps):
    """For subclasses that define `batch_reduce_implementation` alone."""

    def reduce_implementation(
        self, reduce_op: Any, per_replica_value: PerReplica, destinations: Any, options: Any
    ) -> Any:
        pairs = [(per_replica_value, destinations)]
        return self.batch_reduce_implementation(reduce_op, pairs, options)[0]


@unconverted
class ReductionToOneDevice(CrossDeviceOps):
    """Sums every value on one device, then copies the result to its destinations.

    Args:
      reduce_to_device: where to sum. The default is each value's first destination.
      accumulation_fn: sums a list of tensors. The default is `tf.add_n`.
    """

    def __init__(
        self,
        reduce_to_device: str | None = None,
        accumulation_fn: combine.Accumulator | None = None,
    ) -> None:
        self.reduce_to_device = reduce_to_device
        self.accumulation_fn = accumulation_fn or tf.add_n

    def reduce_implementation(
        self, reduce_op: Any, per_replica_value: PerReplica, destinations: Any, options: Any
    ) -> Any:
        with tf.device(devices_of(self.reduce_to_device or destinations)[0]):
            result = combine.reduce(reduce_op, per_replica_value.values, self.accumulation_fn)
        return self.broadcast(result, destinations)
