"""Errors for calls made in the wrong context."""

from typing import Any

from mirrorflow.core import context
from mirrorflow.errors import ContextError


def mixing(expected: object, action: str) -> ContextError:
    return ContextError(
        f"Mixing different tf.distribute.Strategy objects: expected the scope of {expected!r} "
        f"for {action}, but this is {context.describe()}. Leave one scope before using the other."
    )


def require_cross_replica(strategy: Any, action: str, remedy: str = "") -> None:
    """Passes in the strategy's cross-replica context, and outside any scope."""
    frame = context.frame()
    if frame.strategy is None:
        return
    if frame.strategy is not strategy:
        raise mixing(strategy, action)
    if frame.replica_context is not None:
        raise ContextError(
            f"Expected cross-replica context for {action}, but this is {context.describe()}. "
            + (remedy or "Call it outside `run`, or through `get_replica_context().merge_call`.")
        )


def require_scope(strategy: Any, action: str) -> None:
    """Passes in any context of the strategy."""
    current = context.frame().strategy
    if current is None:
        raise ContextError(
            f"Expected the scope of {strategy!r} for {action}, but this is {context.describe()}. "
            "Call it inside `with strategy.scope():`."
        )
    if current is not strategy:
        raise mixing(strategy, action)
