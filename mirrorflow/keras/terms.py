"""Reads from a traced scalar how the replicas' values of it make up the global batch's."""

import enum
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from mirrorflow._tf import graphs
from mirrorflow.keras.row_wise import reduces_first_axis

_TRANSPARENT = {"Cast", "Identity", "Neg", "Reshape", "Squeeze", "StopGradient"}
_ADDITIONS = {"Add", "AddN", "AddV2", "Pack", "Sub"}
_DIVISIONS = {"DivNoNan", "RealDiv"}


class Kind(enum.Enum):
    #: Not computed from the batch, so the same on every replica.
    FIXED = enum.auto()
    MEAN = enum.auto()
    SUM = enum.auto()
    UNKNOWN = enum.auto()


class Terms:
    """Classifies scalars by the ops that lead to them from `batch`, which has `rows` rows."""

    def __init__(self, batch: Sequence[Any], rows: int | None) -> None:
        self._rows = rows
        self._graph = graphs.current_graph()
        tensors = tf.nest.flatten(batch, expand_composites=True)
        self._batch = {tensor.op for tensor in tensors if tf.is_symbolic_tensor(tensor)}
        self._from_batch = dict.fromkeys(self._batch, True)

    def kind(self, term: tf.Tensor) -> Kind:
        if not (tf.is_symbolic_tensor(term) and term.graph is self._graph):
            return Kind.UNKNOWN
        if not self._depends_on_batch(term.op):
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
            if op in seen or not self._depends_on_batch(op):
                continue
            seen.add(op)
            if not (op.type in ("Max", "Mean", "Min", "Sum") and reduces_first_axis(op)):
                if op in self._batch:
                    return False
                pending += [operand.op for operand in op.inputs]
        return True

    def _is_row_count(self, value: tf.Tensor) -> bool:
        if self._rows is not None:
            return bool(value.shape.rank == 0 and tf.get_static_value(value) == self._rows)
        while value.op.type in _TRANSPARENT:
            value = value.op.inputs[0]
        op = value.op
        is_size = op.type == "StridedSlice" and op.inputs[0].op.type == "Shape"
        return bool(is_size and tf.get_static_value(op.inputs[1]) == 0)

    def _depends_on_batch(self, root: tf.Operation) -> bool:
        known, pending = self._from_batch, [root]
        while pending:  # A deep model would overflow the stack.
            op = pending[-1]
            sources = [] if op in known else [operand.op for operand in op.inputs]
            missing = [source for source in sources if source not in known]
            if missing:
                pending += missing
            else:
                known.setdefault(pending.pop(), any(known[source] for source in sources))
        return known[root]
