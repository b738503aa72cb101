"""Follows the content of small integer tensors, since ops take shapes as values."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from mirrorflow.partition import sizes, slices
from mirrorflow.partition.graph.nodes import Content, Node, Value
from mirrorflow.partition.sizes import Dim

_LARGEST = 16
_TYPES = (tf.int32, tf.int64)


def of_outputs(node: Node) -> list[Content | None]:
    """What is known of each output's elements."""
    if node.op in ("StringSplit", "StringSplitV2") and node.inputs[0].shape:
        return [None, None, np.array([node.inputs[0].shape[0], None], object)]
    if node.op in _OPS and node.outputs[0].dtype in _TYPES:
        try:
            found = _OPS[node.op](node, *map(_elements, node.inputs))
        # NumPy raises these for content that is not known, or that the kernel will refuse.
        except (TypeError, ValueError, IndexError, AttributeError):
            pass
        else:
            arrays = [np.array(one, object) for one in found]
            if len(arrays) == len(node.outputs) and all(a.size <= _LARGEST for a in arrays):
                return [_in_range(array, node.outputs[0].dtype) for array in arrays]
    return [None] * len(node.outputs)


def _in_range(array: Content, dtype: tf.DType) -> Content:
    """The kernel would wrap a larger number around."""
    is_out = [
        isinstance(n, int) and not dtype.min <= n <= dtype.max for n in array.ravel().tolist()
    ]
    return np.where(np.reshape(is_out, array.shape), None, array)  # type: ignore[call-overload,no-any-return]


def of_tensor(tensor: tf.Tensor) -> Content | None:
    is_small = tensor.dtype in _TYPES and tensor.shape.num_elements() <= _LARGEST
    return np.array(tensor.numpy()).astype(object) if is_small else None


def _elements(value: Value) -> Content | None:
    """A small tensor of which only the shape is known is all None."""
    if value.content is not None or value.shape is None or value.dtype not in _TYPES:
        return value.content
    count = sizes.product(value.shape)
    is_small = isinstance(count, int) and count <= _LARGEST
    return np.full(value.shape, None, object) if is_small else None  # type: ignore[arg-type]


def _ints(content: Any) -> Any:
    return np.array(content, np.int64).tolist()


def _each(fn: Callable[[Any, Any], Dim | None]) -> Callable[..., list[Any]]:
    known = np.frompyfunc(lambda a, b: None if a is None or b is None else fn(a, b), 2, 1)
    return lambda node, a, b: [known(a.copy(), b.copy())]


def _floor_divide(a: Dim, b: Dim) -> Dim | None:
    return a // b if isinstance(a, int) and isinstance(b, int) and b else sizes.quotient(a, b)


def _remainder(a: Dim, b: Dim) -> Dim | None:
    return a % b if isinstance(a, int) and isinstance(b, int) and b else None


def _larger(a: Dim, b: Dim) -> Dim | None:
    return a if sizes.is_at_least(a, b) else b if sizes.is_at_least(b, a) else None


def _smaller(a: Dim, b: Dim) -> Dim | None:
    return b if sizes.is_at_least(a, b) else a if sizes.is_at_least(b, a) else None


def _literal(node: Node) -> list[Any]:
    if np.prod(node.outputs[0].declared or ()) > _LARGEST:  # type: ignore[arg-type]
        return []
    return [node.outputs[0].literal().astype(object)]


def _shape(node: Node) -> tuple[Dim, ...]:
    value = node.inputs[0]
    return tuple(None if value.is_container else value.shape)  # type: ignore[arg-type]


def _reduced(fn: Callable[..., Any]) -> Callable[..., list[Any]]:
    return lambda node, x, axes: [
        fn(x + 0, tuple(_ints(axes.ravel())), keepdims=node.get("keep_dims"))
    ]


def _range(node: Node, *bounds: Content) -> list[Any]:
    return [[*range(*map(_ints, bounds))[: _LARGEST + 1]]]


def _filled(node: Node, shape: Content, value: Content) -> list[Any]:
    return [np.full(_ints(shape), value.item(), object)] if shape.prod() <= _LARGEST else []


def _stitched(node: Node, *parts: Content) -> list[Any]:
    found: dict[int, Any] = {}
    for indices, values in zip(parts, parts[len(parts) // 2 :], strict=False):
        if indices.shape != values.shape:
            return []
        found.update(zip(_ints(indices.ravel()), values.flat, strict=True))
    return [[found.get(index) for index in range(max(found, default=-1) + 1)]]


def _offsets(node: Node, axis: Content, *shapes: Content) -> list[Any]:
    offsets = [np.zeros(len(shape), object) for shape in shapes]
    for before, offset, shape in zip(offsets, offsets[1:], shapes, strict=False):
        offset[axis.item()] = before[axis.item()] + shape[axis.item()]
    return offsets


def _slice(node: Node, x: Content, begin: Content, size: Content) -> list[Any]:
    bounds = zip(_ints(begin), _ints(size), strict=True)
    return [x[tuple(slice(start, None if n < 0 else start + n) for start, n in bounds)]]


def _strided(node: Node, x: Content, *bounds: Content) -> list[Any]:
    return [x[slices.as_index(node, *map(_ints, bounds))]]


def _gathered(node: Node, x: Content, indices: Content, axis: Content) -> list[Any]:
    return [] if node.get("batch_dims") else [x.take(_ints(indices), _ints(axis))]


def _broadcast_axes(node: Node, *given: Content) -> list[Any]:
    shapes = [*map(_ints, given)]
    if shapes[0] == shapes[1]:
        return [[], []]
    rank = len(np.broadcast_shapes(*shapes))
    padded = ([1] * (rank - len(shape)) + shape for shape in shapes)
    return [[axis for axis, size in enumerate(shape) if size == 1] for shape in padded]


_OPS: dict[str, Callable[..., list[Any]]] = {
    "Const": _literal,
    "Shape": lambda node, _: [_shape(node)],
    "Size": lambda node, _: [sizes.product(_shape(node))],
    "Rank": lambda node, _: [len(_shape(node))],
    "Identity": lambda node, x: [x.copy()],
    "Cast": lambda node, x: [x.copy()],
    "AddV2": _each(operator.add),
    "Add": _each(operator.add),
    "Sub": _each(lambda a, b: a + b * -1),
    "Neg": lambda node, x: [x * -1],
    "Mul": _each(operator.mul),
    "FloorDiv": _each(_floor_divide),
    "FloorMod": _each(_remainder),
    "Maximum": _each(_larger),
    "Minimum": _each(_smaller),
    "Prod": _reduced(np.prod),
    "Sum": _reduced(np.sum),
    "Range": _range,
    "Fill": _filled,
    "Pack": lambda node, *parts: [np.stack([part.copy() for part in parts], node.get("axis"))],
    "Unpack": lambda node, x: [*np.moveaxis(x.copy(), node.get("axis"), 0)],
    "ConcatV2": lambda node, *parts: [np.concatenate(parts[:-1], _ints(parts[-1]))],
    "ConcatOffset": _offsets,
    "Reshape": lambda node, x, shape: [x.reshape(_ints(shape))],
    "ExpandDims": lambda node, x, axis: [np.expand_dims(x.copy(), _ints(axis))],
    "Squeeze": lambda node, x: [x.squeeze(tuple(node.get("squeeze_dims")) or None)],
    "Transpose": lambda node, x, order: [x.transpose(_ints(order))],
    "Slice": _slice,
    "StridedSlice": _strided,
    "GatherV2": _gathered,
    "DynamicStitch": _stitched,
    "BroadcastGradientArgs": _broadcast_axes,
    "InvertPermutation": lambda node, order: [np.argsort(_ints(order)).tolist()],
}
