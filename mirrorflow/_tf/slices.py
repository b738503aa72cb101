"""The private protocol by which checkpoints and initializers see a variable's shards."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import record
from tensorflow.python.ops import resource_variable_ops
from tensorflow.python.trackable import base as trackable
from tensorflow.python.training.saving import saveable_object, saveable_object_util
from tensorflow.python.util import dispatch

from mirrorflow._tf.strategies import stored_in
from mirrorflow._tf.variables import VariableBase

_dispatched: set[type] = set()


class SlicedBase(VariableBase):
    """Is saved under one key, in slices of its first axis. Each server writes its own."""

    offsets: Sequence[int]

    def _slice_specs(self) -> list[str]:
        whole, rest = " ".join(map(str, self.shape)), [f"0,{size}" for size in self.shape[1:]]
        rows = zip(self.offsets, self.values, strict=False)
        return [f"{whole} {':'.join([f'{first},{part.shape[0]}', *rest])}" for first, part in rows]

    def _serialize_to_tensors(self) -> dict[str, Any]:
        def spec(text: str, shard: tf.Variable) -> Any:
            def read() -> tf.Tensor:
                with tf.device(shard.device):
                    return shard.value()

            return saveable_object.SaveSpec(read, text, None, self.dtype, shard.device)

        _pass_on_all_slices()
        pairs = zip(self._slice_specs(), self.values, strict=True)
        return {trackable.VARIABLE_VALUE_KEY: {text: spec(text, shard) for text, shard in pairs}}

    def _restore_from_tensors(self, restored_tensors: dict[str, Any]) -> Any:
        parts = restored_tensors[trackable.VARIABLE_VALUE_KEY]
        if not isinstance(parts, dict):
            return super()._restore_from_tensors(restored_tensors)
        writes = []
        for text, shard in zip(self._slice_specs(), self.values, strict=True):
            with tf.device(shard.device):
                writes.append(shard.assign(parts[text], read_value=False))
        return tf.group(writes)


@functools.cache
def _pass_on_all_slices() -> None:
    """TensorFlow saves all slices under a key, but restores only the first."""
    original = saveable_object_util.TrackableSaveable.restore

    @functools.wraps(original)
    def restore(self: Any, restored_tensors: Sequence[Any], restored_shapes: Any) -> Any:
        if isinstance(stored_in(self.op), SlicedBase):
            texts = (spec.slice_spec for spec in self.specs)
            restored_tensors = [dict(zip(texts, restored_tensors, strict=True))]
        return original(self, restored_tensors, restored_shapes)

    saveable_object_util.TrackableSaveable.restore = restore


def take_over(api: Any, argument: str, kind: type, ours: Callable[..., Any]) -> None:
    """Has one of TensorFlow's functions call `ours` when `argument` is of this kind."""
    if kind not in _dispatched:  # Or the signature would never be looked at.
        _dispatched.add(dispatch.register_dispatchable_type(kind))
    dispatch.dispatch_for_api(api, {argument: kind})(ours)


def rows_of(shard: tf.Variable, indices: tf.Tensor) -> tf.Tensor:
    """A gather whose gradient has these very indices, which its server then already holds."""
    resource_variable_ops.variable_accessed(shard)
    with record.stop_recording():
        rows = shard.sparse_read(indices)

    def backward(upstream: Any) -> list[tf.IndexedSlices]:
        sizes = tf.constant(shard.shape.as_list(), tf.int64)
        return [tf.IndexedSlices(tf.convert_to_tensor(upstream), indices, sizes)]

    record.record_operation("ShardRows", [rows], [shard.handle], backward)
    return rows


def whole_twin(shard: tf.Variable, name: str, shape: tf.TensorShape) -> tf.Variable:
    """A variable of the whole's name and shape, which holds no memory."""
    with tf.init_scope(), tf.device(None), tf.device("/job:localhost/device:CPU:0"):
        twin = resource_variable_ops.UninitializedVariable(
            trainable=shard.trainable,
            shape=shape,
            dtype=shard.dtype,
            name=name,
            constraint=shard.constraint,
            synchronization=shard.synchronization,
            aggregation=shard.aggregation,
        )
    twin._handle_name, twin._unique_id = f"{name}:0", f"{shard._unique_id}/whole"
    return twin


def by_parts(initial_value: Any) -> Callable[[tf.TensorShape, tuple[int, ...]], Any] | None:
    """A function of a part's shape and offset, if the initializer can make a part by itself."""
    try:
        parameters = inspect.signature(initial_value).parameters
    except (TypeError, ValueError):
        return None
    if "shard_info" in parameters:
        return lambda shape, offset: initial_value(shard_info=trackable.ShardInfo(shape, offset))
    # Not those that take any keyword: with a seed, TensorFlow's give every part the same values.
    if "partition_shape" in parameters:
        return lambda shape, offset: initial_value(partition_shape=shape, partition_offset=offset)
    return None
