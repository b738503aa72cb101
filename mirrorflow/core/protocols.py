"""What variables, input and Keras see of a running strategy."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

import tensorflow as tf

T = TypeVar("T")


class Peers(Protocol):
    """One replica's link to the others. Every replica must make the same calls, in order.

    These calls work in nested functions, branches and loops, and are not differentiable.
    """

    #: Whether the replica's code has read `num_replicas_in_sync`.
    size_was_read: bool

    @property
    def rank(self) -> int: ...

    @property
    def size(self) -> int: ...

    def reduce(self, reduce_op: Any, values: Sequence[Any], options: Any = None) -> list[Any]:
        """Sums or averages each tensor or `tf.IndexedSlices` over the replicas."""

    def collect(self, values: Sequence[tf.Tensor]) -> list[list[tf.Tensor]]:
        """Returns, for each value, every replica's tensor in replica order."""

    def alone(self) -> contextlib.AbstractContextManager[None]:
        """A context in which this replica is the only one, with its own copy of the variables."""

    def agreed(self, action: Callable[[], T]) -> T:
        """Runs `alone` an action that does the same on every replica.

        Where the replicas share one copy of the variables it runs once, which needs `merge`.
        """

    def merge(self, fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Calls `fn` once in cross-replica context. Not available in a nested graph."""

    def can_merge(self) -> bool: ...
