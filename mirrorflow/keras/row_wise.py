"""Proves, from its trace, that a function treats each row of a batch by itself."""

import enum
import weakref
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

ELEMENTWISE = set(
    """Abs Acos Add AddN AddV2 Asin Atan Atan2 BiasAdd Bitcast BitwiseAnd
    Cast Ceil CheckNumerics ClipByValue
    Cos Cosh DivNoNan Elu EnsureShape Equal Erf Exp Expm1 Floor FloorDiv FloorMod Greater
    GreaterEqual Identity IsFinite IsInf IsNan LeakyRelu Less LessEqual Lgamma Log Log1p
    LogicalAnd LogicalNot LogicalOr Maximum Minimum Mul MulNoNan Neg NotEqual OnesLike Pow
    RealDiv Reciprocal Relu Relu6 Round Rsqrt SelectV2 Sigmoid Sign Sin Sinh Softplus Sqrt
    Square SquaredDifference StopGradient Sub Tan Tanh Xdivy Xlog1py Xlogy ZerosLike""".split()  # noqa: SIM905
)
_ALONG_AXES = {"All", "Any", "ArgMax", "ArgMin", "Cumsum", "Max", "Mean", "Min", "Prod", "Sum"}
_ALONG_LAST_AXIS = {"LogSoftmax", "Softmax", "TopKV2"}
_ROW_BY_ROW = {"InTopKV2", "SoftmaxCrossEntropyWithLogits", "SparseSoftmaxCrossEntropyWithLogits"}
#: Their first input has the rows, and any others are weights.
_LAYERS = {"AvgPool", "Conv2D", "DepthwiseConv2dNative", "MatMul", "MaxPool"}

#: Keras's own functions that look across the batch.
_ACROSS_ROWS = (keras.losses.circle, keras.losses.dice, keras.losses.tversky)

_verdicts: weakref.WeakKeyDictionary[Any, dict[str, bool]] = weakref.WeakKeyDictionary()


class _Value(enum.Enum):
    FIXED = enum.auto()
    #: Computed from shapes, and so from the number of rows.
    SIZE = enum.auto()
    ROWS = enum.auto()
    MIXED = enum.auto()


def is_stock(fn: Any, options: dict[str, Any], y_pred: Any) -> bool:
    """Whether `fn` is one of Keras's per-example losses or metrics, along a later axis."""
    if not getattr(fn, "__module__", "").startswith("keras.src.") or isinstance(fn, keras.Loss):
        return False
    rank = getattr(getattr(y_pred, "shape", None), "rank", None)
    axis = options.get("axis", -1)
    along_later_axis = isinstance(axis, int) and rank is not None and axis not in (0, -rank)
    return fn not in _ACROSS_ROWS and along_later_axis


def is_row_wise(owner: Any, fn: Callable[..., Any], *arguments: Any) -> bool:
    """Whether row i of `fn(*arguments)` depends on row i alone. Remembered for `owner`."""
    leaves = keras.tree.flatten(arguments)
    if not all(isinstance(leaf, tf.Tensor) and leaf.shape.rank for leaf in leaves):
        return False
    specs = [tf.TensorSpec([None, *leaf.shape[1:]], leaf.dtype) for leaf in leaves]
    verdicts = _verdicts.setdefault(owner, {})
    if repr(specs) not in verdicts:
        traced = tf.function(
            lambda *tensors: fn(*keras.tree.pack_sequence_as(arguments, tensors)), autograph=False
        )
        try:
            verdicts[repr(specs)] = _prove(traced.get_concrete_function(*specs).graph, len(specs))
        except Exception:  # It may work only eagerly, or on a fixed batch size.
            verdicts[repr(specs)] = False
    return verdicts[repr(specs)]


def _prove(graph: tf.Graph, arguments: int) -> bool:
    values = {tensor.op: _Value.ROWS for tensor in graph.inputs[:arguments]}
    for captured, placeholder in graph.captures:
        if tf.is_symbolic_tensor(captured) and captured.dtype != tf.resource:
            values[placeholder.op] = _Value.MIXED
    for op in graph.get_operations():
        if op not in values:
            values[op] = _result(op, [values[operand.op] for operand in op.inputs])
    return all(values[output.op] is _Value.ROWS for output in graph.outputs)


def _result(op: tf.Operation, operands: list[_Value]) -> _Value:
    if _Value.MIXED in operands:
        return _Value.MIXED
    if _Value.ROWS not in operands:
        return _Value.SIZE if _Value.SIZE in operands else _Value.FIXED
    if op.type in ("Shape", "Size"):
        return _Value.SIZE
    if op.type == "Reshape":
        kept = operands[0] is _Value.ROWS and _keeps_rows_whole(op)
    elif op.type == "BroadcastTo":
        kept = operands[0] is _Value.ROWS and op.inputs[0].shape.rank == op.outputs[0].shape.rank
    else:
        kept = _Value.SIZE not in operands and _keeps_rows(op, operands)
    return _Value.ROWS if kept else _Value.MIXED


def _keeps_rows_whole(reshape: tf.Operation) -> bool:
    (before, shape), (after,) = reshape.inputs, reshape.outputs
    if not (before.shape.rank and after.shape.rank):
        return False
    if shape.op.type == "Shape" and shape.op.inputs[0].shape[0] is None:
        return True  # It takes the shape of other rows.
    sizes = list(after.shape)
    if shape.op.type == "Pack":
        sizes = [
            size or _known_size(part) for size, part in zip(sizes, shape.op.inputs, strict=True)
        ]
    old, new = before.shape[1:].num_elements(), tf.TensorShape(sizes[1:]).num_elements()
    return bool(old and new and old % new == 0)


def _known_size(size: tf.Tensor) -> int | None:
    """The value of `tf.shape(x)[i]`, where that is static."""
    op = size.op
    if op.type != "StridedSlice" or op.inputs[0].op.type != "Shape":
        return None
    index, shape = _known_index(op.inputs[1]), op.inputs[0].op.inputs[0].shape
    return None if index is None or shape.rank is None else shape[index]


def _known_index(index: tf.Tensor) -> int | None:
    """TensorFlow writes the last axis as `rank - 1`, and does not fold that."""
    op = index.op
    if op.type == "Pack":
        return _known_index(op.inputs[0])
    if op.type == "Sub":
        left, right = map(_known_index, op.inputs)
        return None if left is None or right is None else left - right
    value = tf.get_static_value(index)
    return None if value is None else int(np.ravel(value)[0])


def _keeps_rows(op: tf.Operation, operands: list[_Value]) -> bool:
    rank, result_rank = op.inputs[0].shape.rank, op.outputs[0].shape.rank if op.outputs else None
    has_rows = [operand is _Value.ROWS for operand in operands]
    if not result_rank:
        return False
    if op.type in ELEMENTWISE:
        return all(
            t.shape.rank == result_rank if rows else _spreads_over_rows(t, result_rank)
            for t, rows in zip(op.inputs, has_rows, strict=True)
        )
    if op.type == "Select":
        return all(has_rows)
    if op.type == "GatherV2" and op.get_attr("batch_dims") > 0:
        return all(has_rows[:2])
    if op.type in _ROW_BY_ROW:
        return all(has_rows[:2])
    if op.type == "ConcatV2":
        return all(has_rows[:-1]) and not _is_first(tf.get_static_value(op.inputs[-1]), rank)
    if op.type == "Pack":
        return all(has_rows) and not _is_first(op.get_attr("axis"), result_rank)
    if op.type == "GatherV2" and has_rows == [False, True, False]:
        return not op.get_attr("batch_dims") and _is_first(tf.get_static_value(op.inputs[2]), rank)
    if not rank or any(has_rows[1:]):
        return False
    if op.type in _ALONG_AXES:
        return not reduces_first_axis(op)
    if op.type in _ALONG_LAST_AXIS:
        return bool(rank > 1)
    if op.type in _LAYERS:
        return op.type != "MatMul" or not op.get_attr("transpose_a")
    if op.type == "ExpandDims":
        return not _is_first(tf.get_static_value(op.inputs[1]), result_rank)
    if op.type in ("OneHot", "Unpack"):
        return not _is_first(op.get_attr("axis"), max(rank, result_rank))
    if op.type == "Squeeze":
        return bool(op.get_attr("squeeze_dims")) and not _is_first(
            op.get_attr("squeeze_dims"), rank
        )
    return op.type == "StridedSlice" and _takes_all_rows(op)


def _spreads_over_rows(fixed: tf.Tensor, rank: int) -> bool:
    return fixed.shape.rank is not None and (fixed.shape.rank < rank or fixed.shape[0] == 1)


def _takes_all_rows(op: tf.Operation) -> bool:
    begin, end, ellipsis, new_axis, shrink = (
        op.get_attr(f"{name}_mask")
        for name in ("begin", "end", "ellipsis", "new_axis", "shrink_axis")
    )
    strides = tf.get_static_value(op.inputs[3])
    if strides is None:
        return False
    if ellipsis & 1:
        return bool(len(strides) - 1 - new_axis.bit_count() < op.inputs[0].shape.rank)
    return bool(begin & end & 1 and not (new_axis | shrink) & 1 and strides[0] == 1)


def reduces_first_axis(op: tf.Operation) -> bool:
    """Also true if the axes are not known."""
    return _is_first(tf.get_static_value(op.inputs[1]), op.inputs[0].shape.rank)


def _is_first(axes: Any, rank: int | None) -> bool:
    return axes is None or rank is None or any(a in (0, -rank) for a in np.ravel(axes))
