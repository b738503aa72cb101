"""Has TensorFlow's embedding lookups read only their rows of a sharded variable."""

import functools
from typing import Any

import tensorflow as tf

from mirrorflow._tf import slices
from mirrorflow.variables.sharded import ShardedVariable


@functools.cache
def register() -> None:
    for api, argument, ours in (
        (tf.nn.embedding_lookup, "params", _lookup),
        (tf.nn.embedding_lookup_sparse, "params", _lookup_sparse),
        (tf.nn.safe_embedding_lookup_sparse, "embedding_weights", _safe_lookup_sparse),
    ):
        slices.take_over(api, argument, ShardedVariable, ours)


def _compacted(table: ShardedVariable, ids: Any, extra: Any = None) -> tuple[tf.Tensor, Any, Any]:
    """A table of the rows that `ids` and `extra` name, and both as indices into that."""
    is_sparse, is_ragged = isinstance(ids, tf.SparseTensor), isinstance(ids, tf.RaggedTensor)
    given = tf.convert_to_tensor(ids.values if is_sparse else ids.flat_values if is_ragged else ids)
    flat = tf.reshape(given, [-1])
    if extra is not None:  # The safe lookup drops negative ids, and fills empty rows with this one.
        flat = tf.concat([tf.maximum(flat, 0), [tf.cast(extra, flat.dtype)]], 0)
    rows, places = tf.unique(flat, given.dtype)
    new = tf.reshape(places[: tf.size(given)], tf.shape(given))
    new = tf.ensure_shape(tf.where(given < 0, given, new), given.shape)
    new = ids.with_values(new) if is_sparse else ids.with_flat_values(new) if is_ragged else new
    return table.sparse_read(rows), new, None if extra is None else places[-1]


def _lookup(params: Any, ids: Any, max_norm: Any = None, name: Any = None) -> Any:
    rows, ids, _ = _compacted(params, ids)
    return tf.nn.embedding_lookup(rows, ids, max_norm, name)


def _lookup_sparse(
    params: Any,
    sp_ids: Any,
    sp_weights: Any,
    combiner: Any = None,
    max_norm: Any = None,
    name: Any = None,
    allow_fast_lookup: Any = False,
) -> Any:
    rows, ids, _ = _compacted(params, sp_ids)
    return tf.nn.embedding_lookup_sparse(
        rows, ids, sp_weights, combiner, max_norm, name, allow_fast_lookup
    )


def _safe_lookup_sparse(
    embedding_weights: Any,
    sparse_ids: Any,
    sparse_weights: Any = None,
    combiner: Any = "mean",
    default_id: Any = None,
    max_norm: Any = None,
    name: Any = None,
    allow_fast_lookup: Any = False,
) -> Any:
    rows, ids, default = _compacted(embedding_weights, sparse_ids, default_id or 0)
    if default_id is None:
        default = None
    else:  # TensorFlow takes only a Python number, so that row is moved to the front.
        rows, default = tf.concat([rows[default][None], rows], 0), 0
        ids = ids.with_values(tf.where(ids.values < 0, ids.values, ids.values + 1))
    return tf.nn.safe_embedding_lookup_sparse(
        rows, ids, sparse_weights, combiner, default, max_norm, name, allow_fast_lookup
    )
