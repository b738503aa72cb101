"""Starts NCCL's ops between workers, after a header and under the watch.

NCCL checks nothing, and waits for ever. So in a graph its ops stand between two Python ops that
see none of their tensors. The first takes a turn and exchanges the header, and the second ends the
turn. Meanwhile a thread watches the other workers, and aborts the ops if one is lost or late.
"""

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, cast

import numpy as np
import tensorflow as tf

from mirrorflow._tf import collective_runtime, graphs, write_log
from mirrorflow.collectives.sequence import CallSequence
from mirrorflow.collectives.workers.link import Link
from mirrorflow.collectives.workers.stamps import for_this_graph, stamped
from mirrorflow.collectives.workers.turns import Call
from mirrorflow.core.protocols import SharedState
from mirrorflow.errors import MirrorflowError
from mirrorflow.transports import ring
from mirrorflow.transports.protocol import NCCL_DEVICE, Patience

_OP_NAME = "mirrorflow_nccl"
_PATIENCE_SECONDS = 0.05
#: No other worker causes these, though their text may name NCCL's op, which they cancel.
_OWN_FAULTS = (
    tf.errors.InvalidArgumentError,
    tf.errors.OutOfRangeError,
    tf.errors.ResourceExhaustedError,
)


@dataclasses.dataclass(frozen=True)
class Launch:
    """One of the ops that `ring` names, for each of `operands`, which are not empty."""

    call: Call
    op: str
    operands: Sequence[tf.Tensor]
    #: What the operands were made from. Workers compare these shapes too, and errors show them.
    sources: Sequence[tf.Tensor] = ()


class _Outline:
    """The dtypes and shapes of a launch. It holds no tensor, and so keeps no graph alive."""

    def __init__(self, launch: Launch) -> None:
        tensors = [*launch.sources, *launch.operands]
        self.call, self.op, self._sources = launch.call, launch.op, len(launch.sources)
        self._specs = [(one.dtype, _known_shape(one)) for one in tensors]

    def read(self, open_shapes: Sequence[Any]) -> tuple[str, list[tuple[tf.DType, list[int]]]]:
        """Its text, and the operands' part, given the shapes that tracing has left open."""
        rest = (np.asarray(shape).tolist() for shape in open_shapes)
        specs = [(dtype, next(rest) if shape is None else shape) for dtype, shape in self._specs]
        texts = [f"{dtype.name} {shape}" for dtype, shape in specs]
        parts = "; ".join(texts[: self._sources]), "; ".join(texts[self._sources :])
        return "on a GPU, " + ", sent as ".join(filter(None, parts)), specs[self._sources :]


def _known_shape(tensor: tf.Tensor) -> list[int] | None:
    return tensor.shape.as_list() if tensor.shape.is_fully_defined() else None


class _Flight:
    """A turn that stays taken while a graph runs NCCL's ops."""

    def __init__(
        self, transport: ring.RingTransport, turn: contextlib.ExitStack, patience: Patience
    ) -> None:
        self._transport, self._has_ended = transport, threading.Event()
        self._failure: tf.errors.OpError | None = None
        self._outcome = transport.beside_graph(self._watch, turn, patience)

    def _watch(self, turn: contextlib.ExitStack, patience: Patience) -> None:
        with turn, self._transport.aborting():
            while not self._has_ended.wait(_PATIENCE_SECONDS):
                patience()
            if self._failure is None:
                return
            if _OP_NAME in self._failure.message and not isinstance(self._failure, _OWN_FAULTS):
                raise self._transport.unreachable(self._failure)
            # The others may be inside the op, which this worker will never finish.
            raise RuntimeError(f"an op failed while NCCL ran: {self._failure.message}")

    def end(self, failure: tf.errors.OpError | None = None) -> Exception | None:
        self._failure = failure
        self._has_ended.set()
        error: Exception | None = self._outcome.get()
        return error


#: At most one, with the name of the op that is to end it. A process has one NCCL communicator.
_in_flight: list[tuple[_Flight, bytes]] = []


def _after_failure(raised: tf.errors.OpError) -> Exception | None:
    """The op that ends the turn will not run now."""
    if not _in_flight:
        return None
    flight, last_op = _in_flight.pop()
    error = flight.end(raised)
    write_log.note_failure(last_op)
    return error if isinstance(error, MirrorflowError) else None


class Launcher:
    """Workers need not take the same one of its two ways: both make the same header and ops."""

    def __init__(
        self, link: Link, sequence: CallSequence, state: Callable[[], SharedState | None]
    ) -> None:
        self._link, self._transport = link, cast(ring.RingTransport, link.transport)
        self._sequence, self._state = sequence, state

    def run(self, launch: Launch, strand: Hashable = None) -> list[tf.Tensor]:
        tensors = [*launch.sources, *launch.operands]
        shapes = [tf.shape(one, tf.int64) for one in tensors if _known_shape(one) is None]
        is_traced = not (tf.executing_eagerly() or graphs.uses_sessions())
        if is_traced and self._transport.serves_graphs:
            with graphs.unclustered():  # XLA would bring a communicator of its own.
                return self._in_graph(_Outline(launch), launch.operands, shapes)
        return self._through_python(_Outline(launch), launch.operands, shapes, strand)

    def _through_python(
        self,
        outline: _Outline,
        operands: Sequence[tf.Tensor],
        shapes: Sequence[tf.Tensor],
        strand: Hashable,
    ) -> list[tf.Tensor]:
        """Python holds the tensors, which stay on the GPU."""
        count = len(operands)

        def run(call: Call, values: list[tf.Tensor]) -> list[tf.Tensor]:
            with self._link.agreed(call, outline.read(values[count:])[0]) as patience:
                return [self._transport.on_gpu(outline.op, one, patience) for one in values[:count]]

        fn = for_this_graph(lambda values: stamped(self._state(), run, outline.call, values))
        dtypes = [one.dtype for one in operands]
        return self._sequence.call(fn, [*operands, *shapes], dtypes, strand=strand, on_gpu=True)

    def _in_graph(
        self, outline: _Outline, operands: Sequence[tf.Tensor], shapes: Sequence[tf.Tensor]
    ) -> list[tf.Tensor]:
        def begin(call: Call, open_shapes: list[Any]) -> list[Any]:
            text, specs = outline.read(open_shapes)
            with contextlib.ExitStack() as turn:
                patience = turn.enter_context(self._link.agreed(call, text))
                keys = [np.int32(self._transport.nccl_key(outline.op, *spec)) for spec in specs]
                _in_flight.append((_Flight(self._transport, turn.pop_all(), patience), last_op))
            return keys

        collective_runtime.on_failed_call(_OP_NAME, _after_failure)
        fn = for_this_graph(lambda values: stamped(self._state(), begin, outline.call, values))
        with tf.control_dependencies(operands):  # Nothing then stands between header and op.
            keys = self._sequence.call(fn, shapes, [tf.int32] * len(operands))
        results: list[tf.Tensor] = []
        for operand, key in zip(operands, keys, strict=True):
            with tf.control_dependencies(results[-1:]):  # All must start them in one order.
                results.append(self._transport.in_graph(outline.op, operand, key, _OP_NAME))
        with tf.control_dependencies(results):
            (ended,) = self._sequence.call(_end, [], [tf.bool])
        last_op = write_log.name_of(ended.op)
        # An op that was aborted may still give a result, which nothing may use.
        with tf.device(NCCL_DEVICE), tf.control_dependencies([ended]):
            return [*map(tf.stop_gradient, results)]


def _end(_: object) -> list[bool]:
    if (error := _in_flight.pop()[0].end()) is not None:
        raise error
    return [True]
