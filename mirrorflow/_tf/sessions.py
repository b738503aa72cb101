"""Private parts of a graph that sessions run."""

import contextlib
from collections.abc import Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.framework import ops
from tensorflow.python.ops import control_flow_util


def ready_made_check(variable: tf.Variable) -> tf.Tensor | None:
    """Whether the variable is initialized, as a tensor that even a finalized graph has.

    Reference variables, and those imported from a meta graph, have none.
    """
    return getattr(variable, "_is_initialized_op", None)


@contextlib.contextmanager
def metrics_outside_loop(extended: Any) -> Iterator[None]:
    """Has v1 metrics put their results outside the v1 loop in the body, to be fetched."""
    graph = ops.get_default_graph()
    nested = hasattr(extended, "_outer_control_flow_context")
    if nested or tf.executing_eagerly() or control_flow_util.EnableControlFlowV2(graph):
        yield
        return
    extended._outer_control_flow_context = graph._get_control_flow_context()
    try:
        yield
    finally:
        del extended._outer_control_flow_context
