"""Waits for another task to initialize a graph's variables."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import tensorflow as tf

from mirrorflow._tf.sessions import ready_made_check
from mirrorflow.v1 import waiting
from mirrorflow.variables.variable import DistributedVariable

_LONGEST_PAUSE_SECS = 5.0
# Even the poll at the deadline gets time to answer: a session's first run prepares its graph.
_SHORTEST_POLL_SECS = 10.0


def wait_for_variable_initialization(
    session: Any,
    var_list: Iterable[tf.Variable] | None = None,
    max_wait_secs: float | None = 600,
) -> None:
    """Returns once every copy of the variables is initialized. It adds nothing to the graph.

    Valid outside `run`.

    Args:
      session: a `tf.compat.v1.Session` that shares state with the task that initializes.
      var_list: the default is the global variables of the session's graph.
      max_wait_secs: None waits without limit.

    Raises:
      tf.errors.DeadlineExceededError: names the variables that are still missing.
    """
    if var_list is None:
        var_list = session.graph.get_collection(tf.compat.v1.GraphKeys.GLOBAL_VARIABLES)
    missing = list(var_list)

    def names() -> str:
        return waiting.listed([variable.name.rpartition(":")[0] for variable in missing])

    unanswered = None
    with waiting.reported(lambda: f"another task to initialize {names()}"):
        for left in waiting.polls(max_wait_secs, _LONGEST_PAUSE_SECS):
            try:
                missing = _uninitialized(session, missing, max(left, _SHORTEST_POLL_SECS))
            except tf.errors.DeadlineExceededError as error:
                unanswered = error
            if not missing:
                return
    raise tf.errors.DeadlineExceededError(
        None,
        None,
        f"Expected another task to initialize all variables within {max_wait_secs} s, but these "
        f"are still missing: {names()}. Check that the chief runs their initializers and shares "
        "this session's servers, or raise `max_wait_secs`.",
    ) from unanswered


def _uninitialized(session: Any, variables: Sequence[tf.Variable], timeout: float) -> list[Any]:
    options = tf.compat.v1.RunOptions(
        timeout_in_ms=0 if math.isinf(timeout) else int(timeout * 1e3)
    )
    copies = [copy for variable in variables for copy in _copies(variable)]
    checks = {id(c): ready_made_check(c) for c in copies if ready_made_check(c) is not None}
    ready = session.run(checks, options=options)
    ready |= {id(c): _is_readable(session, c, options) for c in copies if id(c) not in checks}
    return [v for v in variables if not all(ready[id(copy)] for copy in _copies(v))]


def _copies(variable: tf.Variable) -> Sequence[tf.Variable]:
    return variable.values if isinstance(variable, DistributedVariable) else (variable,)


def _is_readable(session: Any, variable: tf.Variable, options: Any) -> bool:
    try:
        session.run(variable, options=options)
    except tf.errors.FailedPreconditionError:
        return False
    return True
