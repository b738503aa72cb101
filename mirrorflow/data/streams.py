"""Dataset transformations that are traced once per element type, however often they are used."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from mirrorflow._tf.data import Layout, dataset_from, trace, variant_of
from mirrorflow.data.generated import mapped

# Elements of different shapes are boxed, so that one tensor can hold several.
_BOX = tf.TensorSpec([], tf.variant)
_BOXES = Layout(tf.TensorSpec([None], tf.variant))
_TRACES_KEPT = 256


def retyped(dataset: tf.data.Dataset, spec: Any) -> tf.data.Dataset:
    """The same elements, under a type that says less about their shapes."""
    layout = Layout(spec)
    return mapped(dataset, _identity(layout), layout)


def in_turn(
    dataset: tf.data.Dataset, shares_of: Callable[[Any], Sequence[Any]], spec: Any
) -> tf.data.Dataset:
    """Replaces each element by its shares, of type `spec`."""
    layout = Layout(spec)
    boxes = mapped(dataset, _boxer(Layout(dataset.element_spec), shares_of, layout), _BOXES)
    # Several times faster than `flat_map`, which starts an iterator for each element.
    single = tf.raw_ops.UnbatchDataset(input_dataset=variant_of(boxes), **Layout(_BOX).attributes)
    return mapped(dataset_from(single, _BOX), _unboxer(layout), layout)


def listed(elements: Sequence[Sequence[tf.Tensor]], layout: Layout) -> tf.data.Dataset:
    """A dataset of one or more elements, each given as its flat tensors."""
    return mapped(tf.data.Dataset.from_tensor_slices(_boxed(elements)), _unboxer(layout), layout)


def _boxed(elements: Sequence[Sequence[tf.Tensor]]) -> tf.Tensor:
    boxes = [tf.raw_ops.OptionalFromValue(components=tensors) for tensors in elements]
    # The graph optimizer turns a stack of one into an op that refuses variants.
    return tf.stack(boxes) if boxes[1:] else tf.reshape(boxes[0], [1])


@functools.lru_cache(_TRACES_KEPT)
def _identity(layout: Layout) -> Any:
    return trace(lambda *tensors: [tf.identity(tensor) for tensor in tensors], layout.flat_specs)


@functools.lru_cache(_TRACES_KEPT)
def _boxer(whole: Layout, shares_of: Callable[[Any], Sequence[Any]], share: Layout) -> Any:
    def box(*tensors: tf.Tensor) -> tf.Tensor:
        return _boxed([share.tensors(part) for part in shares_of(whole.element(tensors))])

    return trace(box, whole.flat_specs)


@functools.lru_cache(_TRACES_KEPT)
def _unboxer(layout: Layout) -> Any:
    return trace(lambda box: tf.raw_ops.OptionalGetValue(optional=box, **layout.attributes), [_BOX])
