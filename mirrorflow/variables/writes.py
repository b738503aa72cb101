"""A write to a variable as a value, so that a policy can aggregate, split or repeat it."""

import dataclasses
import enum
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from mirrorflow._tf.values import ValuesBase
from mirrorflow.collectives import combine
from mirrorflow.core.options import ReduceOp
from mirrorflow.core.protocols import Peers

Aggregation: Any = tf.VariableAggregation


class Effect(enum.Enum):
    SET = enum.auto()
    SHIFT = enum.auto()
    SCALE = enum.auto()
    MIN = enum.auto()
    MAX = enum.auto()


@dataclasses.dataclass(frozen=True)
class Write:
    """`apply(component, operand)` makes the write.

    The operand of a scatter is a `tf.IndexedSlices`; with `nd`, its indices are coordinates.
    """

    effect: Effect
    operand: Any
    apply: Callable[[tf.Variable, Any], Any]
    nd: bool = False
    #: Whether the operand is the variable's whole new value.
    replaces: bool = False

    @property
    def is_sparse(self) -> bool:
        return isinstance(self.operand, tf.IndexedSlices)

    def to(self, component: tf.Variable) -> Any:
        return self.apply(component, self.operand)

    def using(self, operand: Any) -> "Write":
        return dataclasses.replace(self, operand=operand)

    def using_values(self, values: tf.Tensor) -> "Write":
        return self.using(
            tf.IndexedSlices(values, self.operand.indices) if self.is_sparse else values
        )

    @property
    def values(self) -> Any:
        return self.operand.values if self.is_sparse else self.operand

    @property
    def coordinates(self) -> tf.Tensor:
        """The indices of a flattened scatter, as `tf.gather_nd` takes them."""
        return self.operand.indices if self.nd else self.operand.indices[:, None]

    def evaluated(self, dtype: tf.DType) -> "Write":
        """Converts the operand now, so that all components receive the same tensor."""
        if isinstance(self.operand, ValuesBase) and not isinstance(self.operand, tf.Variable):
            return self
        return self.using_values(tf.convert_to_tensor(self.values, dtype))

    def flattened(self, variable: tf.Variable) -> "Write":
        """Converts the operand, giving a scatter one index and one row for each update."""
        values = tf.convert_to_tensor(self.values, variable.dtype)
        if not self.is_sparse:
            return self.using(values)
        indices = tf.cast(tf.convert_to_tensor(self.operand.indices), tf.int64)
        depth = indices.shape[-1] if self.nd else 1
        indices = tf.reshape(indices, [-1, depth] if self.nd else [-1])
        row = variable.shape[depth:]
        row = row.as_list() if row.is_fully_defined() else tf.shape(variable.values[0])[depth:]
        shape = tf.concat([tf.shape(indices)[:1], row], 0)
        values = tf.fill(shape, values) if values.shape.rank == 0 else tf.reshape(values, shape)
        return self.using(tf.IndexedSlices(values, indices))


def aggregate(write: Write, variable: tf.Variable, peers: Peers) -> Write:
    """Combines the write that each replica is making into the one that all of them apply."""
    write = write.flattened(variable)
    aggregation = variable.aggregation
    if aggregation == Aggregation.ONLY_FIRST_REPLICA:
        parts = [write.values, write.operand.indices] if write.is_sparse else [write.values]
        first = [column[0] for column in peers.collect(parts)]
        return write.using(tf.IndexedSlices(*first) if write.is_sparse else first[0])
    reduce_op = ReduceOp.from_variable_aggregation(aggregation)
    if not write.is_sparse:
        return write.using(peers.reduce(reduce_op, [write.operand])[0])
    slices = all_slices(write, peers)
    if write.effect is Effect.SET:
        return write.using(_combine_rows(slices, reduce_op))
    if write.effect in (Effect.MIN, Effect.MAX):  # The slices' extreme is the aggregate.
        return write.using(slices)
    return write.using(combine.finish(reduce_op, slices, peers.size))


def all_slices(write: Write, peers: Peers) -> tf.IndexedSlices:
    """Those of every replica's flattened scatter, in replica order."""
    if not write.nd:
        return peers.reduce(ReduceOp.SUM, [write.operand])[0]
    # A reduction takes no coordinates as indices.
    values, indices = peers.collect([write.values, write.operand.indices])
    return tf.IndexedSlices(tf.concat(values, 0), tf.concat(indices, 0))


def _combine_rows(slices: tf.IndexedSlices, reduce_op: Any) -> tf.IndexedSlices:
    """Each row is set to the sum or mean of the values given for it."""
    indices, group = tf.raw_ops.UniqueV2(x=slices.indices, axis=[0])
    count = tf.shape(indices)[0]
    values = tf.math.unsorted_segment_sum(slices.values, group, count)
    if reduce_op == ReduceOp.MEAN:
        values /= tf.math.unsorted_segment_sum(tf.ones_like(slices.values), group, count)
    return tf.IndexedSlices(values, indices)


def split_sum(value: tf.Tensor, count: int) -> list[tf.Tensor]:
    """Near-equal parts whose sum is exactly `value`."""
    if count == 1:
        return [value]
    if value.dtype.is_integer:
        share, left_over = value // count, value % count
        return [share + tf.cast(left_over > index, value.dtype) for index in range(count)]
    shares = [value / count] * (count - 1)
    rest = value - combine.total(shares)
    if value.dtype.is_floating:
        rest = tf.where(tf.math.is_finite(value), rest, value)
    return [*shares, rest]
