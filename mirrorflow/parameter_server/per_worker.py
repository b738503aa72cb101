"""Values of which each worker has its own, and which it makes again after a restart."""

import itertools
import threading
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from mirrorflow._tf import remote
from mirrorflow._tf.autograph import unconverted
from mirrorflow.errors import ContextError
from mirrorflow.parameter_server.programs.datasets import FromFunction, FromGraph

#: A prime, above the number of workers times that of their returns in any likely job.
_STREAMS_OF_AN_ITERATOR = 1_000_003


class _Here(threading.local):
    #: On the thread that feeds a worker, that worker's index.
    worker: int | None = None
    #: Whether this is one of the coordinator's own threads, and not the program's.
    is_internal = False


here = _Here()


@unconverted
class PerWorkerValues:
    """An argument for `schedule`, of which the function gets its own worker's value.

    Valid on the chief, outside any `tf.function`.

    Args:
      values: one for each worker of the cluster, all of one type.
    """

    def __init__(self, values: Any) -> None:
        self._values = tuple(values)

    def _like(self, workers: int) -> Any:
        """What a function is traced for."""
        if len(self._values) != workers:
            raise ValueError(
                f"Expected a value for each of {workers} workers, received {len(self._values)}. "
                "Give one for every worker of the cluster."
            )
        return tf.nest.map_structure(tf.convert_to_tensor, self._values[0])

    def _make(self, position: int, stream: int, caller: remote.Caller) -> Any:
        return tf.nest.map_structure(tf.convert_to_tensor, self._values[position])


@unconverted
class PerWorkerIterator(PerWorkerValues):
    def __init__(self, source: FromFunction | FromGraph, number: int) -> None:
        """`number` counts the dataset's iterators, each of which shuffles anew."""
        self._source, self._function, self._number = source, source.function, number
        self._spec = remote.result_spec(self._function)

    @property
    def element_spec(self) -> Any:
        return self._function.structured_outputs.element_spec

    def _like(self, workers: int) -> Any:
        return self._spec

    def _make(self, position: int, stream: int, caller: remote.Caller) -> Any:
        return caller.call(self._source.make, stream + self._number * _STREAMS_OF_AN_ITERATOR)

    def __iter__(self) -> "PerWorkerIterator":
        return self

    def __next__(self) -> Any:
        raise ContextError(
            "Expected a scheduled function to read a per-worker iterator, received a read on the "
            "coordinator. Pass the iterator in the `args` of `schedule`, and call `next` there."
        )

    get_next = __next__


@unconverted
class PerWorkerDataset:
    """`iter` of it, outside any `tf.function`, gives every worker an iterator of its own."""

    def __init__(self, dataset_fn: Callable[[], Any] | tf.data.Dataset) -> None:
        self._source: FromFunction | FromGraph
        self._iterators = itertools.count()
        if isinstance(dataset_fn, tf.data.Dataset):
            self._source = FromGraph(dataset_fn)
            return
        if not callable(dataset_fn):
            raise TypeError(
                f"Expected a `tf.data.Dataset`, or a function that returns one, received "
                f"{type(dataset_fn).__name__}. Wrap arrays with `from_tensor_slices`."
            )
        self._source = FromFunction(dataset_fn)
        if any(t.dtype == tf.variant for t in self._source.function.graph.external_captures):
            self._source = FromGraph(dataset_fn())  # It uses a dataset that was made outside.

    @property
    def element_spec(self) -> Any:
        return self._source.function.structured_outputs.element_spec

    def __iter__(self) -> PerWorkerIterator:
        if not tf.executing_eagerly():
            raise ContextError(
                "Expected eager code for `iter` of a per-worker dataset, received a call inside a "
                "`tf.function`. Make the iterator outside, and pass it to `schedule`."
            )
        return PerWorkerIterator(self._source, next(self._iterators))


def experimental_get_current_worker_index() -> tf.Tensor:
    """The index of the worker that runs the function, as an int64 tensor.

    Valid inside a scheduled `tf.function`, and in the `dataset_fn` of a per-worker dataset.
    """

    def index() -> int:
        if here.worker is None:
            raise ContextError(
                "Expected a function that runs on a worker to ask for the worker's index, but this "
                "is the coordinator. Ask in a function given to `schedule` or "
                "`create_per_worker_dataset`."
            )
        return here.worker

    if not tf.inside_function():
        return tf.constant(index(), tf.int64)
    return remote.value_at_call_time(index, tf.TensorSpec([], tf.int64))
