"""The state that callbacks have gathered since training began."""

import collections
import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from mirrorflow._tf.strategies import stored_in, workers_of
from mirrorflow.checkpoint import plain
from mirrorflow.errors import CheckpointError
from mirrorflow.keras.callback_state import describing, objects, rebuilding
from mirrorflow.keras.callback_state.describing import TooLongError, UnsavableError
from mirrorflow.keras.internals import MonitorCallback

#: A callback's label and an attribute's name.
Key = tuple[str, str]
State = dict[Key, Any]


def labelled(callbacks: Iterable[Any]) -> dict[str, Any]:
    """A label, such as `CSVLogger 1`, finds the same callback in another run or process."""
    counts: collections.Counter[str] = collections.Counter()
    by_label = {}
    for callback in callbacks:
        name = type(callback).__name__
        counts[name] += 1
        by_label[f"{name} {counts[name]}"] = callback
    return by_label


class CallbackMemory:
    """The attributes that callbacks have changed since training began, as plain data.

    The others are settings, which a restarted program may change. `is_alone` says that only this
    worker reads or sets them, so that variables of all workers are left out.
    """

    def __init__(
        self,
        callbacks: Sequence[Any],
        ignored: Any = keras.callbacks.ProgbarLogger,
        *,
        is_alone: bool = False,
    ) -> None:
        self._callbacks = labelled(one for one in callbacks if not isinstance(one, ignored))
        self._listed, self._is_alone = list(callbacks), is_alone
        self._origins = describing.Origins()
        self._elsewhere: set[int] | None = None
        self._at_start: dict[Key, str] = {}
        self.take_changes()
        self._origins.is_complete = True

    def _models(self) -> list[Any]:
        held = (vars(one).get("_model", vars(one).get("model")) for one in self._listed)
        return [*{id(model): model for model in held if model is not None}.values()]

    def _is_elsewhere(self, value: Any) -> bool:
        """The model is saved and kept in step by other means, and each callback by itself."""
        if not isinstance(value, tf.Variable | keras.Variable):
            return objects.is_callback(value) and any(value is one for one in self._listed)
        if self._is_alone and workers_of(objects.scope_of(value)) is not None:
            return True
        if self._elsewhere is None:
            variables = [one for model in self._models() for one in objects.trained_by(model)]
            self._elsewhere = {id(stored_in(one)) for one in variables}
        return id(stored_in(value)) in self._elsewhere

    def _attributes(self) -> Iterator[tuple[Key, Any]]:
        self._elsewhere = None  # An optimizer makes its variables late.
        for label, callback in self._callbacks.items():
            for name, value in objects.attributes_of(callback).items():
                yield (label, name), value

    def _described(self, key: Key, value: Any, longest: float = math.inf) -> Any:
        describer = describing.Describer(self._origins, self._is_elsewhere, longest)
        try:
            return describer.describe(value, ".".join(key))
        except RecursionError:
            raise UnsavableError(".".join(key), "a value that is nested too deeply") from None

    def take_changes(self, longest: float = math.inf) -> State:
        """Since the last call, but for attributes of over `longest` values or of no plain form."""
        changed = {}
        for key, value in self._attributes():
            with contextlib.suppress(UnsavableError, TooLongError):
                described = self._described(key, value, longest)
                if self._at_start.get(key) != (digest := _digest(described)):
                    self._at_start[key], changed[key] = digest, described
        return changed

    def state(self, is_wanted: Callable[[Key, Any], bool] = lambda key, value: True) -> State:
        """Of the attributes that are wanted, by their keys and values."""
        changed = {}
        for key, value in self._attributes():
            if not is_wanted(key, value):
                continue
            try:
                described = self._described(key, value)
            except UnsavableError as error:
                raise _unsavable(error, key) from None
            if key not in self._at_start or self._at_start[key] != _digest(described):
                self._at_start.pop(key, None)
                changed[key] = described
        return changed

    def restore(self, state: State) -> None:
        for callback in self._callbacks.values():
            # Left until the first epoch's end, this would flip the restored `min_delta` again.
            if isinstance(callback, MonitorCallback.get()) and callback.monitor_op is None:
                with contextlib.suppress(ValueError):  # Keras raises it again, if it matters.
                    callback._set_monitor_op()
        self._elsewhere = None
        rebuilder = rebuilding.Rebuilder(
            self._origins, self._is_elsewhere, lambda: self._models()[0].distribute_strategy.scope()
        )
        for (label, name), described in state.items():
            if label in self._callbacks:
                self._at_start.pop((label, name), None)
                try:
                    _put(self._callbacks[label], name, described, rebuilder)
                except rebuilding.MismatchError as error:
                    raise CheckpointError(
                        f"Expected state that fits `{name}` of the callback {label}, received "
                        f"state that needs {error}. Make the callback as it was, before `fit`."
                    ) from None


def _digest(described: Any) -> str:
    return repr(plain.encode(described, describing.digest_of))


def _put(callback: Any, name: str, described: Any, rebuilder: rebuilding.Rebuilder) -> None:
    present = vars(callback).get(name)
    if type(present) is type(described) is list:  # Format version 1 has these two as they are.
        present[:] = described
    elif type(present) is type(described) is dict:
        present.clear()
        present.update(described)
    elif (value := rebuilder.rebuild(described)) is not rebuilding.ABSENT:
        vars(callback)[name] = value


def _unsavable(error: UnsavableError, key: Key) -> CheckpointError:
    return CheckpointError(
        f"Expected callback state that `Resume` can save, received {error}, which has "
        "changed since training began. Keep it as numbers, text, arrays or collections of those, "
        "or in variables that exist before `fit`. If a resumed run does not need it, leave "
        f"{key[1]!r} out of the dict that the callback's `__getstate__` returns."
    )
