"""Which strategy and context the calling thread is in."""

from typing import Any

import tensorflow as tf

from mirrorflow._tf import stack
from mirrorflow._tf.autograph import unconverted
from mirrorflow.core import context
from mirrorflow.errors import ContextError
from mirrorflow.strategy import default


@unconverted
def get_strategy() -> Any:
    """The strategy whose scope or `run` this is, or else the default one. Valid anywhere."""
    return context.frame().strategy or default.STRATEGY


@unconverted
def has_strategy() -> bool:
    """Whether the current strategy is another than the default one. Valid anywhere."""
    return context.frame().strategy is not None


@unconverted
def get_replica_context() -> Any:
    """The current `ReplicaContext`, or None in cross-replica context. Valid anywhere.

    Outside any scope, this is the default strategy's one replica.
    """
    frame = context.frame()
    if frame.cross_replica_context is not None:
        return None
    return frame.replica_context or default.REPLICA_CONTEXT


@unconverted
def in_cross_replica_context() -> bool:
    """Whether this is a scope or a `merge_call` function, and not one replica. Valid anywhere."""
    return context.frame().cross_replica_context is not None


@unconverted
def get_cross_replica_context() -> Any:
    """The current strategy in cross-replica context, and otherwise None. Valid anywhere."""
    return get_strategy() if in_cross_replica_context() else None


@unconverted
def experimental_set_strategy(strategy: Any) -> None:
    """Enters a strategy's scope on this thread without `with`; None leaves it again.

    Valid outside `run`, and outside any `with strategy.scope():` block.
    """
    if strategy is not None and not isinstance(strategy, tf.distribute.Strategy):
        raise TypeError(
            f"Expected a strategy or None, received {strategy!r}. Pass an instance, such as "
            "`mirrorflow.MirroredStrategy()`."
        )
    new = None if strategy is None else strategy.scope()
    # Inside `run`, the open scope is not the innermost context, so it cannot be left.
    if context.frame().replica_context is None:
        old = stack.swap_global_scope(None)
        if old is not None:
            old.__exit__(None, None, None)
    if has_strategy():
        raise ContextError(
            "Must not be called inside a `tf.distribute.Strategy` scope: expected no scope for "
            f"`experimental_set_strategy`, but this is {context.describe()}. Leave it first."
        )
    if new is not None:
        new.__enter__()
        stack.swap_global_scope(new)
