"""Turns a user's data into batches that are the same each time they are read."""

import itertools
from collections.abc import Iterable
from typing import Any

import keras
import tensorflow as tf

from mirrorflow.keras.fit.steps import without_optionals
from mirrorflow.keras.internals import can_convert_arrays, get_data_adapter

_FORMS = (
    "Pass a tuple `(x,)`, `(x, y)` or `(x, y, sample_weight)` of arrays, a `tf.data.Dataset`, a "
    "`keras.utils.PyDataset`, or a generator or list of such tuples."
)
_NO_BATCHES = "Expected at least one batch in `data`, received none. Pass data that has rows."


def replayable(data: Any, batch_size: int | None, limit: int) -> tf.data.Dataset:
    """The first `limit` batches, read now and held in memory."""
    if isinstance(data, tuple):
        source = _from_arrays(data, batch_size)
    elif batch_size is not None:
        raise ValueError(
            f"Expected no `batch_size` with a {type(data).__name__}, which holds batches already, "
            f"received {batch_size}. Leave it out, or pass a tuple of arrays."
        )
    else:
        source = data if isinstance(data, tf.data.Dataset) else _from_batches(data, limit)
    held = source.take(limit).cache()
    count = sum(1 for _ in held)
    if not count:
        raise ValueError(_NO_BATCHES)
    return held.apply(tf.data.experimental.assert_cardinality(count))


def _from_arrays(arrays: tuple[Any, ...], batch_size: int | None) -> tf.data.Dataset:
    if not 1 <= len(arrays) <= 3 or not can_convert_arrays(arrays):
        kinds = ", ".join(type(part).__name__ for part in arrays)
        raise TypeError(f"Expected one to three arrays in `data`, received ({kinds}). {_FORMS}")
    adapter = get_data_adapter(*arrays, batch_size=batch_size or 32)
    if not adapter.num_batches:
        raise ValueError(_NO_BATCHES)
    return adapter.get_tf_dataset()


def _from_batches(data: Any, limit: int) -> tf.data.Dataset:
    is_distributed = isinstance(data, tf.distribute.DistributedDataset)
    if is_distributed or not isinstance(data, Iterable):
        kind = "DistributedDataset" if is_distributed else type(data).__name__
        raise TypeError(f"Expected arrays or batches, received {kind}. {_FORMS}")
    batches = list(itertools.islice(data, limit))
    if not batches:
        raise ValueError(_NO_BATCHES)
    for batch in batches:
        if not isinstance(batch, tuple):
            raise TypeError(
                f"Expected a tuple as each batch, received {type(batch).__name__}. {_FORMS}"
            )
    return get_data_adapter(batch for batch in batches).get_tf_dataset()


def first_inputs(dataset: tf.data.Dataset) -> Any:
    x, _, _ = keras.utils.unpack_x_y_sample_weight(next(iter(dataset)))
    return without_optionals(x)
