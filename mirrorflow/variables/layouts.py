"""How one value is spread over the replicas, so that none of them holds all of it."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any, Protocol

import tensorflow as tf

Shape = tuple[int, ...]

#: How far a border may move, as a part of one replica's share, to avoid a cut or follow a row.
_SLACK = 0.04


class Layout(Protocol):
    def part(self, whole: tf.Tensor, replica: int) -> tf.Tensor: ...

    def joined(self, parts: Sequence[Any]) -> tf.Tensor:
        """The inverse of `part`, given every replica's."""

    def is_mirrored(self) -> bool:
        """Eagerly: whether each part is the whole just now."""


@dataclasses.dataclass(frozen=True)
class Addends:
    """While the variable `apart` is true, each replica holds one term of a sum. Else the sum."""

    apart: tf.Variable

    def part(self, whole: tf.Tensor, replica: int) -> tf.Tensor:
        return tf.where(self.apart, tf.zeros_like(whole), whole) if replica else whole

    def joined(self, parts: Sequence[Any]) -> tf.Tensor:
        return tf.where(self.apart, tf.add_n(list(parts)), parts[0])

    def is_mirrored(self) -> bool:
        return not self.apart


@dataclasses.dataclass(frozen=True)
class Pieces:
    """Replica `i` holds the rows from `bounds[i]` to `bounds[i + 1]`.

    The first `depth` axes together count the rows. A lone owner's piece has the whole's shape.
    """

    shape: Shape
    depth: int
    bounds: tuple[int, ...]

    @classmethod
    def whole(cls, shape: Shape, owner: int, replicas: int) -> "Pieces":
        return cls(shape, 0, tuple(int(border > owner) for border in range(replicas + 1)))

    @property
    def owners(self) -> list[int]:
        return [i for i, (start, end) in enumerate(itertools.pairwise(self.bounds)) if start < end]

    def is_mirrored(self) -> bool:
        return False

    @property
    def is_cut(self) -> bool:
        return self.depth > 0

    @property
    def empty_shape(self) -> Shape:
        """Of the part of a replica that owns nothing. It has the rank of the others."""
        return (0,) * (len(self.shape) - max(self.depth - 1, 0))

    def part(self, whole: Any, replica: int) -> Any:
        """Of a tensor or, for an owner, of `tf.IndexedSlices`."""
        start, end = self.bounds[replica : replica + 2]
        if start == end:
            return tf.zeros(self.empty_shape, whole.dtype)
        if not self.is_cut:
            return whole
        if isinstance(whole, tf.IndexedSlices):
            return self._sparse_part(whole, start, end)
        return tf.reshape(whole, [-1, *self.shape[self.depth :]])[start:end]

    def _sparse_part(self, slices: tf.IndexedSlices, start: int, end: int) -> tf.IndexedSlices:
        """The rows of others become zeros, since dropping them would change size each step."""
        row, per_index = self.shape[self.depth :], math.prod(self.shape[1 : self.depth])
        firsts = tf.cast(slices.indices, tf.int64)[:, None] * per_index - start
        indices = tf.reshape(firsts + tf.range(per_index, dtype=tf.int64), [-1])
        own = (indices >= 0) & (indices < end - start)
        values = tf.reshape(slices.values, [-1, *row])
        return tf.IndexedSlices(
            tf.where(tf.reshape(own, [-1] + [1] * len(row)), values, tf.zeros([], values.dtype)),
            tf.clip_by_value(indices, 0, end - start - 1),
            tf.constant([end - start, *row], tf.int64),
        )

    def joined(self, parts: Sequence[Any]) -> tf.Tensor:
        """Only the owners' parts are looked at."""
        pieces = [parts[owner] for owner in self.owners]
        return tf.reshape(tf.concat(pieces, 0), self.shape) if self.is_cut else pieces[0]


def cut_evenly(shapes: Sequence[Shape], replicas: int) -> list[Pieces]:
    """Lays the tensors end to end and gives each replica one stretch, so few tensors are cut."""
    edges = [0, *itertools.accumulate(map(math.prod, shapes))]
    share = edges[-1] / replicas
    slack = _SLACK * share

    def border(ideal: float) -> float:
        nearest = min(edges, key=lambda edge: abs(edge - ideal))
        return nearest if abs(nearest - ideal) <= slack else ideal

    borders = [border(share * replica) for replica in range(replicas + 1)]
    layouts = []
    for shape, first in zip(shapes, edges, strict=False):
        depth = next((d for d in range(1, len(shape)) if math.prod(shape[d:]) <= slack), len(shape))
        rows, width = math.prod(shape[:depth]), max(math.prod(shape[depth:]), 1)
        bounds = tuple(min(max(round((b - first) / width), 0), rows) for b in borders)
        layout = Pieces(shape, depth, bounds)
        if len(layout.owners) < 2:
            layout = Pieces.whole(shape, next(iter(layout.owners), 0), replicas)
        layouts.append(layout)
    return layouts


def deal_whole(shapes: Sequence[Shape], replicas: int) -> list[Pieces]:
    """Gives each tensor, largest first, to the replica that has least."""
    load, layouts = [0] * replicas, {}
    for index, shape in sorted(enumerate(shapes), key=lambda item: -math.prod(item[1])):
        owner = load.index(min(load))
        load[owner] += math.prod(shape)
        layouts[index] = Pieces.whole(shape, owner, replicas)
    return [layouts[index] for index in range(len(shapes))]
