"""Turns what a callback holds into plain data. `rebuilding` is the way back."""

import collections
import copy
import enum
import gc
import math
import operator
import random
import types
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from mirrorflow._tf.strategies import stored_in
from mirrorflow.checkpoint import plain
from mirrorflow.checkpoint.plain import Record
from mirrorflow.keras.callback_state import objects
from mirrorflow.keras.callback_state.values import SPELLINGS

#: Where there is a limit on the number of values, an array may have this many bytes.
_SMALL_ARRAY = 1 << 20
#: Stands for what each run makes for itself.
HANDLE = Record("handle", None)


class UnsavableError(Exception):
    def __init__(self, path: str, what: str) -> None:
        super().__init__(f"{what} in `{path}`")


class TooLongError(Exception):
    """There are more values than the caller has time for."""


class Origins:
    """The objects that callbacks held as training began, by a path that a later run has too.

    State goes back into the same objects, since the program may hold them as well.
    """

    def __init__(self) -> None:
        self.by_path: dict[str, Any] = {}
        self.paths: dict[int, str] = {}
        #: Of those whose state cannot be taken: what shows that it has changed.
        self.marks: dict[int, Any] = {}
        self.is_complete = False

    def path_of(self, value: Any, path: str) -> str | None:
        if not self.is_complete and id(value) not in self.paths:
            while path in self.by_path:
                path += "'"
            self.by_path[path], self.paths[id(value)] = value, path
        return self.paths.get(id(value))


class Describer:
    """For one attribute. `is_elsewhere` tells the objects whose state is not the callback's."""

    def __init__(
        self, origins: Origins, is_elsewhere: Callable[[Any], bool], longest: float = math.inf
    ) -> None:
        self._origins, self._is_elsewhere, self._left = origins, is_elsewhere, longest
        self._enclosing: set[int] = set()

    def describe(self, value: Any, path: str) -> Any:
        self._spend(value)
        if value is None or type(value) in (bool, int, float, str):
            return value
        if (fixed := self._fixed(value, path)) is not None:
            return fixed
        origin = self._origins.path_of(value, path)
        if id(value) in self._enclosing and origin is None:
            raise UnsavableError(path, "a value that holds itself")
        if id(value) in self._enclosing or self._is_elsewhere(value):
            return Record("same", None, origin) if origin else HANDLE
        self._enclosing.add(id(value))
        described = self._changeable(value, path, origin)
        self._enclosing.remove(id(value))
        return Record(*described, origin) if described else self._closed(value, path, origin)

    def _spend(self, value: Any) -> None:
        self._left -= 1
        if self._left < math.inf and (self._left < -1 or _bytes_in(value) > _SMALL_ARRAY):
            raise TooLongError

    def _each(self, values: Iterable[Any], path: str) -> list[Any]:
        values = list(values)
        if self._left == math.inf and plain.are_scalars(values):
            return values
        return [self.describe(one, f"{path}[{index}]") for index, one in enumerate(values)]

    def _fixed(self, value: Any, path: str) -> Any:
        """A value that can only be replaced, or else None."""
        if isinstance(value, np.generic) and plain.is_array(value):
            return value
        if isinstance(value, tf.Tensor) and not tf.is_symbolic_tensor(value):
            if value.dtype.is_numeric or value.dtype.is_bool:
                return value
            if value.dtype == tf.string:
                return Record("strings", self.describe(np.asarray(value).tolist(), path))
        if isinstance(value, enum.Enum):
            return Record(
                "member", [objects.name_of(type(value)), self.describe(value.value, path)]
            )
        if type(value) is tuple:
            return tuple(self._each(value, path))
        if type(value) is frozenset:
            return Record("frozenset", self._each(value, path))
        if isinstance(value, tuple) and (fields := getattr(value, "_fields", None)) is not None:
            name = objects.name_of(type(value))
            return Record("namedtuple", [name, list(fields), self._each(value, path)])
        for name, spelling in SPELLINGS.items():
            if isinstance(value, spelling.kind):
                return Record(name, spelling.write(value))
        return None

    def _changeable(self, value: Any, path: str, origin: str | None) -> tuple[str, Any] | None:
        if isinstance(value, np.ndarray):
            return self._array(value, path, origin)
        if isinstance(value, dict):
            is_default = isinstance(value, collections.defaultdict)
            factory = self._factory(value, path, origin) if is_default else None
            pairs = [
                [self.describe(key, path), self.describe(one, f"{path}[{_text_of(key, index)}]")]
                for index, (key, one) in enumerate(value.items())
            ]
            return "dict", [objects.name_of(type(value)), pairs, factory]
        if isinstance(value, list | set | bytearray | collections.deque):
            limit = getattr(value, "maxlen", None)
            return "collection", [objects.name_of(type(value)), self._each(value, path), limit]
        if type(value) is random.Random:
            return "python generator", value.getstate()
        if isinstance(value, np.random.RandomState):
            return "numpy state", value.get_state(legacy=False)
        if isinstance(value, np.random.Generator):
            return "numpy generator", value.bit_generator.state
        if (variables := objects.variables_of(value)) is not None:
            return self._variables(value, variables, path, origin)
        if objects.is_open(value) and (origin or not _is_new_handle(value)):
            attributes = objects.attributes_of(value).items()
            state = {name: self.describe(one, f"{path}.{name}") for name, one in attributes}
            return "object", [objects.name_of(type(value)), state]
        return None

    def _array(self, array: Any, path: str, origin: str | None) -> tuple[str, Any] | None:
        is_masked = isinstance(array, np.ma.MaskedArray)
        if origin and isinstance(array, np.memmap) and not array.flags.writeable:
            return "same", None
        if plain.is_array(array) and not is_masked:
            return "array", array
        if array.dtype.kind in "OSU" and not is_masked:
            return "other array", [array.dtype.str, array.shape, self._each(array.flat, path)]
        return None

    def _factory(self, mapping: Any, path: str, origin: str | None) -> Any:
        """Of a `defaultdict`. A function that a later run lacks is told by what it returns."""
        factory = mapping.default_factory
        if isinstance(factory, type):
            return Record("class", objects.name_of(factory))
        if factory is None or id(factory) in self._origins.paths or not self._origins.is_complete:
            return self.describe(factory, f"{path}.default_factory")
        if origin:
            return HANDLE
        is_rebuilt = getattr(factory, "func", None) is copy.deepcopy
        if not is_rebuilt and (not isinstance(factory, types.FunctionType) or factory.__closure__):
            raise UnsavableError(path, "a defaultdict whose default depends on other state")
        return Record("default", self.describe(factory(), path))

    def _variables(
        self, value: Any, variables: list[Any], path: str, origin: str | None
    ) -> tuple[str, Any] | None:
        own = [one for one in variables if not self._is_elsewhere(one)]
        is_one = isinstance(value, tf.Variable | keras.Variable)
        if origin is None and not own:
            return None
        if origin is None and not is_one:
            raise UnsavableError(path, f"a {type(value).__name__} made after training began")
        if origin and self._origins.marks.setdefault(id(value), len(own)) != len(own):
            raise UnsavableError(path, f"a {type(value).__name__} built after training began")
        for variable in own:
            self._spend(variable)
        values = self._each([tf.convert_to_tensor(stored_in(one)) for one in own], path)
        if origin:
            return "variables", values
        options = {
            "is_keras": isinstance(value, keras.Variable),
            "is_distributed": objects.scope_of(value) is not None,
            "trainable": value.trainable,
            "aggregation": str(getattr(value.aggregation, "name", value.aggregation)),
            "synchronization": str(getattr(value.synchronization, "name", value.synchronization)),
        }
        return "variable", [values[0], options]

    def _closed(self, value: Any, path: str, origin: str | None) -> Record:
        """An object whose state cannot be taken must be one from the start, and unchanged."""
        if objects.is_handle(value) or objects.variables_of(value) is not None:
            return Record("same", None, origin) if origin else HANDLE
        mark = _mark_of(value)
        if origin is None or self._origins.marks.setdefault(id(value), mark) != mark:
            raise UnsavableError(path, f"a {type(value).__name__}")
        return Record("same", None, origin)


def _is_new_handle(value: Any) -> bool:
    return objects.is_handle(value) and not objects.is_callback(value)


def _text_of(key: Any, index: int) -> str:
    """Another key may print its address, which a later run does not share."""
    return repr(key) if isinstance(key, str | int) else f"#{index}"


def _bytes_in(value: Any) -> int:
    if isinstance(value, np.ndarray):
        return value.nbytes
    is_tensor = isinstance(value, tf.Tensor | tf.Variable | keras.Variable)
    return math.prod(size or 1 for size in value.shape) * 4 if is_tensor else 0


def _mark_of(value: Any) -> Any:
    """As far as a library's object shows its content, as a table or a sparse matrix does."""
    if hasattr(value, "nnz"):
        return value.shape, value.nnz
    if isinstance(value, np.ndarray) or hasattr(type(value), "to_numpy"):
        array = np.asarray(value)
        return digest_of(array) if plain.is_array(array) else hash(tuple(map(str, array.flat)))
    is_standard = type(value).__module__ in ("builtins", "itertools", "collections", "_collections")
    if isinstance(value, Iterator) and is_standard:
        # What is left, a `count`'s number, and the same of those that it reads, as `zip` does.
        held = gc.get_referents(value)
        held += [one for some in held if type(some) is tuple for one in some]
        inner = [_mark_of(one) for one in held if isinstance(one, Iterator)]
        # A generator's line and local numbers.
        place = getattr(getattr(value, "gi_frame", None), "f_lasti", None)
        numbers = [repr(one) for one in held if isinstance(one, int | float | np.generic)]
        return operator.length_hint(value, -1), repr(value), inner, place, numbers
    return None


def digest_of(array: Any) -> Any:
    flat = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    return array.shape, array.dtype.name, zlib.crc32(flat.data)
