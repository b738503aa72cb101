"""Runs Keras's step functions on several workers, whose traces must hold the same collectives.

A trace depends on the static size of its share, and workers trace at different times. So before
each step they compare their shares' sizes, and pick the variant of the trace together.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from mirrorflow._tf import stack
from mirrorflow._tf.strategies import workers_of
from mirrorflow.collectives import combine
from mirrorflow.core.values import PerReplica, PerReplicaSpec
from mirrorflow.keras import inputs

_BATCHES = (tf.Tensor, tf.RaggedTensor, tf.SparseTensor)
_SPECS = (tf.TensorSpec, tf.RaggedTensorSpec, tf.SparseTensorSpec)


def of_steps(model: Any, function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Wraps a model's training or test function."""
    strategy = model.distribute_strategy
    lockstep = _Lockstep(strategy, "a step of `fit` or `evaluate`")

    def on_every_worker(iterator: Any) -> Any:
        if not isinstance(iterator, tf.distribute.DistributedIterator):
            batches = [inputs.split(batch, strategy) for batch in iterator]
        elif model.steps_per_execution == 1:
            batches = [next(iterator)]
        else:
            with lockstep.step_on([iterator.element_spec]):
                return function(iterator)
        with lockstep.step_on(batches):
            return function(iter(batches))

    return on_every_worker


def of_predictions(model: Any, function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    lockstep = _Lockstep(model.distribute_strategy, "a step of `predict`")

    def on_every_worker(batches: Any) -> Any:
        with lockstep.step_on(batches):
            return function(batches)

    return on_every_worker


def join_outputs(original: Callable[..., Any], values: Any, strategy: Any, reduction: str) -> Any:
    """Gives every worker all rows of a prediction."""
    workers = workers_of(strategy)
    if workers is None or reduction != "concat":
        return original(values, strategy, reduction)
    leaves = keras.tree.flatten(original(values, strategy, reduction))
    present = [tf.stack([v]) if v.shape.rank == 0 else v for v in leaves if v is not None]
    columns = iter(workers.collect("the outputs of `predict`", present))
    joined = [None if leaf is None else combine.concatenate(next(columns), 0) for leaf in leaves]
    return keras.tree.pack_sequence_as(values, joined)


class _Lockstep:
    """For one step function. As on one device, only its first batch size is static."""

    def __init__(self, strategy: Any, purpose: str) -> None:
        self._workers = workers_of(strategy)
        self._replicas = len(strategy.extended.worker_devices)
        self._purpose = purpose
        self._first: tuple[int | None, ...] | None = None

    @contextlib.contextmanager
    def step_on(self, batches: Sequence[Any]) -> Iterator[None]:
        """`batches` are the inputs of one call, or their types."""
        sizes = {self._rows(batch) for batch in batches}
        own = sizes.pop() if len(sizes) == 1 else [None] * self._replicas
        rows = tuple(size for sizes in self._workers.share(self._purpose, own) for size in sizes)
        self._first = self._first or rows
        is_static = rows == self._first and None not in rows
        token = stack.trace_variant.set(rows if is_static else "any rows")
        try:
            yield
        finally:
            stack.trace_variant.reset(token)

    def _rows(self, batch: Any) -> tuple[int | None, ...]:
        for leaf in keras.tree.flatten(batch):
            parts = [leaf] * self._replicas
            if isinstance(leaf, PerReplica | PerReplicaSpec):
                parts = [*(leaf.values if isinstance(leaf, PerReplica) else leaf.part_specs())]
            if isinstance(parts[0], _BATCHES + _SPECS) and parts[0].shape.rank != 0:
                return tuple(part.shape[0] if _is_dense(part) else None for part in parts)
        return (None,) * self._replicas


def _is_dense(part: Any) -> bool:
    """Other kinds may lose their static size on the way into a function."""
    return isinstance(part, tf.Tensor | tf.TensorSpec)
