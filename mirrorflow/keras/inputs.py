"""Gets every batch to the replicas."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf
from keras.src.trainers.data_adapters.tf_dataset_adapter import TFDatasetAdapter

from mirrorflow._tf.strategies import workers_of
from mirrorflow.collectives import combine
from mirrorflow.core.values import PerReplica
from mirrorflow.data import agreement, batches
from mirrorflow.data.across_workers import JointDataset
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


class _WithLength:
    """A data adapter that reports the job's number of steps in place of this worker's."""

    def __init__(self, adapter: Any, steps: int | None) -> None:
        self.wrapped = adapter
        self._steps, self._own_steps = steps, adapter.num_batches

    @property
    def num_batches(self) -> int | None:
        now: int | None = self.wrapped.num_batches  # A `PyDataset` may change its length.
        return self._steps if now == self._own_steps else None

    def __getattr__(self, name: str) -> Any:
        return getattr(self.wrapped, name)


def _epoch_iterator(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> None:
    """Keras ends an epoch after the length of this worker's input, before it was distributed."""
    original(self, *args, **kwargs)
    dataset, workers = self._distributed_dataset, workers_of(self._distribute_strategy)
    if workers is None or not isinstance(dataset, JointDataset):
        return
    steps: int | None = int(dataset.cardinality())
    if dataset.cardinality() < 0:
        lengths = workers.share(agreement.PURPOSE, self.data_adapter.num_batches)
        steps = max(lengths) if dataset.in_step and None not in lengths else None
    self.data_adapter = _WithLength(self.data_adapter, steps)
    self._num_batches = steps


def without_optionals(batch: Any) -> Any:
    """Keras's input adapters stand an Optional in for None."""
    return keras.tree.map_structure(
        lambda leaf: None if isinstance(leaf, tf.experimental.Optional) else leaf, batch
    )


def split(batch: Any, strategy: Any) -> Any:
    """Splits a batch of arrays among the replicas. A component with no rows goes to all."""
    leaves = keras.tree.flatten(batch)
    count, own = strategy.num_replicas_in_sync, strategy._team.replica_ids
    if count == 1 or any(isinstance(leaf, PerReplica) for leaf in leaves):
        return batch
    leaves = [None if leaf is None else combine.as_operand(leaf) for leaf in leaves]
    with_rows = {index: leaf for index, leaf in enumerate(leaves) if has_rows(leaf)}
    shares = as_step(batches.split(with_rows, count)[own.start : own.stop]) if with_rows else {}
    return keras.tree.pack_sequence_as(batch, [shares.get(*pair) for pair in enumerate(leaves)])


def _predict_on_batch(original: Callable[..., Any], self: Any, x: Any) -> Any:
    return original(self, split(x, self.distribute_strategy) if is_replicated(self) else x)


HOOKS = (
    Hook("backend.tensorflow.trainer", "TFEpochIterator.__init__", _epoch_iterator),
    Hook("trainers.data_adapters", "get_data_adapter", _data_adapter),
    Hook("backend.tensorflow.trainer", "Trainer.predict_on_batch", _predict_on_batch),
)
