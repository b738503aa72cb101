"""Gives all replicas the same variable when each of them creates it inside `run`."""

import collections
import threading
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from mirrorflow._tf.variables import unnumbered
from mirrorflow.errors import ReplicaMismatchError


class SharedCreation:
    """Replica 0 creates; the others get its variables of the same name, in the same order."""

    def __init__(self, may_overtake: Callable[[], bool]) -> None:
        self._created: dict[str, list[tf.Variable]] = collections.defaultdict(list)
        self._may_overtake = may_overtake
        self._lock = threading.RLock()

    def creator(self, rank: int) -> Callable[..., tf.Variable]:
        seen: collections.Counter[str] = collections.Counter()

        def create(next_creator: Callable[..., tf.Variable], **arguments: Any) -> tf.Variable:
            name = unnumbered(arguments.get("name") or "Variable")
            with self._lock:
                created = self._created[name]
                if seen[name] == len(created):
                    if rank and not self._may_overtake():
                        raise ReplicaMismatchError(
                            f"Expected every replica to create the same variables, but replica "
                            f"{rank} created {name!r} and replica 0 did not. Create it once, in "
                            "`strategy.scope()`, before calling `run`."
                        )
                    created.append(next_creator(**arguments))
                seen[name] += 1
                return created[seen[name] - 1]

        return create
