"""Brings per-replica results together on the current device."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from mirrorflow._tf.values import ValuesBase
from mirrorflow.collectives import combine
from mirrorflow.core import context, devices, structure
from mirrorflow.core.options import ReduceOp, parse_reduce_op
from mirrorflow.core.values import PerReplica
from mirrorflow.strategy.member import Team


def reduce(strategy: Any, reduce_op: Any, value: Any, axis: Any) -> Any:
    reduce_op = parse_reduce_op(reduce_op)
    if axis is None:
        return strategy.extended.reduce_to(reduce_op, value, devices.current())
    axes = [combine.parse_axis(one) for one in (axis if np.ndim(axis) else [axis])]
    replicas = min(strategy.num_replicas_in_sync, len(strategy._team.devices))
    structure.require_replicas(value, replicas)

    def over_axes(leaf: Any) -> tf.Tensor:
        parts = [_with_axes(part, axes) for part in structure.parts_of(leaf, replicas)]
        if reduce_op == ReduceOp.SUM:
            return total(parts, lambda part: tf.reduce_sum(part, axes))
        # float16 ends at 65504, which a batch's sum or count soon passes.
        dtype = parts[0].dtype
        wide = tf.float32 if dtype in (tf.float16, tf.bfloat16) else dtype
        summed = total(parts, lambda part: tf.reduce_sum(tf.cast(part, wide), axes))
        mean = summed / tf.cast(total(parts, lambda part: _count(part, axes)), wide)
        return mean if wide == dtype else tf.cast(mean, dtype)

    def total(parts: list[Any], of: Callable[[Any], Any]) -> Any:
        terms = []
        for part in parts:
            with tf.device(devices.of(getattr(part, "flat_values", part)) or None):
                terms.append(of(part))
        return reduce(strategy, ReduceOp.SUM, PerReplica(terms) if terms[1:] else terms[0], None)

    return tf.nest.map_structure(over_axes, value)


def _with_axes(part: Any, axes: list[int]) -> Any:
    """A dense or ragged tensor that has these axes."""
    part = combine.as_operand(part)
    if isinstance(part, tf.SparseTensor):
        part = tf.sparse.to_dense(tf.sparse.reorder(part))
    elif isinstance(part, tf.IndexedSlices):
        part = tf.convert_to_tensor(part)
    rank = part.shape.rank
    if rank is not None and not all(-rank <= axis < rank for axis in axes):
        raise ValueError(
            f"Expected an `axis` of the value to reduce, which has rank {rank}, received {axes}: "
            "out of range. To reduce scalars, pass `axis=None`."
        )
    return part


def _count(part: Any, axes: list[int]) -> Any:
    """How many elements go into each sum over `axes`."""
    if isinstance(part, tf.RaggedTensor):
        return tf.reduce_sum(tf.ones_like(part, tf.int64), axes)
    shape = tf.shape(part, out_type=tf.int64)
    return tf.reduce_prod([shape[axis] for axis in axes])


def gather(team: Team, value: Any, axis: int) -> Any:
    leaves = [_gather_here(leaf, axis) for leaf in tf.nest.flatten(value)]
    if team.workers is not None and not context.frame().alone:
        operands = [*map(combine.as_operand, leaves)]
        for operand in operands:
            combine.require_gatherable(operand, axis)
        columns = team.workers.collect(f"a gather along axis {axis}", operands)
        leaves = [combine.concatenate(column, axis) for column in columns]
    return tf.nest.pack_sequence_as(value, leaves)


def _gather_here(value: Any, axis: int) -> Any:
    if isinstance(value, tf.IndexedSlices):
        combine.require_gatherable(value, axis)
    if not isinstance(value, ValuesBase):
        return value
    with tf.device(devices.current()):
        return combine.concatenate([combine.as_operand(part) for part in value.values], axis)
