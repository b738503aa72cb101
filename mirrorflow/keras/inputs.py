"""Gets every batch to the replicas."""

from collections.abc import Callable
from typing import Any

import keras
from keras.src.trainers.data_adapters.tf_dataset_adapter import TFDatasetAdapter

from mirrorflow.collectives import combine
from mirrorflow.core.values import PerReplica
from mirrorflow.data import batches
from mirrorflow.data.dataset import DistributedDataset, transformed
from mirrorflow.data.iterator import as_step
from mirrorflow.keras.hooks import Hook, is_replicated
from mirrorflow.keras.rows import has_rows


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


HOOKS = (
    Hook("trainers.data_adapters", "get_data_adapter", _data_adapter),
    Hook("backend.tensorflow.trainer", "Trainer.predict_on_batch", _predict_on_batch),
)
