"""Makes every worker's trace of a Keras step hold the same collectives.

A trace depends on the static size of its share, and workers trace at different times. So before
each step they compare their shares' sizes, and pick the variant of the trace together.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from mirrorflow._tf import stack
from mirrorflow._tf.strategies import workers_of
from mirrorflow.core.values import PerReplica, PerReplicaSpec

_BATCHES = (tf.Tensor, tf.RaggedTensor, tf.SparseTensor)
_SPECS = (tf.TensorSpec, tf.RaggedTensorSpec, tf.SparseTensorSpec)


def agreed_rows() -> tuple[int, ...] | None:
    """While tracing: every replica's number of rows, if the trace serves only those."""
    variant = stack.trace_variant.get()
    return variant if isinstance(variant, tuple) else None


class Lockstep:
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
