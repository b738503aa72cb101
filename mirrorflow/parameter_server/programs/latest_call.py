"""A loop mostly repeats one call, whose arguments TensorFlow is slow to match with a trace."""

import weakref
from collections.abc import Mapping, Sequence
from typing import Any


class LatestCall:
    """Keeps nothing alive. Objects of the `fixed` types must always give the same results."""

    def __init__(self, *fixed: type) -> None:
        self._fixed = fixed
        self._known: tuple[list[weakref.ref[Any]], list[weakref.ref[Any]]] | None = None

    def results(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any] | None:
        """What was noted for these very objects."""
        if kwargs or self._known is None:
            return None
        given, results = ([one() for one in part] for part in self._known)
        is_same = [*map(id, given)] == [*map(id, args)]
        return results if is_same and all(one is not None for one in given + results) else None

    def note(self, args: Sequence[Any], kwargs: Mapping[str, Any], results: Sequence[Any]) -> None:
        if not kwargs and all(isinstance(one, self._fixed) for one in args):
            self._known = [*map(weakref.ref, args)], [*map(weakref.ref, results)]
