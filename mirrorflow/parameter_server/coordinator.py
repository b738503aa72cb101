"""Schedules functions on the workers of a `ParameterServerStrategy`."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from mirrorflow._tf.autograph import unconverted
from mirrorflow._tf.function_edits import with_defaults
from mirrorflow.errors import ContextError
from mirrorflow.parameter_server.per_worker import PerWorkerDataset, PerWorkerValues
from mirrorflow.parameter_server.programs.latest_call import LatestCall
from mirrorflow.parameter_server.steps import RemoteValue, map_arguments
from mirrorflow.parameter_server.strategy import ParameterServerStrategy


@unconverted
class ClusterCoordinator:
    """Its methods are valid on the chief, outside any `tf.function`. A strategy has one.

    Args:
      strategy: a `ParameterServerStrategy`.
    """

    #: For each function, its trace for the latest arguments.
    _traces: weakref.WeakKeyDictionary[Any, LatestCall]

    def __new__(cls, strategy: Any) -> "ClusterCoordinator":
        if not isinstance(strategy, ParameterServerStrategy):
            raise ValueError(
                f"Expected mirrorflow's `ParameterServerStrategy`, received {strategy!r:.80}. "
                "Other strategies need no coordinator: call the step function directly."
            )
        if strategy._coordinator is None:
            strategy._coordinator = super().__new__(cls)
            strategy._coordinator._traces = weakref.WeakKeyDictionary()
        coordinator: ClusterCoordinator = strategy._coordinator
        return coordinator

    def __init__(self, strategy: ParameterServerStrategy) -> None:
        self._strategy, self._dispatcher = strategy, strategy._dispatcher

    @property
    def strategy(self) -> ParameterServerStrategy:
        return self._strategy

    def schedule(
        self, fn: Any, args: Sequence[Any] | None = None, kwargs: Any = None
    ) -> RemoteValue:
        """Queues a `tf.function` for the next free worker. It waits only if the queue is full.

        The function runs at least once: again if its worker is lost. Keras's metrics count it once.
        If an earlier one has failed, this raises that error instead, and the steps that were still
        waiting are cancelled.
        """
        return self._dispatcher.schedule(
            *self._call(fn, () if args is None else args, kwargs or {})
        )

    def _call(self, fn: Any, args: Any, kwargs: Any) -> tuple[Any, Any, Any]:
        """The traced function, and its arguments."""
        kinds = tf.types.experimental.PolymorphicFunction, tf.types.experimental.ConcreteFunction
        if not isinstance(fn, kinds) or not isinstance(args, list | tuple):
            raise TypeError(
                f"Expected a `tf.function` and a tuple of `args` to schedule, received "
                f"{type(fn).__name__} and {type(args).__name__}. Only a graph can be sent to a "
                "worker: write `schedule(tf.function(step), args=(x,))`."
            )
        if not tf.executing_eagerly():
            raise ContextError(
                "Expected eager code for `schedule`, received a call inside a `tf.function`. "
                "Schedule from Python."
            )
        if not isinstance(fn, kinds[0]):
            return fn, *map_arguments(_fixed, args, kwargs)
        latest = self._traces.setdefault(fn, LatestCall(PerWorkerValues))
        if known := latest.results(args, kwargs):
            return known[0], tuple(args), {}
        args, kwargs = map_arguments(_fixed, *with_defaults(fn, args, kwargs))
        workers = len(self._dispatcher.tasks.workers)
        like = map_arguments(
            lambda value: value._like(workers) if isinstance(value, PerWorkerValues) else value,
            args,
            kwargs,
        )
        with self._strategy.scope():
            concrete = fn.get_concrete_function(*like[0], **like[1])
        latest.note(args, kwargs, [concrete])
        return concrete, args, kwargs

    def join(self) -> None:
        """Waits for all scheduled functions. Raises the error of one that failed, once."""
        self._dispatcher.join()

    def done(self) -> bool:
        """Whether all scheduled functions have run. Raises as `join` does."""
        return self._dispatcher.done()

    def fetch(self, val: Any) -> Any:
        """Waits for each `RemoteValue` in a structure, and puts its `fetch()` in its place."""
        return tf.nest.map_structure(lambda v: v.fetch() if isinstance(v, RemoteValue) else v, val)

    def create_per_worker_dataset(
        self, dataset_fn: Callable[[], tf.data.Dataset] | tf.data.Dataset
    ) -> PerWorkerDataset:
        """A dataset that each worker builds and reads by itself. Pass `iter` of it to `schedule`.

        A restarted worker begins it again, so it should shuffle and repeat. Even with seeds, each
        worker shuffles and augments in a way of its own.
        """
        return PerWorkerDataset(dataset_fn)


def _fixed(value: Any) -> Any:
    """The program may change an array before the step runs."""
    if isinstance(value, RemoteValue | PerWorkerDataset):
        remedy = "value.get()" if isinstance(value, RemoteValue) else "iter(dataset)"
        raise ValueError(
            f"Expected tensors or per-worker values as arguments, received a "
            f"{type(value).__name__}. Pass `{remedy}`."
        )
    return tf.constant(value.copy()) if isinstance(value, np.ndarray) else value
