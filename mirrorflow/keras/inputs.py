"""Gets every batch to the replicas."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf
from keras.src.trainers.data_adapters.tf_dataset_adapter import TFDatasetAdapter

from mirrorflow.collectives import combine
from mirrorflow.core import context
from mirrorflow.core.values import PerReplica
from mirrorflow.data import batches
from mirrorflow.data.dataset import DistributedDataset, transformed
from mirrorflow.data.iterator import as_step
from mirrorflow.keras.hooks import Hook, is_replicated
from mirrorflow.keras.step import has_rows


def _data_adapter(original: Callable[..., Any], x: Any, *args: Any, **kwargs: Any) -> Any:
    """Keras knows a distributed dataset by its module's name, and cannot weigh its classes."""
    if not isinstance(x, DistributedDataset):
        return original(x, *args, **kwargs)
    adapted = transformed(x, lambda source: original(source, *args, **kwargs).get_tf_dataset())
    return TFDatasetAdapter(adapted)


def split(batch: Any, strategy: Any) -> Any:
    """Splits a batch of arrays among the replicas. A component with no rows goes to all."""
    leaves = keras.tree.flatten(batch)
    count = len(strategy.extended.worker_devices)
    if count == 1 or any(isinstance(leaf, PerReplica) for leaf in leaves):
        return batch
    leaves = [None if leaf is None else combine.as_operand(leaf) for leaf in leaves]
    with_rows = {index: leaf for index, leaf in enumerate(leaves) if has_rows(leaf)}
    shares = as_step(batches.split(with_rows, count)) if with_rows else {}
    return keras.tree.pack_sequence_as(batch, [shares.get(*pair) for pair in enumerate(leaves)])


def _predict_on_batch(original: Callable[..., Any], self: Any, x: Any) -> Any:
    return original(self, split(x, self.distribute_strategy) if is_replicated(self) else x)


def _of_no_rows(reduce: Callable[..., tf.Tensor]) -> Callable[..., Any]:
    """Keras refuses the extreme of an empty tensor, but only eagerly."""

    def extreme(
        original: Callable[..., Any],
        x: Any,
        axis: Any = None,
        keepdims: bool = False,
        initial: Any = None,
    ) -> Any:
        is_empty = has_rows(x) and x.shape[0] == 0 and x.dtype != tf.bool
        if is_empty and initial is None and context.peers() is not None:
            return reduce(x, axis, keepdims)
        return original(x, axis, keepdims, initial)

    return extreme


HOOKS = (
    Hook("backend.tensorflow.ops.numpy", "max", _of_no_rows(tf.reduce_max)),
    Hook("backend.tensorflow.ops.numpy", "min", _of_no_rows(tf.reduce_min)),
    Hook("trainers.data_adapters", "get_data_adapter", _data_adapter),
    Hook("backend.tensorflow.trainer", "Trainer.predict_on_batch", _predict_on_batch),
)
