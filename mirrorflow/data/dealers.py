"""Ways to turn a dataset into a stream of shares, one for each replica in turn."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import tensorflow as tf

from mirrorflow._tf.autograph import unconverted
from mirrorflow._tf.data import Layout, dataset_from, variant_of
from mirrorflow.data import batches


class Dealer(Protocol):
    #: The type of each local replica's share.
    share_specs: list[Any]

    def deal(self, dataset: tf.data.Dataset) -> tf.data.Dataset: ...

    def take_back(self, shares: Sequence[Any]) -> list[Any]:
        """Eagerly turns shares that were not used into the elements that they came from."""

    def steps(self, elements: tf.Tensor) -> tf.Tensor:
        """How many steps this many elements make."""


def map_elements(dataset: tf.data.Dataset, fn: Callable[[Any], Any]) -> tf.data.Dataset:
    """Like `dataset.map`, but `fn` gets each element whole, even a tuple."""
    is_tuple = type(dataset.element_spec) is tuple
    return dataset.map(unconverted(lambda *parts: fn(parts if is_tuple else parts[0])))


def retyped(dataset: tf.data.Dataset, spec: Any) -> tf.data.Dataset:
    """The same elements, under a type that says less about their shapes."""
    layout = Layout(spec)

    def loosen(element: Any) -> Any:
        shapes = layout.attributes["output_shapes"]
        tensors = layout.tensors(element)
        return tuple(map(tf.compat.v1.placeholder_with_default, tensors, shapes))

    return dataset_from(variant_of(map_elements(dataset, loosen)), spec)


def in_turn(
    dataset: tf.data.Dataset, shares_of: Callable[[Any], Sequence[Any]], spec: Any
) -> tf.data.Dataset:
    """Replaces each element by its shares, of type `spec`."""
    layout = Layout(spec)

    # Shares differ in shape, so they are boxed to pass through `unbatch`. That is several times
    # faster than `flat_map`, which starts an iterator for each element.
    def box(element: Any) -> tf.Tensor:
        shares = map(layout.tensors, shares_of(element))
        return tf.stack([tf.raw_ops.OptionalFromValue(components=share) for share in shares])

    def unbox(boxed: tf.Tensor) -> Any:
        return tuple(tf.raw_ops.OptionalGetValue(optional=boxed, **layout.attributes))

    stream = map_elements(map_elements(dataset, box).unbatch(), unbox)
    return dataset_from(variant_of(stream), spec)


class SplitBatches:
    """Splits each global batch into `count` shares for `replicas` local replicas.

    With `first`, only the `replicas` shares from that index on are delivered.
    """

    def __init__(self, spec: Any, replicas: int, count: int, first: int | None = None) -> None:
        self._count = count
        self._kept = slice(None) if first is None else slice(first, first + replicas)
        self._steps_per_batch = count // replicas if first is None else 1
        self._stream_spec = spec
        self.share_specs = [spec]
        if count > 1:
            rows = batches.static_rows(spec)
            sizes = [None] * count if rows is None else batches.share_sizes(rows, count)
            sizes = sizes[self._kept]
            self._stream_spec = batches.with_rows(spec, _common(sizes))
            self.share_specs = [
                batches.with_rows(spec, _common(sizes[replica::replicas]))
                for replica in range(replicas)
            ]

    def deal(self, dataset: tf.data.Dataset) -> tf.data.Dataset:
        if self._count == 1:
            return dataset
        return in_turn(
            dataset, lambda batch: batches.split(batch, self._count)[self._kept], self._stream_spec
        )

    def take_back(self, shares: Sequence[Any]) -> list[Any]:
        if self._count == 1:
            return list(shares)
        starts = range(0, len(shares), self._count)
        return [batches.join(shares[start : start + self._count]) for start in starts]

    def steps(self, elements: tf.Tensor) -> tf.Tensor:
        return elements * self._steps_per_batch


def _common(sizes: Sequence[int | None]) -> int | None:
    return sizes[0] if len(set(sizes)) == 1 else None


class WholeBatches:
    """Gives each replica a whole element. With `pad`, empty batches complete the last step."""

    def __init__(self, spec: Any, replicas: int, *, pad: bool) -> None:
        self._pad = pad and replicas > 1
        self._replicas = replicas
        self.share_specs = [batches.with_rows(spec, None) if self._pad else spec] * replicas

    def deal(self, dataset: tf.data.Dataset) -> tf.data.Dataset:
        if not self._pad:
            return dataset
        # Padding that is left over does not reach the last replica, so it makes no step.
        return _padded(dataset, self._replicas - 1)

    def take_back(self, shares: Sequence[Any]) -> list[Any]:
        return [share for share in shares if not batches.is_empty(share)]

    def steps(self, elements: tf.Tensor) -> tf.Tensor:
        return (elements + self._replicas - 1) // self._replicas


def _padded(dataset: tf.data.Dataset, count: int) -> tf.data.Dataset:
    spec = batches.with_rows(dataset.element_spec, None)
    nothing = tf.data.Dataset.from_tensors(batches.empty(dataset.element_spec))
    return retyped(dataset, spec).concatenate(retyped(nothing, spec).repeat(count))


def side_by_side(datasets: Sequence[tf.data.Dataset]) -> tf.data.Dataset:
    """One element of each dataset in turn. Those that end early give empty batches."""
    counts = {tf.get_static_value(dataset.cardinality()) for dataset in datasets}
    if len(counts) == 1 and counts.isdisjoint({None, tf.data.UNKNOWN_CARDINALITY}):
        return in_turn(tf.data.Dataset.zip(*datasets), list, datasets[0].element_spec)
    spec = batches.with_rows(datasets[0].element_spec, None)

    def flagged(dataset: tf.data.Dataset, flag: bool) -> tf.data.Dataset:
        return map_elements(retyped(dataset, spec), lambda element: (flag, element))

    nothing = flagged(tf.data.Dataset.from_tensors(batches.empty(spec)), False).repeat()
    rounds = tf.data.Dataset.zip(*(flagged(d, True).concatenate(nothing) for d in datasets))
    rounds = rounds.take_while(unconverted(lambda *pairs: tf.reduce_any([p[0] for p in pairs])))
    return in_turn(rounds, lambda pairs: [element for _, element in pairs], spec)
