"""Gets every batch to the replicas."""

import contextvars
import weakref
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from mirrorflow._tf.strategies import workers_of
from mirrorflow.collectives import combine
from mirrorflow.core.protocols import Workers
from mirrorflow.core.values import PerReplica
from mirrorflow.data import batches, python_sources
from mirrorflow.data.dataset import DistributedDataset, in_order, transformed
from mirrorflow.data.iterators.base import as_step
from mirrorflow.data.workers import comparison, python_data
from mirrorflow.data.workers.chief_dataset import ChiefDataset
from mirrorflow.data.workers.parallel_dataset import ParallelDataset
from mirrorflow.keras.hooks import Hook, is_replicated
from mirrorflow.keras.internals import TFDatasetAdapter, require_attributes
from mirrorflow.strategy.base import Strategy, team_of

#: The model whose `predict` is running.
predicting: contextvars.ContextVar[Any] = contextvars.ContextVar("predicting", default=None)

_ONE_BATCH = (
    "Give every worker the whole global batch. If each has its own examples, use "
    "`distribute_datasets_from_function`."
)


def noting_model(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    """Wraps `predict`."""
    token = predicting.set(self)
    try:
        return original(self, *args, **kwargs)
    finally:
        predicting.reset(token)


def _data_adapter(original: Callable[..., Any], x: Any, *args: Any, **kwargs: Any) -> Any:
    """Keras knows a distributed dataset by its module's name, and cannot weigh its classes."""
    if not isinstance(x, DistributedDataset):
        return original(x, *args, **kwargs)
    adapted = transformed(x, lambda source: original(source, *args, **kwargs).get_tf_dataset())
    return TFDatasetAdapter(adapted)


def compare_python_data(x: Any, workers: Workers) -> bool:
    """Before Keras reads from a generator or `PyDataset`. True if it has the chief's order."""
    sources = [x] if python_sources.is_python_data(x) else []
    return python_data.require_same(sources, workers, again=predicting.get() is not None)


def for_call(dataset: Any, *, in_same_order: bool) -> Any:
    """`predict` returns rows by their place, so it must read them in each worker's order."""
    if predicting.get() is None:
        return dataset
    if isinstance(dataset, ParallelDataset):
        return in_order(dataset)
    if isinstance(dataset, ChiefDataset) and not (in_same_order and dataset.has_own_order):
        raise comparison.refusal(
            None,
            "the order of its rows, so that `predict` would return them in other places",
            "Sort them, or give a seed to any shuffle made in Python.",
        )
    return dataset


def require_same_length(dataset: Any, workers: Workers, own: int | None) -> None:
    """Only Keras knows the length of a `PyDataset`."""
    if isinstance(dataset, ChiefDataset) and dataset.cardinality < 0:
        comparison.require_same_length(workers.share(comparison.PURPOSE, own))


def agreed_length(dataset: Any, workers: Workers, own: int | None) -> int | None:
    """The job's number of steps, given what Keras makes of this worker's input."""
    if not isinstance(dataset, ChiefDataset | ParallelDataset):
        return own
    if dataset.cardinality >= 0:
        return int(dataset.cardinality)
    if isinstance(dataset, ParallelDataset):
        return None
    chiefs: int | None = workers.share(comparison.PURPOSE, own)[0]
    return chiefs


class _ForWorkers:
    """A data adapter that reports the job's number of steps in place of this worker's."""

    def __init__(self, epochs: Any, workers: Workers) -> None:
        self.wrapped, self._workers = epochs.data_adapter, workers
        self._epochs: Any = weakref.proxy(epochs)
        self._dataset = epochs._distributed_dataset

    @property
    def num_batches(self) -> int | None:
        """All workers ask together, and more than once: a `PyDataset` may change its length."""
        return agreed_length(self._dataset, self._workers, self.wrapped.num_batches)

    def on_epoch_begin(self) -> None:
        # Keras keeps the length that an epoch had, but files that change hands give another.
        if isinstance(self._dataset, ParallelDataset):
            self._epochs._num_batches = self.num_batches
        self.wrapped.on_epoch_begin()

    def __getattr__(self, name: str) -> Any:
        return getattr(self.wrapped, name)


def prepare_epochs(epochs: Any, initialize: Callable[[], None], strategy: Any, x: Any) -> None:
    """`initialize` is the constructor of Keras's `epochs`, which distributes `x`."""
    if (workers := workers_of(strategy)) is None:
        initialize()
        return
    in_same_order = compare_python_data(x, workers)
    initialize()
    dataset = for_call(epochs._distributed_dataset, in_same_order=in_same_order)
    require_attributes(epochs, "_num_batches")
    adapter, epochs._distributed_dataset = epochs.data_adapter, dataset
    require_same_length(dataset, workers, adapter.num_batches)
    if workers.rank and getattr(adapter, "enqueuer", None):
        adapter.enqueuer = None  # Its threads would read what nobody asks for.
    epochs.data_adapter = _ForWorkers(epochs, workers)
    epochs._num_batches = epochs.data_adapter.num_batches


def split(batch: Any, strategy: Strategy) -> Any:
    """Splits each array of a batch among the replicas. A scalar goes to all."""
    team = team_of(strategy)
    if any(isinstance(leaf, PerReplica) for leaf in keras.tree.flatten(batch)):
        return batch

    def shares(leaf: Any) -> Any:
        value = None if leaf is None else combine.as_operand(leaf)
        if value is None or value.shape.rank == 0:
            return value
        own = team.replica_ids
        return as_step(batches.split(value, team.replicas_in_sync)[own.start : own.stop])

    return keras.tree.map_structure(shares, batch)


def require_same_batch(batch: Any, strategy: Any) -> None:
    """For the `*_on_batch` calls. Each worker keeps only its rows, so all must have the same."""
    leaves, workers = keras.tree.flatten(batch), workers_of(strategy)
    if workers is not None and not any(isinstance(leaf, PerReplica) for leaf in leaves):
        given = [combine.as_operand(leaf) for leaf in leaves if leaf is not None]
        contents = [("batch", one) for one in tf.nest.flatten(given, expand_composites=True)]
        if not comparison.require_same(contents, workers, remedy=_ONE_BATCH):
            raise comparison.refusal(None, "the order of its batch", _ONE_BATCH)


def split_given(batch: Any, strategy: Strategy) -> Any:
    require_same_batch(batch, strategy)
    return split(batch, strategy)


def _predict_on_batch(original: Callable[..., Any], self: Any, x: Any) -> Any:
    return original(self, split_given(x, self.distribute_strategy) if is_replicated(self) else x)


HOOKS = (
    Hook("trainers.data_adapters", "get_data_adapter", _data_adapter),
    Hook("backend.tensorflow.trainer", "Trainer.predict_on_batch", _predict_on_batch),
)
