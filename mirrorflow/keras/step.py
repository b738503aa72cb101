"""One replica's view of the global batch, during a step of `fit` or `evaluate`."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from mirrorflow._tf import graphs, stack
from mirrorflow.collectives import differentiable
from mirrorflow.core import context
from mirrorflow.core.options import ReduceOp
from mirrorflow.core.protocols import Peers
from mirrorflow.keras.hooks import others
from mirrorflow.keras.rows import Rows, has_rows, map_rows
from mirrorflow.keras.terms import ARITHMETIC, Kind, Terms

_thread = threading.local()


class Step:
    """Made by every replica at the start of a step.

    A loss has the global batch's value on every replica, and this replica's part of the gradient.
    """

    def __init__(self, model: Any, peers: Peers, data: Any) -> None:
        self.model = model
        self.peers = peers
        self.rows = Rows(peers, data)
        self.data = self.rows.filled(data)
        self.terms = Terms([*filter(has_rows, keras.tree.flatten(self.data))], self.rows.known)
        self._trace_key = self.rows.trace_key()
        self._global_values: list[tf.Tensor] = []
        self.has_keras_loss = False
        #: Added losses that were weighed before a model's own `compute_loss` read them.
        self.prepared_losses: list[tf.Tensor] = []
        #: Tensors that were read from the metrics' combined state.
        self.metric_results: list[Any] = []
        #: Whether the running code has been given the rows of all replicas.
        self.sees_all_rows = False

    @staticmethod
    def current() -> "Step | None":
        return getattr(_thread, "step", None)

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        # A nested `tf.function` that holds this step's shares must not serve another step.
        frame = context.frame()
        keyed = frame._replace(trace_key=(frame.trace_key, self._trace_key, self.sees_all_rows))
        outer, _thread.step = self.current(), self
        try:
            with stack.pushed(keyed):
                yield
        finally:
            _thread.step = outer

    @contextlib.contextmanager
    def alone(self, *, sees_all_rows: bool) -> Iterator[None]:
        outer, self.sees_all_rows = self.sees_all_rows, sees_all_rows
        try:
            with self.peers.alone(), self.entered():
                yield
        finally:
            self.sees_all_rows = outer

    def kind(self, term: tf.Tensor) -> Kind:
        """How a scalar's values make up the global batch's. All replicas get the same answer."""
        if any(term is value for value in self._global_values):
            return Kind.GLOBAL
        if tf.executing_eagerly() or not self.peers.can_merge():
            return Kind.UNKNOWN
        vote = Kind.FIXED if self.rows.real is False else self.terms.kind(term)
        return Kind(self.largest(vote))

    def largest(self, vote: int) -> int:
        """The largest of the replicas' Python values."""

        def count(strategy: Any, votes: Any) -> Any:
            return max(strategy.experimental_local_results(votes))

        return int(self.peers.merge(count, (vote,), {}))

    def recomputed(self, term: tf.Tensor) -> tf.Tensor | None:
        """The global value of arithmetic on means, sums and losses, such as a masked mean."""
        if others() is None or not (self.terms.is_traced(term) and self.peers.can_merge()):
            return None
        plan = self._plan(term)
        return plan and plan()

    def _plan(self, term: tf.Tensor) -> Callable[[], tf.Tensor] | None:
        kind = self.kind(term)
        if kind is Kind.GLOBAL:
            return lambda: term
        if kind is Kind.FIXED:
            if not term.dtype.is_floating:
                return lambda: term
            return lambda: self.global_value(term, term, self.rows.share)
        if kind is Kind.SUM or (kind is Kind.MEAN and term.dtype.is_floating):
            return lambda: self.total(term, self.weight(kind))
        op = term.op
        is_list_sum = op.type == "Sum" and op.inputs[0].op.type == "Pack"
        name, operands = ("AddN", op.inputs[0].op.inputs) if is_list_sum else (op.type, op.inputs)

        def alike(strategy: Any, types: Any) -> bool:
            return len(set(strategy.experimental_local_results(types))) == 1

        on_scalars = all(operand.shape.rank == 0 for operand in operands)
        if not (self.peers.merge(alike, (name if on_scalars else "",), {}) and on_scalars):
            return None
        if name in ("Cast", "Identity"):
            redo: Callable[..., tf.Tensor] = lambda value: tf.cast(value, term.dtype)  # noqa: E731
        elif name in ARITHMETIC:
            redo = ARITHMETIC[name]
        else:
            return None
        parts = [part for part in map(self._plan, operands) if part is not None]
        if len(parts) < len(operands):
            return None
        return lambda: redo(*(part() for part in parts))

    def for_all_rows(self, term: tf.Tensor) -> tf.Tensor:
        """The global value of a scalar, for code whose gradient will be weighed by the share."""
        value = self.recomputed(term)
        if value is None:
            return term
        return with_weighted_gradient(value, value, self.undo_share(value.dtype))

    def undo_share(self, dtype: Any) -> tf.Tensor:
        return tf.math.reciprocal_no_nan(as_dtype(self.rows.share, dtype))

    def weight(self, kind: Kind) -> Any:
        """What this replica's value of such a term is multiplied by."""
        return self.rows.real if kind is Kind.SUM else self.rows.share

    def total(self, term: tf.Tensor, weight: Any) -> tf.Tensor:
        """The sum of `weight * term` over the replicas."""
        with graphs.unrecorded():
            (value,) = self.peers.reduce(ReduceOp.SUM, [weighted(term, weight)])
        return self.global_value(value, term, weight) if term.dtype.is_floating else value

    def global_value(self, value: tf.Tensor, term: tf.Tensor, weight: Any) -> tf.Tensor:
        """`value`, which all replicas have, with the gradient of `weight * term`."""
        result = with_weighted_gradient(value, term, weight)
        self._global_values.append(result)
        if not tf.executing_eagerly():
            self.terms.mark_global(result)
        return result

    def gathered(self, structure: Any) -> Any:
        """Gives each tensor, and its Keras mask, the value that it has for the global batch."""
        leaves = keras.tree.flatten(structure)
        own = {i: leaf for i, leaf in enumerate(leaves) if not self.terms.is_weight(leaf)}
        own = self.rows.trimmed(own)
        whole = map_rows(lambda parts: differentiable.all_gather(self.peers, parts, 0), own)
        for i, leaf in own.items():
            if self.terms.is_traced(leaf) and leaf.shape.rank == 0 and leaf.dtype.is_floating:
                whole[i] = self.for_all_rows(leaf)
        return keras.tree.pack_sequence_as(structure, [whole.get(*p) for p in enumerate(leaves)])


def as_dtype(weight: Any, dtype: Any) -> tf.Tensor:
    if not tf.is_tensor(weight):
        return tf.constant(tf.as_dtype(dtype).as_numpy_dtype(weight))
    return tf.cast(weight, dtype)


def weighted(term: tf.Tensor, weight: Any) -> tf.Tensor:
    """With weight 0, even a NaN gives 0."""
    multiply = tf.math.multiply_no_nan if term.dtype.is_floating else tf.multiply
    return multiply(term, as_dtype(weight, term.dtype))


def with_weighted_gradient(value: tf.Tensor, term: tf.Tensor, weight: Any) -> tf.Tensor:
    """`value`, with the gradient of `weight * term`."""
    factor = as_dtype(weight, term.dtype)
    with graphs.unrecorded():
        value = tf.stop_gradient(value)
    return graphs.with_gradient([value], [term], lambda upstream: [upstream[0] * factor])[0]
