"""One replica's view of the global batch, during a step of `fit` or `evaluate`."""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from mirrorflow._tf import graphs
from mirrorflow.collectives import differentiable
from mirrorflow.core.options import ReduceOp
from mirrorflow.core.protocols import Peers
from mirrorflow.data import batches
from mirrorflow.keras.terms import Terms

_thread = threading.local()


def has_rows(value: Any) -> bool:
    is_tensor = isinstance(value, tf.Tensor | tf.RaggedTensor | tf.SparseTensor)
    return is_tensor and value.shape.rank != 0


class Step:
    """Made by every replica at the start of a step.

    A loss has the global batch's value on every replica, and this replica's part of the gradient.
    """

    def __init__(self, model: Any, peers: Peers, data: Any) -> None:
        self.model = model
        self.peers = peers
        leaves = [leaf for leaf in keras.tree.flatten(data) if has_rows(leaf)]
        #: This replica's number of rows, if it is known while tracing.
        self.known_rows: int | None = leaves[0].shape[0] if leaves else 1
        self._rows = (
            batches.rows_of(leaves[0]) if self.known_rows is None else tf.constant(self.known_rows)
        )
        (self._all_rows,) = peers.collect([self._rows])
        known = [tf.get_static_value(rows) for rows in self._all_rows]
        self.known_global_rows = None if None in known else int(sum(known))
        #: This replica's fraction of the global batch.
        self.share: Any = (
            self._rows / tf.maximum(tf.add_n(self._all_rows), 1)
            if self.known_global_rows is None
            else (self.known_rows or 0) / max(self.known_global_rows, 1)
        )
        self.terms = Terms(leaves, self.known_rows)
        self.has_keras_loss = False
        #: Tensors that were read from the metrics' combined state.
        self.metric_results: list[Any] = []
        #: Whether the running code has been given the rows of all replicas.
        self.sees_all_rows = False

    @staticmethod
    def current() -> "Step | None":
        return getattr(_thread, "step", None)

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        outer, _thread.step = self.current(), self
        try:
            yield
        finally:
            _thread.step = outer

    @contextlib.contextmanager
    def alone(self, *, sees_all_rows: bool) -> Iterator[None]:
        outer, self.sees_all_rows = self.sees_all_rows, sees_all_rows
        try:
            with self.peers.alone():
                yield
        finally:
            self.sees_all_rows = outer

    def total(self, term: tf.Tensor, weight: Any) -> tf.Tensor:
        """The sum of `weight * term` over the replicas. With weight 0, a NaN adds nothing."""
        with graphs.unrecorded():
            weighted = tf.math.multiply_no_nan(term, constant_like(weight, term))
            (value,) = self.peers.reduce(ReduceOp.SUM, [weighted])
        return with_weighted_gradient(value, term, weight)

    def gathered(self, structure: Any) -> Any:
        """Gives each tensor that has rows, and its Keras mask, the rows of all replicas."""
        leaves = keras.tree.flatten(structure)
        pairs = [[leaf, getattr(leaf, "_keras_mask", None)] for leaf in leaves]
        parts = [part for pair in pairs for part in pair if has_rows(part)]
        wholes = iter(differentiable.all_gather(self.peers, parts, 0))
        results = []
        for pair in pairs:
            leaf, mask = (next(wholes) if has_rows(part) else part for part in pair)
            if leaf is not None and mask is not None:
                leaf._keras_mask = mask
            results.append(leaf)
        return keras.tree.pack_sequence_as(structure, results)

    def own_rows(self, whole: tf.Tensor) -> tf.Tensor:
        return tf.split(whole, self._all_rows)[self.peers.rank]

    def finite_if_empty(self, values: Sequence[Any]) -> list[Any]:
        """Zeroes what a mean over no rows has turned into NaN."""

        def cleaned(value: Any) -> Any:
            if isinstance(value, tf.IndexedSlices):
                return tf.IndexedSlices(cleaned(value.values), value.indices, value.dense_shape)
            if not value.dtype.is_floating:
                return value
            return tf.where(tf.math.is_finite(value), value, tf.zeros_like(value))

        if self.known_rows is not None:
            return list(values if self.known_rows else map(cleaned, values))
        return list(tf.cond(self._rows > 0, lambda: [*values], lambda: [*map(cleaned, values)]))


def constant_like(weight: Any, term: tf.Tensor) -> tf.Tensor:
    return tf.cast(weight, term.dtype) if tf.is_tensor(weight) else tf.constant(weight, term.dtype)


def with_weighted_gradient(value: tf.Tensor, term: tf.Tensor, weight: Any) -> tf.Tensor:
    """`value`, with the gradient of `weight * term`."""
    factor = constant_like(weight, term)
    with graphs.unrecorded():
        value = tf.stop_gradient(value)
    return graphs.with_gradient([value], [term], lambda upstream: [upstream[0] * factor])[0]
