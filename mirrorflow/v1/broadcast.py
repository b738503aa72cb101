"""Starts all replicas of a graph from one replica's variables."""

from typing import Any

import tensorflow as tf

from mirrorflow._tf import graphs
from mirrorflow._tf.autograph import unconverted
from mirrorflow.errors import ContextError
from mirrorflow.variables import broadcast
from mirrorflow.variables.variable import DistributedVariable


@unconverted
def broadcast_global_variables(root_rank: int) -> tf.Operation:
    """One op that does `mirrorflow.broadcast_variables` for the graph's global variables.

    It covers those that exist now. When it runs, it skips each variable that the root replica
    has not initialized. Valid in cross-replica context and outside any scope.
    """
    if not graphs.uses_sessions():
        raise ContextError(
            "Expected a graph built for a session in `broadcast_global_variables`, but eager "
            "execution is on, and it keeps no list of variables. Use "
            "`mirrorflow.broadcast_variables(variables)`."
        )
    variables = broadcast.to_overwrite(
        tf.compat.v1.global_variables(), root_rank, "`broadcast_global_variables`"
    )
    with tf.name_scope("broadcast_global_variables"):
        here = [_copy_if_initialized(v, root_rank) for v in filter(broadcast.is_local, variables)]
        across = broadcast.copy_across_workers(variables, root_rank, if_initialized=True)
        return tf.group(here, across)


def _copy_if_initialized(variable: DistributedVariable, root_rank: int) -> tf.Tensor:
    def copy() -> tf.Tensor:
        with tf.control_dependencies(broadcast.copy_from_root(variable, root_rank)):
            return tf.constant(True)

    with tf.device(variable.devices[root_rank]):
        initialized = variable.values[root_rank].is_initialized()
        return tf.cond(initialized, copy, lambda: tf.constant(False))


class BroadcastGlobalVariablesHook(tf.compat.v1.train.SessionRunHook):
    """Runs `broadcast_global_variables` once per graph, when its first session is ready.

    Valid in cross-replica context and outside any scope.
    """

    def __init__(self, root_rank: int) -> None:
        broadcast.require_rank(root_rank)
        self._root_rank = root_rank
        # The state is kept in each graph, so that the hook keeps none of them alive. A key that
        # is not a string is left out of the meta graph.
        self._op_key, self._done_key = object(), object()

    def begin(self) -> None:
        graph = tf.compat.v1.get_default_graph()
        if not graph.get_collection(self._op_key):
            graph.add_to_collection(self._op_key, broadcast_global_variables(self._root_rank))

    def after_create_session(self, session: Any, coord: Any) -> None:
        graph = session.graph
        if not graph.get_collection(self._op_key):
            with graph.as_default():
                self.begin()
        done = graph.get_collection_ref(self._done_key)
        if not done:
            session.run(graph.get_collection(self._op_key))
            done.append(True)
