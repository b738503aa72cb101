"""Runs collectives from a graph, in the order in which they were traced.

Workers match their collectives by order alone. A key made while tracing would not do, since one
worker may trace a function again, for another shape, when the others do not.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from mirrorflow._tf import graphs, op_errors, python_ops, write_log
from mirrorflow._tf.variables import scratch_variable
from mirrorflow.errors import MirrorflowError
from mirrorflow.transports.protocol import NCCL_DEVICE

HOST = "/device:CPU:0"


class CallSequence:
    def __init__(self) -> None:
        self._token: tf.Tensor | None = None

    def call(
        self,
        fn: Callable[[list[Any]], Sequence[Any]],
        tensors: Sequence[tf.Tensor],
        dtypes: Sequence[tf.DType],
        *,
        strand: Hashable = None,
        on_gpu: bool = False,
    ) -> list[tf.Tensor]:
        """Gives `fn` the tensors as arrays, or with `on_gpu` as eager tensors."""

        def run(*values: Any) -> Sequence[Any]:
            if on_gpu:
                return fn(list(values))
            return fn([np.asarray(v, object if isinstance(v, bytes) else None) for v in values])

        def run_in_op(*values: Any) -> Sequence[Any]:
            try:
                return run(*values)
            except MirrorflowError as error:
                op_errors.keep(error)
                write_log.note_failure(name)
                raise

        if tf.executing_eagerly():
            values = tensors if on_gpu else [graphs.array_of(t) for t in tensors]
            return [*map(tf.convert_to_tensor, run(*values), dtypes)]
        op_errors.install()
        python_op = tf.py_function if on_gpu else python_ops.numpy_function
        with tf.device(NCCL_DEVICE if on_gpu else HOST):
            results = self.in_turn(lambda: python_op(run_in_op, tensors, dtypes), strand)
        name = write_log.name_of(results[0].op) if results else b""
        return results

    def in_turn(
        self, build: Callable[[], Sequence[tf.Tensor]], strand: Hashable = None
    ) -> list[tf.Tensor]:
        """While tracing: the ops behind `build`'s results start once all earlier ones have ended.

        In a `tf.function` they run even if no result is used. A session runs whatever a fetch
        depends on, so there only calls of one `strand` are chained.
        """
        history = self._history(strand if graphs.uses_sessions() else None)
        with tf.control_dependencies(history), tf.control_dependencies(self._mark()):
            results = list(build())
        history[:] = dict.fromkeys(result.op for result in results)
        with tf.control_dependencies(history):
            self._mark()
        return results

    def restart(self) -> None:
        """In a graph for a session: later calls need none of the earlier ones."""
        self._history(None).clear()

    def _history(self, strand: Hashable) -> list[tf.Operation]:
        """Gradient graphs and sessions get no automatic order."""
        graph, branch = graphs.position()
        history: list[tf.Operation] = graph.get_collection_ref(
            (id(self), id(graph), id(branch), strand)
        )
        return history

    def _mark(self) -> list[tf.Operation]:
        """`tf.function` keeps the writes to a resource in order, also across nested functions."""
        if graphs.uses_sessions():
            return []
        if self._token is None:
            with tf.init_scope(), tf.device(HOST):
                self._token = scratch_variable(tf.constant(False)).handle
        with tf.device(HOST):
            return [tf.raw_ops.AssignVariableOp(resource=graphs.captured(self._token), value=False)]
