"""The arithmetic of a reduction or gather, on the current device."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from mirrorflow.core import devices
from mirrorflow.core.options import ReduceOp
from mirrorflow.errors import ReplicaMismatchError

Accumulator = Callable[[Sequence[tf.Tensor]], tf.Tensor]


def as_operand(value: Any) -> Any:
    """A tensor or composite tensor; variables are read."""
    if isinstance(value, tf.IndexedSlices | tf.SparseTensor | tf.RaggedTensor):
        return value
    if value is None:
        raise ValueError(
            "Expected a tensor to combine across replicas, received None. Leave it out; a "
            "gradient is None when the loss does not depend on the variable."
        )
    return tf.convert_to_tensor(value)


def require_alike(parts: Sequence[Any], *, except_axis: int | None = None) -> None:
    """Checks what is known of the replicas' dtypes and shapes before they are combined."""

    def shape(part: Any) -> tf.TensorShape:
        if isinstance(part, tf.IndexedSlices) or part.shape.rank is None:
            return tf.TensorShape(None)
        sizes = part.shape.as_list()
        if except_axis is not None and -len(sizes) <= except_axis < len(sizes):
            sizes[except_axis] = None
        return tf.TensorShape(sizes)

    first = parts[0]
    for replica, part in enumerate(parts[1:], start=1):
        if part.dtype != first.dtype or not shape(part).is_compatible_with(shape(first)):
            remedy = (
                "To reduce batches of different sizes, pass `axis=0` to `strategy.reduce`."
                if except_axis is None
                else f"Only the size of axis {except_axis} may differ."
            )
            raise ReplicaMismatchError(
                f"Expected the same dtype and shape on every replica, received "
                f"{_describe(first)} on replica 0 and {_describe(part)} on replica {replica}. "
                + remedy
            )


def _describe(part: Any) -> str:
    return f"{part.dtype.name} {getattr(part, 'shape', 'slices')}"


def total(parts: Sequence[Any], accumulate: Accumulator = tf.add_n) -> Any:
    """The sum. It is sparse if every part is."""
    if all(isinstance(part, tf.IndexedSlices) for part in parts):
        values = tf.concat([part.values for part in parts], 0)
        indices = tf.concat([tf.cast(part.indices, parts[0].indices.dtype) for part in parts], 0)
        return tf.IndexedSlices(values, indices, parts[0].dense_shape)
    if isinstance(parts[0], tf.SparseTensor):
        return _fold(tf.sparse.add, parts)
    if isinstance(parts[0], tf.RaggedTensor):
        return _fold(tf.add, parts)
    if parts[0].dtype == tf.bool:
        return _fold(tf.logical_or, parts)
    return accumulate([tf.convert_to_tensor(part) for part in parts])


def require_summable(value: tf.Tensor) -> None:
    if not (value.dtype.is_numeric or value.dtype.is_bool):
        raise TypeError(
            f"Expected numbers to reduce, received dtype {value.dtype.name}. Use `gather` or "
            "`all_gather` to bring such values together."
        )


def _fold(add: Callable[[Any, Any], Any], parts: Sequence[Any]) -> Any:
    result = parts[0]
    for part in parts[1:]:
        result = add(result, part)
    return result


def finish(reduce_op: Any, summed: Any, count: int) -> Any:
    """Turns the sum of `count` parts into the result of `reduce_op`."""
    if reduce_op == ReduceOp.SUM:
        return summed
    if isinstance(summed, tf.IndexedSlices):
        return tf.IndexedSlices(summed.values / count, summed.indices, summed.dense_shape)
    if isinstance(summed, tf.SparseTensor):
        return summed.with_values(summed.values / count)
    return summed / count


def reduce(reduce_op: Any, parts: Sequence[Any], accumulate: Accumulator = tf.add_n) -> Any:
    require_alike(parts)
    return finish(reduce_op, total(parts, accumulate), len(parts))


def parse_axis(axis: Any) -> int:
    known = tf.get_static_value(axis) if tf.is_tensor(axis) else axis
    try:
        return operator.index(known)
    except TypeError:
        raise TypeError(
            f"Expected an integer as `axis`, received {axis!r}. For batches, pass 0."
        ) from None


def require_gatherable(value: Any, axis: int) -> None:
    if isinstance(value, tf.IndexedSlices):
        raise NotImplementedError(
            "Expected tensors to gather, received IndexedSlices. Gather its values and indices, "
            "or reduce it with SUM, which concatenates them."
        )
    rank = value.shape.rank
    if rank is not None and not -rank <= axis < rank:
        raise ValueError(
            f"Expected an `axis` of the value to gather, which has rank {rank}, received {axis}. "
            "To gather scalars, give them an axis with `tf.expand_dims`."
        )


def concatenate(parts: Sequence[Any], axis: int) -> Any:
    require_gatherable(parts[0], axis)
    require_alike(parts, except_axis=axis)
    if isinstance(parts[0], tf.SparseTensor):
        return tf.sparse.concat(axis, list(parts), expand_nonconcat_dims=True)
    return tf.concat(list(parts), axis)


def rebuilt(like: Sequence[Any], tensors: Sequence[tf.Tensor]) -> list[Any]:
    """Values of the same kinds as `like`, whose static sizes hold for one replica only."""
    remaining = iter(tensors)
    values = []
    for value in like:
        parts = [next(remaining) for _ in tf.nest.flatten(value, expand_composites=True)]
        if isinstance(value, tf.SparseTensor):
            values.append(tf.SparseTensor(*parts))
        elif isinstance(value, tf.RaggedTensor):
            values.append(_ragged_of_any_size(value, parts))
        else:
            values.append(tf.nest.pack_sequence_as(value, parts, expand_composites=True))
    return values


def _ragged_of_any_size(like: tf.RaggedTensor, parts: Sequence[tf.Tensor]) -> tf.RaggedTensor:
    spec = tf.RaggedTensorSpec(
        [None] * like.shape.rank, like.dtype, like.ragged_rank, like.row_splits.dtype
    )
    return tf.nest.pack_sequence_as(spec, list(parts), expand_composites=True)


def any_sizes(shape: tf.TensorShape) -> tf.TensorShape:
    return tf.TensorShape(None if shape.rank is None else [None] * shape.rank)


def shaped_like(value: Any, like: Any) -> Any:
    """Gives a dense tensor back the static shape that it lost on its way."""
    if isinstance(value, tf.Tensor):
        value.set_shape(like.shape)
    return value


def copy_to(device: str, value: Any) -> Any:
    with tf.device(device):
        if isinstance(value, tf.Tensor | tf.Variable):
            return tf.identity(value)
        return tf.nest.map_structure(tf.identity, value, expand_composites=True)


def placed(device: str, value: Any) -> Any:
    """`value`, copied only if it is not on `device` yet."""
    return value if devices.of(value) == device else copy_to(device, value)
