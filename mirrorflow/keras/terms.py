"""Reads from a traced scalar how the replicas' values of it make up the global batch's."""

import enum
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from mirrorflow._tf import graphs
from mirrorflow.keras.row_wise import ELEMENTWISE, reduces_first_axis

_TRANSPARENT = {"Cast", "Identity", "Neg", "Reshape", "Squeeze", "StopGradient"}
_ADDITIONS = {"Add", "AddN", "AddV2", "Pack", "Sub"}
_DIVISIONS = {"DivNoNan", "RealDiv"}
_CLIPPING = {"ClipByValue", "L2Loss", "Maximum", "Minimum", "Square"}

#: Ops that can be done again, on the global batch's values of their scalar operands.
ARITHMETIC: dict[str, Callable[..., tf.Tensor]] = {
    "Abs": tf.abs,
    "AddN": lambda *operands: tf.add_n(operands),
    "AddV2": tf.add,
    "DivNoNan": tf.math.divide_no_nan,
    "Exp": tf.exp,
    "Log": tf.math.log,
    "Maximum": tf.maximum,
    "Minimum": tf.minimum,
    "Mul": tf.multiply,
    "Neg": tf.negative,
    "Pow": tf.pow,
    "RealDiv": tf.realdiv,
    "Relu": tf.nn.relu,
    "Sqrt": tf.sqrt,
    "Square": tf.square,
    "Sub": tf.subtract,
}


class Kind(enum.IntEnum):
    """Where replicas' traces disagree, as static sizes can make them, the largest holds."""

    #: Not computed from the batch, so the same on every replica.
    FIXED = enum.auto()
    #: Computed from Keras losses, which have the global batch's value and weigh their gradients.
    GLOBAL = enum.auto()
    UNKNOWN = enum.auto()
    MEAN = enum.auto()
    SUM = enum.auto()


class _Source(enum.Flag):
    BATCH = enum.auto()
    GLOBAL = enum.auto()
    VARIABLE = enum.auto()


class Terms:
    """Classifies scalars by the ops that lead to them from `batch`, which has `rows` rows."""

    def __init__(self, batch: Sequence[Any], rows: int | None) -> None:
        self._rows = rows
        self._graph = graphs.current_graph()
        tensors = tf.nest.flatten(batch, expand_composites=True)
        self._batch = {tensor.op for tensor in tensors if tf.is_symbolic_tensor(tensor)}
        self._known = dict.fromkeys(self._batch, _Source.BATCH)

    def mark_global(self, value: tf.Tensor) -> None:
        self._known[value.op] = _Source.GLOBAL

    def is_traced(self, value: Any) -> bool:
        return bool(tf.is_symbolic_tensor(value) and value.graph is self._graph)

    def is_weight(self, value: Any) -> bool:
        """Whether `value` is a weight or an elementwise function of one, and so has no rows."""
        if not self.is_traced(value) or self._sources(value.op) != _Source.VARIABLE:
            return False
        op = value.op
        if op.type == "ReadVariableOp":
            return True
        return op.type in {*ELEMENTWISE, "Softmax", "Transpose"} and any(
            operand.shape.rank == value.shape.rank and self.is_weight(operand)
            for operand in op.inputs
        )

    def was_clipped(self, gradient: Any) -> bool:
        """Whether a gradient was clipped or normalized after the tape returned it."""
        if not (self.is_traced(gradient) and gradient.shape.rank):
            return False
        if gradient.shape.rank == 1 or gradient.shape[0] in (1, self._rows):
            return False  # Values of the forward pass may have this shape too.
        pending, seen = [gradient], set()
        while pending:
            value = pending.pop()
            if value.op in seen or self._sources(value.op) in (_Source(0), _Source.VARIABLE):
                continue
            seen.add(value.op)
            for op in value.consumers():
                if op.type in _CLIPPING or (op.type == "Mul" and op.inputs[0] is op.inputs[1]):
                    return True
            if value.op.type in ELEMENTWISE:
                pending += [t for t in value.op.inputs if t.shape == gradient.shape]
        return False

    def kind(self, term: tf.Tensor) -> Kind:
        if not self.is_traced(term):
            return Kind.UNKNOWN
        sources = self._sources(term.op)
        if _Source.GLOBAL in sources:
            return Kind.GLOBAL if sources == _Source.GLOBAL else Kind.UNKNOWN
        if _Source.BATCH not in sources:
            return Kind.FIXED
        op = term.op
        if op.type in _TRANSPARENT:
            return self.kind(op.inputs[0])
        if op.type in ("Mean", "Sum"):
            inner = self.kind(op.inputs[0])
            if inner is not Kind.UNKNOWN or self._has_lost_rows(op.inputs[0]):
                return inner
            over_rows = reduces_first_axis(op)
            return Kind[op.type.upper()] if over_rows else Kind.UNKNOWN
        if op.type not in {"Mul", *_ADDITIONS, *_DIVISIONS}:
            return Kind.UNKNOWN
        kinds = [self.kind(operand) for operand in op.inputs]
        if op.type in _ADDITIONS:
            # Weights that add up to 1 keep a fixed term as it is, which a sum would repeat.
            alike = {Kind.MEAN if kind is Kind.FIXED else kind for kind in kinds}
            return alike.pop() if len(alike) == 1 else Kind.UNKNOWN
        if op.type in _DIVISIONS and kinds[0] is Kind.SUM and self._is_count(*op.inputs):
            return Kind.MEAN
        if kinds[1] is Kind.FIXED:
            return kinds[0]
        return kinds[1] if op.type == "Mul" and kinds[0] is Kind.FIXED else Kind.UNKNOWN

    def _has_lost_rows(self, value: tf.Tensor) -> bool:
        """Whether every path from the batch to `value` passes a reduction over the rows."""
        pending, seen = [value.op], set()
        while pending:
            op = pending.pop()
            if op in seen or op.type == "Shape" or _Source.BATCH not in self._sources(op):
                continue
            seen.add(op)
            if not (op.type in ("Max", "Mean", "Min", "Sum") and reduces_first_axis(op)):
                if op in self._batch:
                    return False
                pending += [operand.op for operand in op.inputs if operand.shape.rank != 0]
        return True

    def _is_count(self, total: tf.Tensor, value: tf.Tensor) -> bool:
        """Whether `value` is the number of rows, or of the elements that `total` adds up."""
        if self._rows is not None:
            # A size is cast from an integer. A literal may equal it by chance.
            may_be_size = total.op.type == "Sum" and value.op.type == "Cast"
            size = total.op.inputs[0].shape.num_elements() if may_be_size else None
            known = tf.get_static_value(value) if value.shape.rank == 0 else None
            return known is not None and known in (self._rows, size)
        while value.op.type in _TRANSPARENT:
            value = value.op.inputs[0]
        op = value.op
        is_size = op.type == "StridedSlice" and op.inputs[0].op.type == "Shape"
        return bool(is_size and tf.get_static_value(op.inputs[1]) == 0)

    def _sources(self, root: tf.Operation) -> _Source:
        known, pending = self._known, [root]
        while pending:  # A deep model would overflow the stack.
            op = pending[-1]
            operands = [] if op in known else [operand.op for operand in op.inputs]
            missing = [operand for operand in operands if operand not in known]
            if missing:
                pending += missing
                continue
            own = _Source.VARIABLE if op.type == "ReadVariableOp" else _Source(0)
            inherited = (known[operand] for operand in operands)
            known.setdefault(pending.pop(), functools.reduce(operator.or_, inherited, own))
        return known[root]
