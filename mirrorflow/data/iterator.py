"""Iterators that yield one share per replica."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from mirrorflow._tf.autograph import unconverted
from mirrorflow._tf.data import Layout, ReadyOptional, is_none, optional_from
from mirrorflow._tf.values import Composite, CompositeSpec
from mirrorflow.core.values import PerReplica, PerReplicaSpec
from mirrorflow.data.channel import Channel
from mirrorflow.data.generated import RESOURCE
from mirrorflow.data.multi_device_iterator import MultiDeviceIterator


def step_spec(share_specs: Sequence[Any]) -> Any:
    """The type of one step: the element's structure, with per-replica leaves."""
    if len(share_specs) == 1:
        return share_specs[0]
    return tf.nest.map_structure(
        lambda *specs: specs[0] if is_none(specs[0]) else PerReplicaSpec(*specs),
        *share_specs,
    )


def as_step(shares: Sequence[Any]) -> Any:
    if len(shares) == 1:
        return shares[0]
    return tf.nest.map_structure(
        lambda *parts: None if parts[0] is None else PerReplica(parts), *shares
    )


@unconverted
class DistributedIterator(tf.distribute.DistributedIterator, Composite):
    """Yields values to pass to `Strategy.run`. Valid outside replica context."""

    def __init__(self, resources: Sequence[tf.Tensor], share_specs: Sequence[Any]) -> None:
        self._share_specs = tuple(share_specs)
        self._element_spec = step_spec(share_specs)
        self._connect(resources)

    def _connect(self, resources: Sequence[tf.Tensor]) -> None:
        layouts = map(Layout, self._share_specs)
        self._channels = [Channel(*pair) for pair in zip(resources, layouts, strict=True)]
        #: Shares of a step that an error interrupted.
        self._held: list[Any] = []

    @property
    def element_spec(self) -> Any:
        return self._element_spec

    def get_next(self, name: str | None = None) -> Any:
        """Returns the next step's input, or raises `tf.errors.OutOfRangeError` at the end."""
        if not tf.executing_eagerly():
            return as_step([channel.get_next() for channel in self._channels])
        while len(self._held) < len(self._channels):
            try:
                self._held.append(self._channels[len(self._held)].get_next())
            except tf.errors.OutOfRangeError:
                raise
            except tf.errors.OpError:
                self._skip_turn()
                raise
        shares, self._held = self._held, []
        return as_step(shares)

    def _skip_turn(self) -> None:
        """An error took one device's turn, so each later share arrives one device on."""
        held, resources = self._held, [channel.resource for channel in self._channels]
        self._connect(resources[1:] + resources[:1])
        self._held = held

    def get_next_as_optional(self) -> tf.experimental.Optional:
        """Returns an Optional of the next step's input, which is empty at the end."""
        if tf.executing_eagerly():
            try:
                return ReadyOptional(self._element_spec, self.get_next(), present=True)
            except tf.errors.OutOfRangeError:
                return ReadyOptional(self._element_spec, present=False)
        optionals = [channel.get_next_as_optional() for channel in self._channels]

        def whole_step() -> tf.Tensor:
            step = as_step([optional.get_value() for optional in optionals])
            return tf.raw_ops.OptionalFromValue(components=Layout(self._element_spec).tensors(step))

        variant = tf.cond(optionals[-1].has_value(), whole_step, tf.raw_ops.OptionalNone)
        return optional_from(variant, self._element_spec)

    def __iter__(self) -> "DistributedIterator":
        return self

    def __next__(self) -> Any:
        try:
            return self.get_next()
        except tf.errors.OutOfRangeError:
            raise StopIteration from None

    next = __next__

    def spec(self) -> "DistributedIteratorSpec":
        return DistributedIteratorSpec(*self._share_specs)


@unconverted
class InitializableIterator(DistributedIterator):
    """An iterator that can start again, and that a session can run."""

    def __init__(self, transport: MultiDeviceIterator, share_specs: Sequence[Any]) -> None:
        super().__init__([channel.resource for channel in transport.channels], share_specs)
        self._transport = transport

    def initialize(self) -> Any:
        """Returns the op that starts a new pass; eagerly, starts one."""
        self._connect([channel.resource for channel in self._transport.channels])
        return self._transport.initializer

    @property
    def initializer(self) -> Any:
        return self.initialize()


class DistributedIteratorSpec(CompositeSpec):
    value_type = DistributedIterator

    def __init__(self, *share_specs: Any) -> None:
        self._share_specs = share_specs

    def arguments(self) -> tuple[Any, ...]:
        return self._share_specs

    def part_specs(self) -> list[tf.TensorSpec]:
        return [RESOURCE] * len(self._share_specs)

    def take_apart(self, value: DistributedIterator) -> list[tf.Tensor]:
        return [channel.resource for channel in value._channels]

    def put_together(self, parts: Sequence[tf.Tensor]) -> DistributedIterator:
        return DistributedIterator(parts, self._share_specs)
