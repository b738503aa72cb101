"""Keras's variables on parameter servers: their start values, lookups and updates."""

import copy
import functools
import math
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf
from keras import initializers

from mirrorflow._tf import graphs, remote
from mirrorflow._tf.strategies import strategy_of
from mirrorflow.core import context
from mirrorflow.keras import optimizer_state, releases
from mirrorflow.keras.hooks import Hook
from mirrorflow.keras.in_run import optimizers, seeds
from mirrorflow.keras.in_run.seeds import STREAM_STRIDE
from mirrorflow.keras.internals import compute_fans, in_stateless_scope
from mirrorflow.keras.optimizer_state import storage_of
from mirrorflow.parameter_server import per_worker
from mirrorflow.parameter_server.strategy import ParameterServerStrategy
from mirrorflow.variables.sharded import ShardedVariable

#: Up to this many elements, a random variable is drawn whole, and so as on one device.
_LARGEST_DRAWN_WHOLE = 1 << 24
_CONSTANT = (initializers.Zeros, initializers.Ones, initializers.Constant)
_ELEMENTWISE = (initializers.RandomNormal, initializers.RandomUniform, initializers.TruncatedNormal)


def _is_on_server(variable: Any) -> bool:
    return isinstance(strategy_of(storage_of(variable)), ParameterServerStrategy)


def _initialize(original: Callable[..., Any], self: Any, initializer: Any) -> None:
    """Lets each server make its own shard, so that none needs room for the whole."""
    shape, dtype = tuple(self._shape), self._dtype
    is_ours = isinstance(context.frame().strategy, ParameterServerStrategy)
    if not (is_ours and _can_make_parts(initializer, shape)):
        original(self, initializer)
        return

    def make(partition_shape: Any = shape, partition_offset: Any = (0,)) -> Any:
        own, size = copy.copy(initializer), tuple(partition_shape)
        if hasattr(own, "seed"):
            own.seed = (own.seed + partition_offset[0] * STREAM_STRIDE) % (1 << 31)
        if isinstance(own, initializers.VarianceScaling):
            own.scale *= _fan(own, size) / _fan(own, shape)
        return own(size, dtype=dtype)

    self._initialize(make)


def _can_make_parts(initializer: Any, shape: tuple[int, ...]) -> bool:
    if type(initializer) in _CONSTANT:
        return isinstance(getattr(initializer, "value", 0), int | float)
    is_stock = type(initializer).__module__.startswith("keras.src.")
    is_known = isinstance(initializer, (*_ELEMENTWISE, initializers.VarianceScaling))
    is_large = math.prod(shape) > _LARGEST_DRAWN_WHOLE
    return is_stock and is_known and is_large and isinstance(initializer.seed, int)


def _fan(initializer: Any, shape: tuple[int, ...]) -> float:
    fans = compute_fans(shape, *releases.fan_axes(initializer))
    by_mode = {"fan_in": fans[0], "fan_out": fans[1], "fan_avg": sum(fans) / 2}
    return float(max(by_mode[initializer.mode], 1))


def _take(original: Callable[..., Any], x: Any, indices: Any, axis: Any = None) -> Any:
    """Keras would send the whole table to the worker."""
    is_lookup = isinstance(axis, int) and axis == 0 and not isinstance(indices, tf.SparseTensor)
    if not (is_lookup and _is_on_server(x)) or in_stateless_scope():
        return original(x, indices, axis)
    table = storage_of(x)

    def rows(ids: Any) -> tf.Tensor:
        ids = tf.convert_to_tensor(ids)
        found = table.sparse_read(tf.where(ids < 0, ids + table.shape[0], ids))
        return tf.cast(found, x.dtype)  # Under mixed precision, the variable's is the layer's.

    return tf.ragged.map_flat_values(rows, indices)


def _shift(method: str, original: Callable[..., Any], self: Any, value: Any) -> Any:
    """Keras reads, adds and assigns, which loses what other workers add meanwhile."""
    if not _is_on_server(self) or in_stateless_scope():
        return original(self, value)
    storage = self._value
    is_shard = isinstance(storage, ShardedVariable) and not storage._is_whole
    shape = storage.component().shape if is_shard else storage.shape
    delta = tf.broadcast_to(
        tf.cast(tf.convert_to_tensor(value, dtype_hint=storage.dtype), storage.dtype), shape
    )
    return getattr(storage, method)(delta)


def _shifter(method: str) -> Callable[..., Any]:
    return lambda original, self, value: _shift(method, original, self, value)


def _next_seed(original: Callable[..., Any], self: Any, ordered: bool = True) -> Any:
    """Two workers may read the state at the same time, so each has a stream of its own."""
    is_served = isinstance(context.frame().strategy, ParameterServerStrategy)
    in_step = (
        is_served and tf.inside_function() and not (in_stateless_scope() or graphs.is_saving())
    )
    if not (ordered and in_step):
        return seeds.next_in_run(lambda: original(self, ordered))
    state = self.state.value
    step, stride = (tf.constant(pair, state.dtype) for pair in ([0, 1], [STREAM_STRIDE, 0]))
    worker = remote.value_at_call_time(
        lambda: per_worker.here.worker or 0, tf.TensorSpec([], tf.int64)
    )
    return state.assign_add(step) - step + tf.cast(worker, state.dtype) * stride


def _update(
    original: Callable[..., Any],
    self: Any,
    grads: Any,
    trainable_variables: Any,
    learning_rate: Any,
) -> None:
    """A rule runs on the servers, shard by shard, unless it may need a whole tensor."""
    if not any(map(_is_on_server, trainable_variables)) or graphs.is_saving():
        optimizers.update_in_run(original, self, grads, trainable_variables, learning_rate)
        return
    if self.gradient_accumulation_steps:
        raise ValueError(
            "Expected an optimizer without `gradient_accumulation_steps` under "
            "`ParameterServerStrategy`, whose workers would overwrite each other's sums. Use a "
            "larger batch."
        )
    for gradient, weight in zip(grads, map(storage_of, trainable_variables), strict=True):
        rule = functools.partial(_apply_rule, self)
        if isinstance(weight, ShardedVariable) and type(self) not in optimizer_state.ELEMENTWISE:
            rule(weight, gradient, learning_rate)
        else:
            extended = self._distribution_strategy.extended
            extended.update(weight, rule, (gradient, learning_rate), group=False)


def _apply_rule(optimizer: Any, weight: Any, gradient: Any, learning_rate: Any) -> None:
    if not (type(optimizer) is keras.optimizers.Adagrad and isinstance(gradient, tf.IndexedSlices)):
        optimizer.update_step(gradient, weight, learning_rate)
        return
    # Keras's own takes the square root of every row, and then uses these alone.
    squares = optimizer._accumulators[optimizer._get_variable_index(weight)].value
    rows, values = gradient.indices, tf.cast(gradient.values, weight.dtype)
    squares.scatter_add(tf.IndexedSlices(tf.square(values), rows))
    scale = tf.sqrt(squares.sparse_read(rows) + optimizer.epsilon)
    weight.scatter_sub(
        tf.IndexedSlices(tf.cast(learning_rate, weight.dtype) * values / scale, rows)
    )


HOOKS = (
    Hook("backend.tensorflow.ops.core", "Variable._initialize_with_initializer", _initialize),
    Hook("backend.tensorflow.ops.numpy", "take", _take),
    Hook("backend.common.variables", "Variable.assign_add", _shifter("assign_add")),
    Hook("backend.common.variables", "Variable.assign_sub", _shifter("assign_sub")),
    Hook("backend.tensorflow.optimizer", "TFOptimizer._backend_update_step", _update),
    Hook("random.seed_generator", "SeedGenerator.next", _next_seed),
)
