"""One finite set of moving statistics for `BatchNormalization`, and masked synchronization."""

import threading
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from mirrorflow._tf import graphs
from mirrorflow.collectives import differentiable
from mirrorflow.core.options import ReduceOp
from mirrorflow.core.protocols import Peers
from mirrorflow.keras import releases
from mirrorflow.keras.hooks import Hook, others
from mirrorflow.keras.in_run import differences

#: Carries a batch's size and mean from `_moments` out to the `call` around it.
_batch = threading.local()


def _call(
    original: Callable[..., Any], self: Any, inputs: Any, training: Any = None, mask: Any = None
) -> Any:
    peers = others()
    if peers is None or not (training and self.trainable) or self.moving_mean._value is None:
        return original(self, inputs, training, mask)
    if not self.synchronized:
        differences.warn_once(differences.BATCH_STATISTICS)
        if graphs.is_compiling():
            differences.warn_once(differences.COMPILED_STATISTICS)
            return original(self, inputs, training, mask)
    _batch.summary = None
    values = [(weight, weight.value) for weight in self.weights]
    with keras.StatelessScope(values, initialize_variables=False) as deferred:
        before = [(weight, deferred.get_current_value(weight)) for weight in self.weights]
        outputs = original(self, inputs, training, mask)
    statistics = [weight for weight, old in before if deferred.get_current_value(weight) is not old]
    updates = [deferred.get_current_value(statistic) for statistic in statistics]
    # A subclass may compute its moments by itself; then all replicas weigh the same.
    summary = _batch.summary or (1, 0)
    with graphs.unrecorded():
        if not self.synchronized:
            updates = _pooled(peers, self, statistics, updates, *summary)
        peers.agreed(lambda: [s.assign(new) for s, new in zip(statistics, updates, strict=True)])
    return outputs


def _pooled(
    peers: Peers, layer: Any, statistics: list[Any], updates: list[Any], count: Any, mean: Any
) -> list[Any]:
    """The updates that the moments of all replicas' inputs together would have made."""
    dtype = updates[0].dtype
    rows = [tf.broadcast_to(tf.cast(value, dtype), updates[0].shape) for value in (count, mean)]
    (parts,) = peers.collect([tf.stack([*rows, *updates])])
    table = tf.stack(parts)
    counts, means = table[:, :1], table[:, 1]
    total = tf.reduce_sum(counts, 0)
    shares = tf.where(total > 0, counts / total, 1 / peers.size)
    _, pooled_mean, *pooled = tf.unstack(tf.reduce_sum(shares * table, 0))
    if releases.renormalizes(layer):
        return list(pooled)
    spread = tf.reduce_sum(shares[:, 0] * tf.square(means - pooled_mean), 0)
    return [
        update + (1 - layer.momentum) * spread if statistic is layer.moving_variance else update
        for statistic, update in zip(statistics, pooled, strict=True)
    ]


def _moments(original: Callable[..., Any], self: Any, inputs: Any, mask: Any) -> Any:
    peers = others()
    if peers is None:
        return original(self, inputs, mask)
    if self.synchronized:
        if mask is None:
            return _global_moments(peers, inputs, self._reduction_axes)
        return _masked_moments(peers, inputs, mask, self._reduction_axes)
    mean, variance = original(self, inputs, mask)
    if mask is not None:
        count = tf.math.count_nonzero(mask)
    else:
        count = inputs.shape.num_elements() or tf.size(inputs, tf.int64)
        if tf.is_tensor(count):  # The moments of no rows are NaN, and would spread to gradients.
            mean, variance = (tf.where(count > 0, m, tf.zeros_like(m)) for m in (mean, variance))
    _batch.summary = count, mean
    return mean, variance


def _global_moments(peers: Peers, inputs: Any, axes: Any) -> tuple[Any, Any]:
    """One exchange for Keras's three, of which it differentiates one only for dynamic shapes."""
    count = tf.cast(tf.reduce_prod(tf.gather(tf.shape(inputs), axes)), inputs.dtype)
    local = [count, tf.reduce_sum(inputs, axes), tf.reduce_sum(tf.square(inputs), axes)]
    count, total, squares = differentiable.all_reduce(peers, ReduceOp.SUM, local)
    mean = tf.math.divide_no_nan(total, count)
    return mean, tf.maximum(tf.math.divide_no_nan(squares, count) - tf.square(mean), 0)


def _masked_moments(peers: Peers, inputs: Any, mask: Any, axes: Any) -> tuple[Any, Any]:
    kept = tf.broadcast_to(tf.cast(mask, tf.bool)[..., None], tf.shape(inputs))

    def masked_sum(values: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(tf.where(kept, values, tf.zeros_like(values)), axes, keepdims=True)

    local = [masked_sum(tf.ones_like(inputs)), masked_sum(inputs)]
    count, total = differentiable.all_reduce(peers, ReduceOp.SUM, local)
    count += keras.config.epsilon()
    mean = total / count
    squares = masked_sum(tf.square(tf.where(kept, inputs - mean, tf.zeros_like(inputs))))
    (squares,) = differentiable.all_reduce(peers, ReduceOp.SUM, [squares])
    return tf.squeeze(mean), tf.squeeze(squares / count)


_MODULE = "layers.normalization.batch_normalization"
HOOKS = (
    Hook(_MODULE, "BatchNormalization.call", _call),
    Hook(_MODULE, "BatchNormalization._moments", _moments),
)
