"""What the user gave to `fit`, behind the dataset that Keras made of it."""

import inspect
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from mirrorflow.checkpoint import randomness
from mirrorflow.data import python_sources, summaries
from mirrorflow.data.resuming.identity import Source
from mirrorflow.keras import releases
from mirrorflow.keras.internals import ArrayDataAdapter, PyDatasetAdapter, convert_to_sliceable
from mirrorflow.keras.resume.python_dataset import PythonDataset


class Given(NamedTuple):
    """A generator or `PyDataset`, before Keras has read from it."""

    source: Any
    data: dict[str, Any]
    random: dict[str, Any]

    @classmethod
    def of(cls, x: Any) -> "Given | None":
        is_python = python_sources.is_python_data(x)
        return cls(x, python_sources.data_of(x), randomness.state()) if is_python else None


def adapter_of(epochs: Any) -> Any:
    return getattr(epochs.data_adapter, "wrapped", epochs.data_adapter)


def python_dataset_of(epochs: Any) -> PythonDataset | None:
    adapter = adapter_of(epochs)
    return PythonDataset(adapter) if isinstance(adapter, PyDatasetAdapter.get()) else None


def source_of(epochs: Any) -> Source | None:
    """None where the dataset says it all. That of arrays holds the batch size like data."""
    adapter, given = adapter_of(epochs), epochs.given
    if isinstance(adapter, ArrayDataAdapter.get()):
        leaves = keras.tree.flatten(convert_to_sliceable(adapter._inputs, "tensorflow"))
        tensors = tf.nest.flatten([getattr(one, "sparse", one) for one in leaves], True)
        contents = summaries.readable([("arrays", one) for one in tensors if one is not None])
        is_by_batch = adapter._shuffle == "batch"
        size = int(adapter._batch_size)
        way = releases.way_to_shuffle(adapter) if adapter._shuffle else None
        return Source(contents, {}, None if is_by_batch else size, [size] * is_by_batch, (), way)
    if given is None:
        return None
    return Source([], given.data, None, [adapter.num_batches], [given.source])


def drawn_from_at_first(epochs: Any) -> set[str]:
    """The global random generators that a generator has used for Keras's first look at it."""
    if epochs.given is None or not inspect.isgenerator(epochs.given.source):
        return set()
    return {name for name, now in randomness.state().items() if now != epochs.given.random[name]}
