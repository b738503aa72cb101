"""How a batch's rows are spread over the replicas, and a stand-in row for a replica with none.

Several of TensorFlow's kernels, convolution and pooling among them, give a wrong shape or abort
on an empty batch. So such a replica computes on a copy of another's row, which counts for nothing.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import keras
import tensorflow as tf

from mirrorflow._tf import stack
from mirrorflow.core.protocols import Peers
from mirrorflow.data import batches


def has_rows(value: Any) -> bool:
    is_tensor = isinstance(value, tf.Tensor | tf.RaggedTensor | tf.SparseTensor)
    return is_tensor and value.shape.rank != 0


def map_rows(fn: Callable[[list[Any]], Sequence[Any]], structure: Any) -> Any:
    """Replaces the tensors that have rows, and their Keras masks, by what `fn` makes of them."""
    pairs = [[leaf, getattr(leaf, "_keras_mask", None)] for leaf in keras.tree.flatten(structure)]
    changed = iter(fn([part for pair in pairs for part in pair if has_rows(part)]))
    leaves = []
    for pair in pairs:
        leaf, mask = (next(changed) if has_rows(part) else part for part in pair)
        if leaf is not None and mask is not None:
            leaf._keras_mask = mask
        leaves.append(leaf)
    return keras.tree.pack_sequence_as(structure, leaves)


def _agreed_rows() -> tuple[int, ...] | None:
    """While tracing: every replica's number of rows, if `lockstep` keeps the trace for those."""
    variant = stack.trace_variant.get()
    return variant if isinstance(variant, tuple) else None


class Rows:
    """Made by every replica from its share. Attributes are Python values where they are static."""

    def __init__(self, peers: Peers, data: Any) -> None:
        self._peers = peers
        first = next(filter(has_rows, keras.tree.flatten(data)), None)
        #: This replica's number of rows, or None.
        self.known: int | None = 1 if first is None else first.shape[0]
        count = batches.rows_of(first) if self.known is None else tf.constant(self.known)
        agreed = None if tf.executing_eagerly() or not peers.spans_workers else _agreed_rows()
        if agreed and set(agreed) == {self.known}:
            self._counts = [count] * peers.size
        else:
            (self._counts,) = peers.collect([count])
        static = map(tf.get_static_value, self._counts)
        self._known_counts = tuple(None if rows is None else int(rows) for rows in static)
        known = [rows for rows in self._known_counts if rows is not None]
        self.known_total = sum(known) if len(known) == peers.size else None
        #: The batch size, if one device's trace would hold it.
        self.static_total = sum(agreed) if agreed else self.known_total
        if self.known_total is None:
            self.known = None  # Static sizes on only some replicas would make their traces differ.
        #: False on a replica that has only the stand-in.
        self.real: Any = count > 0 if self.known is None else self.known > 0
        #: This replica's fraction of the global batch.
        self.share: Any = (
            count / tf.maximum(tf.add_n(self._counts), 1)
            if self.known is None or self.known_total is None
            else self.known / max(self.known_total, 1)
        )

    def trace_key(self) -> Hashable:
        """Equal for two steps only if a trace made in one is right in the other."""
        return object() if self.known_total is None else self._known_counts

    def filled(self, data: Any) -> Any:
        """`data`, with the stand-in if it has no rows. Every replica must call this."""
        return data if all(self._known_counts) else map_rows(self._filled, data)

    def _filled(self, leaves: list[Any]) -> Sequence[Any]:
        offers = list(zip(*self._peers.collect([_head(leaf, 1) for leaf in leaves]), strict=True))

        def stand_in() -> list[Any]:
            rows = donated()
            return [*map(_with_widths, rows, leaves)] if self._peers.spans_workers else rows

        def donated() -> list[Any]:
            donor = next((rank for rank, rows in enumerate(self._known_counts) if rows), None)
            if donor is not None:
                return list(offers[donor])
            most = tf.argmax(tf.stack(self._counts), output_type=tf.int32)
            return list(tf.switch_case(most, [lambda o=offer: list(o) for offer in offers]))

        return self._choose(lambda: leaves, stand_in)

    def trimmed(self, structure: Any) -> Any:
        """Takes away what was computed from the stand-in, leaving no rows."""
        if self.real is True:
            return structure

        def trim(leaf: Any) -> Any:
            return _head(leaf, batches.rows_of(leaf) * tf.cast(self.real, tf.int32))

        return map_rows(lambda leaves: [*map(trim, leaves)], structure)

    def own(self, whole: tf.Tensor) -> tf.Tensor:
        """This replica's rows of a tensor that has all of them, or zeros for the stand-in."""
        part = tf.split(whole, self._counts)[self._peers.rank]
        return self._choose(lambda: [part], lambda: [whole[:1] * 0])[0]

    def zero_unless_real(self, values: Sequence[Any]) -> list[Any]:
        def zero(value: Any) -> Any:
            if isinstance(value, tf.IndexedSlices):
                return tf.IndexedSlices(zero(value.values), value.indices, value.dense_shape)
            return tf.zeros_like(value)

        return self._choose(lambda: list(values), lambda: [*map(zero, values)])

    def _choose(
        self, if_real: Callable[[], list[Any]], if_not: Callable[[], list[Any]]
    ) -> list[Any]:
        if isinstance(self.real, bool):
            return if_real() if self.real else if_not()
        return list(tf.cond(self.real, if_real, if_not))


def _with_widths(row: Any, own: Any) -> Any:
    """Gives a stand-in the static widths of `own`, and an unknown number of rows.

    A static size would fold into one worker's trace and not into another's. Only an empty batch
    may be narrower than the stand-in.
    """
    if own.shape.rank is None or not isinstance(row, tf.Tensor | tf.SparseTensor):
        return row
    shape = [None, *(size or None for size in own.shape[1:])]
    if isinstance(row, tf.Tensor):
        return tf.compat.v1.placeholder_with_default(row, shape)
    row.set_shape(shape)
    return row


def _head(value: Any, count: Any) -> Any:
    if not isinstance(value, tf.SparseTensor):
        return value[:count]
    size = tf.concat([[tf.cast(count, tf.int64)], value.dense_shape[1:]], 0)
    head = tf.sparse.slice(value, tf.zeros_like(size), size)
    head.set_shape(tf.TensorShape([None]).concatenate(value.shape[1:]))
    return head
