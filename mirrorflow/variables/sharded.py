"""A variable that is split on its first axis, whose lookups and scatters move only their rows."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from mirrorflow._tf import graphs
from mirrorflow._tf.autograph import unconverted
from mirrorflow._tf.slices import SlicedBase, rows_of, whole_twin
from mirrorflow._tf.strategies import strategy_of
from mirrorflow._tf.variables import scratch_variable
from mirrorflow.errors import ContextError
from mirrorflow.variables.policies import Policy, cannot_export, position
from mirrorflow.variables.variable import PartedVariable
from mirrorflow.variables.writes import Write


class ShardedPolicy(Policy):
    """In `extended.update`, every sharded variable is one of its shards. Else it is whole."""

    @staticmethod
    def is_shard(variable: Any) -> bool:
        index, peers = position(variable)
        return index is not None and peers is None

    def component(self, variable: Any) -> tf.Variable:
        if not self.is_shard(variable):
            raise ContextError(
                f"Expected one handle for variable {variable.name!r}, but it has "
                f"{len(variable.values)} shards. Use its own methods, or its `variables`."
            )
        return super().component(variable)

    def source(self, variable: Any) -> Any:
        return self.component(variable) if self.is_shard(variable) else self.whole(variable)

    def whole(self, variable: Any) -> Any:
        cannot_export(variable, "read")
        return tf.concat([shard.value() for shard in variable.values], 0)

    def write(self, variable: Any, write: Write) -> Any:
        if self.is_shard(variable):
            return write.to(self.component(variable))
        return self.write_whole(variable, write)

    def write_whole(self, variable: Any, write: Write) -> Any:
        write = write.flattened(variable)
        if not (write.is_sparse or variable.shape.is_compatible_with(write.values.shape)):
            raise ValueError(
                f"Expected a value of shape {variable.shape} for variable {variable.name!r}, "
                f"received shape {write.values.shape}."
            )
        return self._write_each(variable, [*map(write.using, variable.split(write.operand))])


@unconverted
class ShardedVariable(SlicedBase, PartedVariable):
    """What `tf.Variable(...)` returns where a `variable_partitioner` asks for several shards.

    It reads, writes, differentiates and saves as one variable. Valid in every context.

    Args:
      variables: the shards, in order. They differ only in the size of their first axis.
      name: that of the whole.
    """

    def __init__(self, variables: Sequence[tf.Variable], name: str = "ShardedVariable") -> None:
        shards = list(variables)
        kinds = [_kind(shard) for shard in shards]
        if not shards or None in kinds or len(set(kinds)) > 1:
            raise ValueError(
                "Expected variables of one dtype, whose shapes differ only in the first axis, "
                f"received {[getattr(shard, 'shape', shard) for shard in shards]!s:.200}. Split "
                "one value by its rows."
            )
        #: Each shard's first row, and then the number of rows.
        self.offsets = (0, *itertools.accumulate(shard.shape[0] for shard in shards))
        first = shards[0]
        whole = whole_twin(first, name, tf.TensorShape([self.offsets[-1], *first.shape[1:]]))
        devices = [shard.device for shard in shards]
        PartedVariable.__init__(
            self, strategy_of(first), shards, devices, ShardedPolicy(), first.aggregation, whole
        )

    @property
    def variables(self) -> list[tf.Variable]:
        """The shards."""
        return [self.primary] if graphs.is_saving() else list(self.values)

    @property
    def _is_whole(self) -> bool:
        return not (graphs.is_saving() or ShardedPolicy.is_shard(self))

    def split(self, value: Any) -> list[Any]:
        """Each shard's part of a whole tensor or `tf.IndexedSlices`."""
        if not isinstance(value, tf.IndexedSlices):
            return list(tf.split(value, [shard.shape[0] for shard in self.values]))
        indices = tf.cast(value.indices, tf.int64)
        is_nd = indices.shape.rank == 2
        owners = self._owners(indices[:, 0] if is_nd else indices)
        rows, places = (self._dealt(part, owners) for part in (value.values, indices))
        step = tf.one_hot(0, indices.shape[1], dtype=tf.int64) if is_nd else 1
        return [
            tf.IndexedSlices(values, where - first * step, _sizes(shard.shape))
            for values, where, first, shard in zip(
                rows, places, self.offsets, self.values, strict=False
            )
        ]

    def joined(self, gradients: Sequence[Any]) -> Any:
        """The gradient of the whole, from those of the shards."""
        present = [gradient for gradient in gradients if gradient is not None]
        if not present:
            return None
        if all(isinstance(gradient, tf.IndexedSlices) for gradient in present):
            pairs = [
                pair for pair in zip(gradients, self.offsets, strict=False) if pair[0] is not None
            ]
            indices = [tf.cast(slices.indices, tf.int64) + first for slices, first in pairs]
            values = tf.concat([slices.values for slices in present], 0)
            return tf.IndexedSlices(values, tf.concat(indices, 0), _sizes(self.shape))
        parts = zip(gradients, self.values, strict=True)
        return tf.concat([tf.zeros(s.shape, s.dtype) if g is None else g for g, s in parts], 0)

    def _owners(self, rows: tf.Tensor) -> tf.Tensor:
        """A row out of range goes to the first or last shard, whose op then refuses it."""
        starts = tf.constant([self.offsets[1:-1]], tf.int64)
        found = tf.raw_ops.UpperBound(sorted_inputs=starts, values=tf.reshape(rows, [1, -1]))
        return tf.reshape(found, [-1])

    def _dealt(self, values: tf.Tensor, owners: tf.Tensor) -> list[tf.Tensor]:
        return list(tf.dynamic_partition(values, owners, len(self.values)))

    def sparse_read(self, indices: Any, name: str | None = None) -> tf.Tensor:
        if not self._is_whole:
            return super().sparse_read(indices, name)
        cannot_export(self, "read")
        indices = tf.cast(indices, tf.int64)
        rows = tf.reshape(indices, [-1])
        owners = self._owners(rows)
        wanted = zip(self.values, self._dealt(rows, owners), self.offsets, strict=False)
        found = [rows_of(shard, own - first) for shard, own, first in wanted]
        flat = _in_order(found, self._dealt(tf.range(tf.size(rows)), owners))
        row = tf.constant(self.shape.as_list()[1:], tf.int32)
        result = tf.reshape(flat, tf.concat([tf.shape(indices), row], 0), name=name)
        result.set_shape(indices.shape.concatenate(self.shape[1:]))
        return result

    def gather_nd(self, indices: Any, name: str | None = None) -> tf.Tensor:
        indices = tf.cast(indices, tf.int64)
        if not (self._is_whole and indices.shape.rank and indices.shape[-1]):
            return super().gather_nd(indices, name)
        rows = self.sparse_read(indices[..., 0])
        if indices.shape[-1] == 1:
            return rows
        return tf.gather_nd(rows, indices[..., 1:], indices.shape.rank - 1, name)

    def __getitem__(self, where: Any) -> tf.Tensor:
        first, *rest = where if isinstance(where, tuple) and where else [where]
        if not self._is_whole:
            return self.component()[where]
        if (rows := self._rows(first)) is None:
            rows, within = tf.range(self.shape[0]), where
        else:
            within = (slice(None) if isinstance(first, slice) else 0, *rest)
        block = self.sparse_read(rows)
        result = block[within]

        def assign(value: Any, name: str | None = None) -> Any:
            scratch = scratch_variable(self.sparse_read(rows))
            changed = tf.convert_to_tensor(scratch[within].assign(value))
            return self.scatter_update(tf.IndexedSlices(changed, rows), name=name)

        result.assign = assign
        return result

    def _rows(self, index: Any) -> tf.Tensor | None:
        """The rows that an index of the first axis picks, if it is a number or a slice."""
        count = self.shape[0]
        if isinstance(index, slice):
            if any(map(tf.is_tensor, (index.start, index.stop, index.step))):
                return tf.range(count)[index]
            chosen = range(count)[index]
            return chosen.start + chosen.step * tf.range(len(chosen))
        if index is None or index is Ellipsis or isinstance(index, bool | tuple):
            return None
        number = tf.convert_to_tensor(index)
        if number.shape.rank != 0:
            return None
        return tf.where(number < 0, number + count, number)[None]


def _in_order(parts: Sequence[tf.Tensor], places: Sequence[tf.Tensor]) -> tf.Tensor:
    """No place comes twice, which TensorFlow's own gradient would spend many ops to allow for."""

    @tf.custom_gradient
    def stitch(*values: tf.Tensor) -> tuple[tf.Tensor, Callable[[Any], list[tf.Tensor]]]:
        def backward(upstream: Any) -> list[tf.Tensor]:
            dense = tf.convert_to_tensor(upstream)
            return [tf.gather(dense, own) for own in places]

        return tf.dynamic_stitch(places, values), backward

    return stitch(*parts) if parts[0].dtype.is_floating else tf.dynamic_stitch(places, parts)


def _sizes(shape: tf.TensorShape) -> tf.Tensor:
    return tf.constant(shape.as_list(), tf.int64)


def _kind(shard: Any) -> Any:
    is_usable = (
        isinstance(shard, tf.Variable) and shard.shape.rank and shard.shape.is_fully_defined()
    )
    return (shard.dtype, tuple(shard.shape[1:])) if is_usable else None


def with_shards(
    gradient: Callable[[list[Any]], Sequence[Any]], sources: Sequence[Any]
) -> list[Any]:
    """Calls `gradient` on the shards in place of each sharded source, and joins its results."""
    groups = [one.variables if isinstance(one, ShardedVariable) else [one] for one in sources]
    found = iter(gradient([part for group in groups for part in group]))
    results = [[next(found) for _ in group] for group in groups]
    return [
        source.joined(parts) if len(parts) > 1 else parts[0]
        for source, parts in zip(sources, results, strict=True)
    ]
