"""The values that a run's variables had at the end of a step, for a worker that is left alone.

A small model's are held by reference, so any later write is undone. That would double a large
model's memory, so its weights and slots count only while it is proved that nothing wrote them.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from mirrorflow._tf import accesses, checkpoints, references
from mirrorflow._tf.strategies import stored_in
from mirrorflow._tf.write_log import WriteLog
from mirrorflow.checkpoint import contents
from mirrorflow.checkpoint.keeping.notes import UnsureError
from mirrorflow.variables.across_workers import OnReadAcrossWorkers
from mirrorflow.variables.layouts import Addends
from mirrorflow.variables.policies import OnReadPolicy
from mirrorflow.variables.spread import SpreadPolicy
from mirrorflow.variables.variable import DistributedVariable
from mirrorflow.variables.writes import Aggregation

#: Of a small model. Each variable that is held costs some microseconds a step, and a copy.
_MOST_BYTES, _MOST_VARIABLES = 4 << 20, 128
#: Of a large model, variables up to this size are held unless an optimizer updates them.
_SMALL_BYTES = 64 << 10


class Variables:
    """Those that a checkpoint of `root` holds now. Raises `UnsureError` if no worker has all."""

    def __init__(self, root: tf.train.Checkpoint) -> None:
        self._made = accesses.counts["made"]
        owners: list[Any] = []
        checkpoints.entries_of(root, lambda owner, read: owners.append(owner))
        self._all = [*{id(one): one for one in map(stored_in, owners)}.values()]
        for variable in self._all:
            _require_keepable(variable)
        self.on_read = [one for one in self._all if isinstance(_policy(one), OnReadAcrossWorkers)]
        others = [one for one in self._all if not isinstance(_policy(one), OnReadAcrossWorkers)]
        #: The first copy of each of the others, by its id.
        self.copies = {
            id(one): one.values[0] if isinstance(one, DistributedVariable) else one
            for one in others
        }
        spread: list[Any] = [p for p in map(_policy, others) if isinstance(p, SpreadPolicy)]
        self._addends = [*{id(p.parts.layout.apart): p.parts.layout for p in spread}.values()]
        held = {*map(id, _affordable(others, root))}
        #: The ids of the handles of those that are not held.
        self.watched = {id(copy.handle) for key, copy in self.copies.items() if key not in held}
        parts = [part for one in self.on_read for part in (*one.values, *_policy(one).record())]
        self.reader = references.Reader([*(self.copies[key] for key in held), *parts])

    @property
    def is_outdated(self) -> bool:
        return self._made != accesses.counts["made"]

    @property
    def is_settled(self) -> bool:
        """False while workers hold terms of accumulated gradients."""
        return all(layout.is_mirrored() for layout in self._addends)


class Values:
    """Those of now.

    Attributes:
      terms: by place in `on_read`, this worker's terms of the aggregates that it does not know.
    """

    def __init__(self, variables: Variables) -> None:
        self._variables, self._written = variables, accesses.counts["written"]
        self._held, self.writes = variables.reader.read(), WriteLog(variables.watched)
        self._wholes: dict[int, tf.Tensor] = {}
        self.terms: dict[int, Any] = {}
        for place, variable in enumerate(variables.on_read):
            last, *changed = [self._held[id(one)] for one in _policy(variable).record()] or [None]
            if last is not None and not any(changed):
                self._wholes[place] = last
            else:
                self.terms[place] = [np.asarray(self._held[id(one)]) for one in variable.values]

    def refreshed(self) -> "Values":
        """After an exchange, which may have brought what the chief alone has assigned."""
        return self if self._written == accesses.counts["written"] else Values(self._variables)

    def entries(
        self, root: tf.train.Checkpoint, terms: Sequence[Mapping[int, Any]]
    ) -> list[checkpoints.Entry]:
        """`terms` are each worker's. Raises `UnsureError`."""
        if self.writes.may_have_written():
            raise UnsureError("the step that failed may have written some weights already")
        variables = self._variables
        places = {id(variable): place for place, variable in enumerate(variables.on_read)}

        def value_of(variable: Any) -> Any:
            if (copy := variables.copies.get(id(variable))) is not None:
                return self._held[id(copy)] if id(copy) in self._held else copy.value()
            if (place := places.get(id(variable))) is None:
                raise UnsureError("the step that failed has made variables")
            if place in self._wholes:
                return self._wholes[place]
            if not all(place in own for own in terms):
                raise UnsureError("the lost worker had a part of the metrics of the last step")
            return _aggregate(variable, [term for own in terms for term in own[place]])

        return checkpoints.entries_of(
            root, lambda owner, _: tf.identity(value_of(stored_in(owner)))
        )


def _affordable(variables: Sequence[Any], root: tf.train.Checkpoint) -> Sequence[Any]:
    if len(variables) <= _MOST_VARIABLES and sum(map(_bytes_in, variables)) <= _MOST_BYTES:
        return variables
    listed = (getattr(one, "variables", ()) for one in contents.optimizers_of(root))
    slots = {id(stored_in(one)) for own in listed for one in (own() if callable(own) else own)}
    return [
        one
        for one in variables
        if one.shape.rank == 0
        or (_bytes_in(one) <= _SMALL_BYTES and not one.trainable and id(one) not in slots)
    ]


def _policy(variable: Any) -> Any:
    return getattr(variable, "own_policy", None)


def _require_keepable(variable: Any) -> None:
    policy = _policy(variable)
    if not isinstance(variable, tf.Variable):
        raise UnsureError(f"the run saves a {type(variable).__name__}, which is no variable")
    if isinstance(policy, SpreadPolicy) and not isinstance(policy.parts.layout, Addends):
        raise UnsureError("the state is sharded, and each worker had a part of it")
    if isinstance(policy, OnReadPolicy) and not isinstance(policy, OnReadAcrossWorkers):
        raise UnsureError(f"variable {variable.name!r} belongs to another strategy")


def _bytes_in(variable: tf.Variable) -> int:
    return int((variable.shape.num_elements() or 0) * variable.dtype.size)


def _aggregate(variable: DistributedVariable, terms: Sequence[Any]) -> tf.Tensor:
    if variable.aggregation not in (Aggregation.SUM, Aggregation.MEAN):
        return tf.constant(terms[0])
    total = tf.add_n([*map(tf.constant, terms)])
    is_mean = variable.aggregation == Aggregation.MEAN
    return tf.cast(total / len(terms), variable.dtype) if is_mean else total
