"""Turns plain data from `describing` back into what a callback held."""

import collections
import contextlib
import copy
import functools
import random
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from mirrorflow._tf.strategies import stored_in
from mirrorflow.checkpoint.plain import Record
from mirrorflow.keras.callback_state import objects
from mirrorflow.keras.callback_state.describing import Origins
from mirrorflow.keras.callback_state.values import SPELLINGS

#: In place of a handle, or of an object that this run does not have.
ABSENT = object()


class MismatchError(Exception):
    """The message says what the state needs, and this run lacks."""


class Rebuilder:
    def __init__(self, origins: Origins, is_elsewhere: Callable[[Any], bool], scope: Any) -> None:
        self._origins, self._is_elsewhere, self._scope = origins, is_elsewhere, scope
        self._class_named = functools.cache(objects.class_named)

    def rebuild(self, described: Any) -> Any:
        if type(described) is tuple:
            return tuple(None if one is ABSENT else one for one in map(self.rebuild, described))
        if type(described) is not Record:
            return described
        if described.kind in SPELLINGS:
            return SPELLINGS[described.kind].read(described.content)
        present = self._origins.by_path.get(described.origin or "", ABSENT)
        return getattr(self, f"_{described.kind.replace(' ', '_')}")(described.content, present)

    def _each(self, described: list[Any]) -> list[Any]:
        return [one for one in map(self.rebuild, described) if one is not ABSENT]

    def _class(self, name: str, present: Any = ABSENT) -> Any:
        if objects.name_of(type(present)) == name:
            return type(present)
        if (kind := self._class_named(name)) is None:
            raise MismatchError(f"the class {name.partition(':')[2]}, which is not defined yet")
        return kind

    def _same(self, _: None, present: Any) -> Any:
        return present

    _handle = _same

    def _strings(self, content: Any, _: Any) -> Any:
        return tf.constant(self.rebuild(content), tf.string)

    def _member(self, content: list[Any], _: Any) -> Any:
        return self._class(content[0])(self.rebuild(content[1]))

    def _frozenset(self, content: list[Any], _: Any) -> Any:
        return frozenset(self._each(content))

    def _namedtuple(self, content: list[Any], _: Any) -> Any:
        name, fields, members = content
        kind = self._class_named(name)
        if getattr(kind, "_fields", None) != tuple(fields):  # It is defined in a later call.
            make: Any = collections.namedtuple
            kind = make(name.replace(":", ".").split(".")[-1], fields)
        return tuple.__new__(kind, self.rebuild(tuple(members)))

    def _default(self, content: Any, _: Any) -> Any:
        return functools.partial(copy.deepcopy, self.rebuild(content))

    def _array(self, array: Any, present: Any) -> Any:
        if not (
            isinstance(present, np.ndarray)
            and (present.shape, present.dtype) == (array.shape, array.dtype)
        ):
            return array.copy()
        if present.flags.writeable:
            present[...] = array
        return present

    def _other_array(self, content: list[Any], present: Any) -> Any:
        dtype, shape, members = content
        array = np.empty(len(members), dtype)
        for index, member in enumerate(self.rebuild(tuple(members))):
            array[index] = member
        return self._array(array.reshape(shape), present)

    def _dict(self, content: list[Any], present: Any) -> Any:
        name, pairs, factory = content
        kind = self._class(name, present)
        target = present if type(present) is kind else kind.__new__(kind)
        rebuilt = [(self.rebuild(key), self.rebuild(one)) for key, one in pairs]
        rebuilt = [(k, target.get(k, one) if one is ABSENT else one) for k, one in rebuilt]
        target.clear()
        for key, one in rebuilt:
            if key is not ABSENT and one is not ABSENT:
                target[key] = one
        if factory is not None and (factory := self.rebuild(factory)) is not ABSENT:
            target.default_factory = factory
        return target

    def _collection(self, content: list[Any], present: Any) -> Any:
        name, members, limit = content
        kind, members = self._class(name, present), self._each(members)
        target = present if type(present) is kind else kind.__new__(kind)
        if target is not present and limit is not None:
            collections.deque.__init__(target, maxlen=limit)
        target.clear()
        (target.update if isinstance(target, set) else target.extend)(members)
        return target

    def _python_generator(self, state: Any, present: Any) -> Any:
        target = present if isinstance(present, random.Random) else random.Random()
        target.setstate(state)
        return target

    def _numpy_state(self, state: dict[str, Any], present: Any) -> Any:
        if not isinstance(present, np.random.RandomState):
            present = np.random.RandomState(self._bits(state))
        present.set_state(state)
        return present

    def _numpy_generator(self, state: dict[str, Any], present: Any) -> Any:
        if not isinstance(present, np.random.Generator):
            present = np.random.Generator(self._bits(state))
        present.bit_generator.state = state
        return present

    def _bits(self, state: dict[str, Any]) -> Any:
        if (name := state["bit_generator"]) not in (
            "MT19937",
            "PCG64",
            "PCG64DXSM",
            "Philox",
            "SFC64",
        ):
            raise MismatchError(f"a generator of the kind {name}")
        return getattr(np.random, name)()

    def _variables(self, values: list[Any], present: Any) -> Any:
        if present is ABSENT:
            return ABSENT
        own = [one for one in objects.variables_of(present) or [] if not self._is_elsewhere(one)]
        values = self._each(values)
        saved = [f"{one.dtype.name} {one.shape.as_list()}" for one in values]
        fits = len(own) == len(values) and all(
            stored.dtype == value.dtype and stored.shape.is_compatible_with(value.shape)
            for stored, value in zip(map(stored_in, own), values, strict=True)
        )
        if not fits:
            raise MismatchError(f"variables of {', '.join(saved):.200}")
        for variable, value in zip(own, values, strict=True):
            stored_in(variable).assign(value)
        return present

    def _variable(self, content: list[Any], _: Any) -> Any:
        value, options = self.rebuild(content[0]), dict(content[1])
        is_keras, is_distributed = options.pop("is_keras"), options.pop("is_distributed")
        with self._scope() if is_distributed else contextlib.nullcontext():
            if is_keras:
                return keras.Variable(value, dtype=value.dtype.name, **options)
            return tf.Variable(
                value,
                trainable=options["trainable"],
                aggregation=tf.VariableAggregation[options["aggregation"]],
                synchronization=tf.VariableSynchronization[options["synchronization"]],
            )

    def _object(self, content: list[Any], present: Any) -> Any:
        kind = self._class(content[0], present)
        target = present if type(present) is kind else kind.__new__(kind)
        for name, described in content[1].items():
            if (value := self.rebuild(described)) is not ABSENT:
                object.__setattr__(target, name, value)
        return target
