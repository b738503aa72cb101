"""One dataset, dealt in turn to several devices."""

import collections
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from mirrorflow._tf.autograph import unconverted
from mirrorflow._tf.data import Layout, ReadyOptional, copies_to_gpu
from mirrorflow._tf.values import Composite, CompositeSpec
from mirrorflow.core import devices as device_names
from mirrorflow.data.generated import RESOURCE
from mirrorflow.data.iterators.channel import Channel
from mirrorflow.data.iterators.feeds import DeviceFeeds, opened, restarted
from mirrorflow.data.iterators.leads import Leads


def require_dataset(value: Any, what: str) -> None:
    if not isinstance(value, tf.data.Dataset):
        raise TypeError(
            f"Expected a `tf.data.Dataset` as {what}, received {type(value).__name__}. Wrap "
            "arrays with `tf.data.Dataset.from_tensor_slices`, and generators with "
            "`tf.data.Dataset.from_generator`; a dataset can be distributed only once."
        )
    if copies_to_gpu(value):
        raise ValueError(
            f"Expected a dataset on the host as {what}, received one that `prefetch_to_device` or "
            "`copy_to_device` moves to a GPU. Leave that call out: each replica's rows are "
            "prefetched to its device."
        )


@unconverted
class MultiDeviceIterator(Composite, DeviceFeeds):
    """Runs a dataset once, and hands its elements to `devices` in turn. Valid in any context.

    Args:
      dataset: a `tf.data.Dataset`.
      devices: the devices to feed. One may be listed several times.
      max_buffer_size: elements held for each device on the source device. It is raised to
        `prefetch_buffer_size`, and to 1, if it is smaller.
      prefetch_buffer_size: elements prefetched on each device; 0 turns prefetch off.
      source_device: where the dataset runs.
    """

    def __init__(
        self,
        dataset: tf.data.Dataset,
        devices: Sequence[str],
        max_buffer_size: int = 1,
        prefetch_buffer_size: int = 1,
        source_device: str = "/cpu:0",
    ) -> None:
        require_dataset(dataset, "`dataset`")
        super().__init__(dataset, devices, max_buffer_size, prefetch_buffer_size, source_device)
        self._checked, start = opened(self._devices, self._checked_feeds(), self.channels[0].layout)
        self._initializer = start and tf.group(self._initializer, start)

    def _forget_reads(self) -> None:
        self._leads: Leads | None = None
        #: For each device, the elements and errors that were read eagerly but not delivered.
        self._held: list[collections.deque[Any]] = [collections.deque() for _ in self._devices]

    def _checked_feeds(self) -> list[tf.data.Dataset]:
        self._forget_reads()
        self._leads = Leads(self._devices, self._source_device, self._buffer, self._prefetch)
        return [self._leads.checked(*pair) for pair in enumerate(self.channels)]

    @property
    def element_spec(self) -> Any:
        return self._checked[0].layout.spec

    def _restart(self, dataset: tf.data.Dataset) -> Any:
        return tf.group(super()._restart(dataset), restarted(self._checked, self._checked_feeds()))

    def get_next(self, device: str | None = None) -> Any:
        """Returns a list with each device's next element, or the next element of `device`.

        Raises:
          tf.errors.OutOfRangeError: if a device has no element left. Use
            `get_next_as_optional` to receive a last round that does not reach every device.
          tf.errors.InvalidArgumentError: if `device` is as far ahead as the buffers allow, and
            no other thread reads the other devices in time. No element is lost.
        """
        if device is None:
            if not tf.executing_eagerly():
                return [channel.get_next() for channel in self._checked]
            self._hold_round()
            if not all(self._held):
                raise tf.errors.OutOfRangeError(None, None, "End of sequence")
            return [held.popleft() for held in self._held]
        name = device_names.canonical(getattr(device, "name", device))
        if name not in self._devices:
            raise ValueError(
                f"Expected one of this iterator's devices, {self._devices}, received {device!r}."
            )
        index = self._devices.index(name)
        if not (tf.executing_eagerly() and self._held[index]):
            return self._checked[index].get_next()
        element = self._held[index].popleft()
        if isinstance(element, tf.errors.OpError):
            raise element
        return element

    def get_next_as_optional(self) -> list[tf.experimental.Optional]:
        """Returns one Optional per device, which is empty once that device has no element."""
        if not tf.executing_eagerly():
            return [channel.get_next_as_optional() for channel in self._checked]
        self._hold_round()
        return [
            ReadyOptional(self.element_spec, held.popleft(), present=True)
            if held
            else ReadyOptional(self.element_spec, present=False)
            for held in self._held
        ]

    def _hold_round(self) -> None:
        """Gets an element ready for each device that has one left, or raises the next error.

        All devices are read even if one fails, or that one would run ahead of the others.
        """
        order = self._leads.last_first() if self._leads else range(len(self._held))
        for index in [] if all(self._held) else order:
            held = self._held[index]
            try:
                held.append(self._checked[index].get_next())
            except tf.errors.OutOfRangeError:
                continue
            except tf.errors.OpError as error:
                held.append(_detached(error))
        for held in self._held:
            if held and isinstance(held[0], tf.errors.OpError):
                raise held.popleft()

    def __iter__(self) -> "MultiDeviceIterator":
        return self

    def __next__(self) -> Any:
        try:
            return self.get_next()
        except tf.errors.OutOfRangeError:
            raise StopIteration from None

    def _spec(self) -> "_Spec":
        return _Spec(self._devices, self._buffer, self.element_spec)


class _Spec(CompositeSpec):
    value_type = MultiDeviceIterator

    def __init__(self, devices: tuple[str, ...], buffer: int, element_spec: Any) -> None:
        self._arguments = devices, buffer, element_spec

    def arguments(self) -> tuple[Any, ...]:
        return self._arguments

    def part_specs(self) -> list[tf.TensorSpec]:
        return [RESOURCE] * len(self._arguments[0])

    def take_apart(self, value: MultiDeviceIterator) -> list[tf.Tensor]:
        return [channel.resource for channel in value._checked]

    def put_together(self, parts: Sequence[tf.Tensor]) -> MultiDeviceIterator:
        value = object.__new__(MultiDeviceIterator)
        value._devices, value._buffer, element_spec = self._arguments
        value._forget_reads()
        layout = Layout(element_spec)
        value._checked = [
            Channel(resource, layout, device)
            for resource, device in zip(parts, value._devices, strict=True)
        ]
        return value


def _detached(error: tf.errors.OpError) -> tf.errors.OpError:
    """Without the frames that would keep a dropped iterator, and its threads, alive."""
    return type(error)(error.node_def, error.op, error.message)
