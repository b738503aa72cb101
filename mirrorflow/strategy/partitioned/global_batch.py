"""What all replicas' shares of one step amount to."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from mirrorflow.core import devices
from mirrorflow.core.values import PerReplica, PerReplicaSpec
from mirrorflow.data import batches
from mirrorflow.errors import ReplicaMismatchError
from mirrorflow.strategy.member import Team

_Shape = tuple[int, ...]


class GlobalBatch:
    """Made eagerly, by all workers. Its leaves are those of `batch` that are not None."""

    def __init__(self, team: Team, batch: Any, purpose: str, *, may_pad: bool) -> None:
        self._team, self._purpose = team, purpose
        flat = tf.nest.flatten(batch)
        #: It holds no tensor, and so may be kept.
        self.structure = tf.nest.pack_sequence_as(batch, [leaf is not None for leaf in flat])
        self._columns = [
            [*leaf.values] if isinstance(leaf, PerReplica) else [leaf] * len(team.devices)
            for leaf in flat
            if leaf is not None
        ]
        own = [[_shape_of(part) for part in column] for column in self._columns]
        by_worker = [own] if team.workers is None else team.workers.share(purpose, own)
        self._shapes = [
            [tuple(shape) for shapes in of_leaf for shape in shapes]
            for of_leaf in zip(*by_worker, strict=True)
        ]
        for index, shapes in enumerate(self._shapes):
            if len({shape[1:] for shape in shapes}) > 1:
                self._align(index, may_pad=may_pad)
        first = next((shapes for shapes in self._shapes if shapes[0]), None)
        rows = None if first is None else tuple(shape[0] for shape in first)
        #: Each replica's, or None if one has none. Many kernels fail on an empty batch.
        self.rows = rows if rows and all(rows) else None
        self.is_split = tuple(
            isinstance(column[0], tf.Tensor) and tuple(s[0] for s in shapes if s) == self.rows
            for column, shapes in zip(self._columns, self._shapes, strict=True)
        )
        #: For each leaf: this process's shares, or else a list of the whole.
        self.values = [
            column if is_split else [self._whole(index)]
            for index, (column, is_split) in enumerate(
                zip(self._columns, self.is_split, strict=True)
            )
        ]

    def _align(self, index: int, *, may_pad: bool) -> None:
        """Shares that were batched apart may have different widths."""
        shapes = self._shapes[index]
        filled = [shape for shape in shapes if shape[:1] != (0,)] or shapes[:1]
        if len({shape[1:] for shape in filled}) > 1 and not (
            may_pad and len({*map(len, filled)}) == 1
        ):
            raise ReplicaMismatchError(
                f"Expected the replicas' batches to differ only in their rows for {self._purpose}, "
                f"since they make up one batch, received shapes {', '.join(map(str, filled))}. Pad "
                "them to one length, mask the padding with `mask_zero=True`, or let the strategy "
                "split whole batches."
            )
        widths = np.max([shape[1:] for shape in filled], 0).astype(int).tolist()
        self._shapes[index] = [(shape[0], *widths) for shape in shapes]
        for local, part in enumerate(self._columns[index]):
            with tf.device(devices.of(part)):
                if part.shape[0] == 0:
                    self._columns[index][local] = tf.reshape(part, [0, *widths])
                elif part.shape[1:] != widths:
                    more = [[0, w - size] for w, size in zip(widths, part.shape[1:], strict=True)]
                    zero = tf.zeros([], part.dtype)
                    self._columns[index][local] = tf.pad(
                        part, [[0, 0], *more], constant_values=zero
                    )

    def _whole(self, index: int) -> Any:
        parts, workers = self._columns[index], self._team.workers
        if workers is not None:
            by_replica = workers.collect(self._purpose, parts)
            parts = [part for of_worker in zip(*by_replica, strict=True) for part in of_worker]
        if not self._shapes[index][0]:
            return _only_value(parts, self._purpose)
        filled = [part for part, s in zip(parts, self._shapes[index], strict=True) if s[0]]
        if len(filled) < 2:
            return (filled or parts)[0]
        if isinstance(parts[0], tf.SparseTensor):
            return tf.sparse.concat(0, filled, expand_nonconcat_dims=True)
        return tf.concat(filled, 0)

    def key(self) -> Hashable:
        """Equal for batches that have the same types, and are shared out alike."""
        whole = (_type_of(values[0]) for values in self.values)
        shapes = (tuple(shapes) for shapes in self._shapes)
        return str(self.structure), *shapes, *whole

    def specs(self, element_spec: Any = None) -> list[tf.TypeSpec]:
        """Of the whole leaves. Sizes that an iterator's `element_spec` leaves open stay so."""
        listed = [None] * len(self.values)
        if element_spec is not None:
            pairs = zip(tf.nest.flatten(element_spec), tf.nest.flatten(self.structure), strict=True)
            listed = [spec for spec, is_present in pairs if is_present]
        specs = []
        for values, is_split, given in zip(self.values, self.is_split, listed, strict=True):
            spec = tf.type_spec_from_value(values[0])
            if is_split:
                spec = batches.with_rows(spec, sum(self.rows or ()))
            specs.append(spec if given is None else _as_open_as(given, spec))
        return specs

    def whole(self) -> Any:
        """The batch as one device would get it."""
        pairs = enumerate(zip(self.values, self.is_split, strict=True))
        return packed(self.structure, [self._whole(i) if s else v[0] for i, (v, s) in pairs])


def packed(structure: Any, leaves: Sequence[Any]) -> Any:
    remaining = iter(leaves)
    flat = [next(remaining) if is_present else None for is_present in tf.nest.flatten(structure)]
    return tf.nest.pack_sequence_as(structure, flat)


def _shape_of(part: Any) -> _Shape:
    """Of a ragged or sparse tensor, only the rows."""
    return tuple(part.shape) if isinstance(part, tf.Tensor) else (int(batches.rows_of(part)),)


def _type_of(value: Any) -> tf.DType | tf.TypeSpec:
    return value.dtype if isinstance(value, tf.Tensor) else tf.type_spec_from_value(value)


def _as_open_as(given: Any, spec: tf.TypeSpec) -> tf.TypeSpec:
    of_share = given.part_specs()[0] if isinstance(given, PerReplicaSpec) else given
    if of_share.shape.rank != spec.shape.rank:
        return spec
    sizes = [open and size for open, size in zip(of_share.shape, spec.shape, strict=True)]
    return batches.with_shape(spec, lambda _: tf.TensorShape(sizes))


def _only_value(scalars: Sequence[tf.Tensor], purpose: str) -> tf.Tensor:
    if not all(np.array_equal(one, scalars[0]) for one in scalars[1:]):
        raise ReplicaMismatchError(
            f"Expected one value for a scalar of the batch in {purpose}, received "
            f"{[one.numpy() for one in scalars]} from the replicas. Give it a value for each row."
        )
    return scalars[0]
