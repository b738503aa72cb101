"""A dataset whose iterators feed every replica its share."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from mirrorflow._tf.autograph import loop_over_iterator, unconverted
from mirrorflow.core import devices as device_names
from mirrorflow.core.options import InputContext, InputOptions, InputReplicationMode
from mirrorflow.data import dealers
from mirrorflow.data.dealers import Dealer
from mirrorflow.data.iterator import DistributedIterator, step_spec
from mirrorflow.data.multi_device_iterator import MultiDeviceIterator, require_dataset


@dataclasses.dataclass(frozen=True)
class Route:
    """Where a pipeline's shares go."""

    devices: tuple[str, ...]
    host: str
    prefetch: int

    @classmethod
    def to(cls, devices: Sequence[str], options: Any) -> "Route":
        host = device_names.host_of(devices[0])
        targets = tuple(devices) if options.experimental_fetch_to_device else (host,) * len(devices)
        return cls(targets, host, options.experimental_per_replica_buffer_size)

    def open(self, shares: tf.data.Dataset) -> MultiDeviceIterator:
        return MultiDeviceIterator(shares, self.devices, 1, self.prefetch, self.host)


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


@unconverted
class DistributedDataset(tf.distribute.DistributedDataset):
    """Iterate over it, eagerly or in a `tf.function`, outside replica context."""

    def __init__(
        self, source: tf.data.Dataset, make_dealer: Callable[[Any], Dealer], route: Route
    ) -> None:
        _support_traced_loops()
        self._source = source
        self._make_dealer = make_dealer
        self._dealer = make_dealer(source.element_spec)
        self._route = route

    @property
    def element_spec(self) -> Any:
        return step_spec(self._dealer.share_specs)

    def cardinality(self) -> tf.Tensor:
        """The number of steps, or `tf.data`'s constant for an infinite or unknown number."""
        elements = self._source.cardinality()
        return tf.where(elements < 0, elements, self._dealer.steps(elements))

    def __iter__(self) -> DistributedIterator:
        return self.make_initializable_iterator()

    def make_initializable_iterator(self, shared_name: str | None = None) -> InitializableIterator:
        """An iterator for graph mode: run its `initializer` before each pass."""
        with tf.device(self._route.host):
            shares = self._dealer.deal(self._source)
        return InitializableIterator(self._route.open(shares), self._dealer.share_specs)

    def reduce(self, initial_state: Any, reduce_func: Callable[[Any, Any], Any]) -> Any:
        """Folds `reduce_func(state, step)` over all steps."""
        iterator = iter(self)

        def step(optional: tf.experimental.Optional, state: Any) -> Any:
            state = reduce_func(state, optional.get_value())
            return iterator.get_next_as_optional(), state

        _, state = tf.while_loop(
            lambda optional, _: optional.has_value(),
            step,
            (iterator.get_next_as_optional(), initial_state),
            parallel_iterations=1,
        )
        return state

    def transformed(
        self, change: Callable[[tf.data.Dataset], tf.data.Dataset]
    ) -> "DistributedDataset":
        """Distributes `change(source)` in the same way. `change` must work row by row."""
        return DistributedDataset(change(self._source), self._make_dealer, self._route)


@functools.cache
def _support_traced_loops() -> None:
    loop_over_iterator(DistributedDataset)


def distribute(
    dataset: tf.data.Dataset, devices: Sequence[str], options: Any
) -> DistributedDataset:
    """Splits each of the dataset's batches among `devices`."""
    require_dataset(dataset, "`dataset`")
    options = _checked(options)
    if options.experimental_replication_mode == InputReplicationMode.PER_REPLICA:
        raise NotImplementedError(
            "Expected InputReplicationMode.PER_WORKER for one dataset, received PER_REPLICA. "
            "For a dataset per replica, use `distribute_datasets_from_function`."
        )
    count = len(devices)
    return DistributedDataset(
        dataset, lambda spec: dealers.SplitBatches(spec, count, count), Route.to(devices, options)
    )


def distribute_from_function(
    dataset_fn: Callable[[InputContext], tf.data.Dataset], devices: Sequence[str], options: Any
) -> DistributedDataset:
    """Hands the batches of `dataset_fn`'s dataset, or datasets, to `devices` unsplit."""
    options = _checked(options)
    route, count = Route.to(devices, options), len(devices)

    def build(device: str, pipelines: int, index: int) -> tf.data.Dataset:
        with tf.device(device):
            dataset = dataset_fn(InputContext(pipelines, index, count))
        require_dataset(dataset, "the result of `dataset_fn`")
        return dataset

    if options.experimental_replication_mode == InputReplicationMode.PER_REPLICA:
        homes = devices if options.experimental_place_dataset_on_device else [route.host] * count
        if any(device_names.type_of(home) != "CPU" for home in homes):
            raise NotImplementedError(
                "Expected datasets that run on a CPU, received "
                "`experimental_place_dataset_on_device` with other devices. Leave it out."
            )
        datasets = [build(home, count, index) for index, home in enumerate(homes)]
        with tf.device(route.host):
            source, pad = dealers.side_by_side(datasets), False
    else:
        source = build(route.host, 1, 0)
        pad = not _fills_every_step(source, count)
    return DistributedDataset(
        source, lambda spec: dealers.WholeBatches(spec, count, pad=pad), route
    )


def _fills_every_step(dataset: tf.data.Dataset, replicas: int) -> bool:
    elements = tf.get_static_value(dataset.cardinality())
    if elements is None or elements == tf.data.UNKNOWN_CARDINALITY:
        return False
    return bool(elements == tf.data.INFINITE_CARDINALITY or elements % replicas == 0)


def _checked(options: Any) -> Any:
    if options is None:
        return InputOptions()
    if not isinstance(options, InputOptions | tf.distribute.InputOptions):
        raise TypeError(
            f"Expected `InputOptions` as `options`, received {type(options).__name__}. Give "
            "`tf.data.Options` to the dataset, with `dataset.with_options`."
        )
    per_replica = options.experimental_replication_mode == InputReplicationMode.PER_REPLICA
    if options.experimental_place_dataset_on_device and not per_replica:
        raise ValueError(
            "Expected InputReplicationMode.PER_REPLICA with "
            "`experimental_place_dataset_on_device`, received PER_WORKER. Change one of the two."
        )
    return options
