"""Reads from a traced scalar how the replicas' values of it make up the global batch's."""

import enum
import functools
import operator
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from mirrorflow._tf import graphs
from mirrorflow.keras.row_wise import reduces_first_axis

_TRANSPARENT = {"Cast", "Identity", "Neg", "Reshape", "Squeeze", "StopGradient"}
_ADDITIONS = {"Add", "AddN", "AddV2", "Pack", "Sub"}
_DIVISIONS = {"DivNoNan", "RealDiv"}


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

    def kind(self, term: tf.Tensor) -> Kind:
        if not (tf.is_symbolic_tensor(term) and term.graph is self._graph):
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
        if op.type in _DIVISIONS and kinds[0] is Kind.SUM and self._is_row_count(op.inputs[1]):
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

    def _is_row_count(self, value: tf.Tensor) -> bool:
        if self._rows is not None:
            return bool(value.shape.rank == 0 and tf.get_static_value(value) == self._rows)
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
