"""Runs Keras's training and test steps as steps on a share of the global batch."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from mirrorflow._tf import functions
from mirrorflow._tf.autograph import converted_like_caller, unconverted
from mirrorflow._tf.strategies import strategy_of, workers_of
from mirrorflow.core import context
from mirrorflow.keras import (
    accumulation,
    compilation,
    differences,
    inputs,
    lockstep,
    losses,
    metrics,
    optimizers,
    sharding,
)
from mirrorflow.keras.adoption import adopt
from mirrorflow.keras.hooks import Hook, is_ours, is_replicated, others, overridden
from mirrorflow.keras.rows import Rows
from mirrorflow.keras.step import Step
from mirrorflow.keras.terms import Kind
from mirrorflow.strategy import dispatch
from mirrorflow.variables import drift


def _before_first_step(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> None:
    """Keras would use up a batch to build the model. As on one device, the first step does."""
    if not is_ours(self):
        original(self, *args, **kwargs)
        return
    with self.distribute_strategy.scope() as strategy:
        for metric in [*metrics.all_of(self), *_given_to_compile(self)]:
            adopt(metric.variables, strategy)


def _given_to_compile(model: Any) -> list[Any]:
    """The model lists these only once its first step has built them."""
    compiled = getattr(model, "_compile_metrics", None)
    given = [compiled._user_metrics, compiled._user_weighted_metrics] if compiled else []
    return [one for one in keras.tree.flatten(given) if isinstance(one, keras.metrics.Metric)]


def _build_optimizer(model: Any) -> None:
    """A trace that creates variables is thrown away, and made again."""
    optimizer, weights = model.optimizer, model.trainable_weights
    if (
        type(optimizer) in sharding.KNOWN
        and not optimizer.built
        and all(layer.built for layer in model._flatten_layers())
        and {strategy_of(weight._value) for weight in weights} == {model.distribute_strategy}
    ):
        with model.distribute_strategy.scope():
            optimizers.build(optimizer, weights)


def _make_function(original: Callable[..., Any], self: Any, step_function: Any) -> Any:
    if not is_replicated(self):
        return original(self, step_function)
    if getattr(step_function, "__func__", None) is keras.Model.train_step:
        _build_optimizer(self)
    is_traced = functions.is_plain_function(step_function)
    body = functions.body_of(step_function) if is_traced else step_function
    on_replica = unconverted(lambda data: _run_step(self, converted_like_caller(body), data))
    if self.jit_compile or functions.is_compiled(step_function):
        on_replica = dispatch.compiled_in_stretches(on_replica)
    if is_traced:  # `run` moves its boundary outside the replicas, so that they can meet in it.
        on_replica = functions.traced_like(step_function, on_replica)
    with compilation.hidden(self):
        function = original(self, on_replica)
    strategy = self.distribute_strategy
    if len(strategy.extended.worker_devices) > 2:
        function = functions.optimized_briefly()(function)

    def on_iterator(iterator: Any) -> Any:
        if not isinstance(iterator, tf.distribute.DistributedIterator):  # From `*_on_batch`.
            iterator = (inputs.split(batch, strategy) for batch in iterator)
        return function(iterator)

    return on_iterator if workers_of(strategy) is None else lockstep.of_steps(self, function)


def _make_predict_function(original: Callable[..., Any], self: Any, force: bool = False) -> Any:
    before = self.predict_function
    with compilation.hidden(self):
        result = original(self, force)
    if self.predict_function is not before and workers_of(self.distribute_strategy) is not None:
        self.predict_function = lockstep.of_predictions(self, self.predict_function)
    return result


def _run_step(model: Any, step_function: Callable[[Any], Any], data: Any) -> Any:
    peers = others()
    if peers is None:
        return step_function(data)
    data = inputs.without_optionals(data)
    # The objects are shared, so one replica overrides them, between two meetings of all.
    with _overrides(model) if context.frame().component == 0 else contextlib.nullcontext():
        step = Step(model, peers, data)
        with step.entered():
            logs = step_function(step.data)
        return _global_logs(step, logs)


@contextlib.contextmanager
def _overrides(model: Any) -> Iterator[None]:
    """Wraps, on the instances, methods that users override and so no class's hook would see."""
    wrappers = []
    for metric in metrics.all_of(model):
        wrappers.append((metric, "result", metrics.combined_result(metric, metric.result)))
        wrappers.append(
            (metric, "update_state", metrics.global_update(metric, metric.update_state))
        )
    for part in model._flatten_layers():
        if isinstance(part, keras.Model) and losses.has_custom_compute_loss(part):
            wrappers.append((part, "compute_loss", losses.custom_compute_loss(part.compute_loss)))
    with contextlib.ExitStack() as undo:
        for override in wrappers:
            undo.enter_context(overridden(*override))
        yield


def _global_logs(step: Step, logs: Any) -> Any:
    def of_global_batch(value: Any) -> Any:
        is_number = isinstance(value, tf.Tensor) and value.shape.rank == 0
        if not is_number or any(value is result for result in step.metric_results):
            return value
        kind = step.kind(value)
        if kind is Kind.UNKNOWN and (recomputed := step.recomputed(value)) is not None:
            return recomputed
        if kind is Kind.SUM or value.dtype.is_floating:
            return step.total(value, step.weight(kind))
        return value

    step.peers.merge(lambda _: None, (), {})  # All have finished with the overrides.
    return keras.tree.map_structure(of_global_batch, logs)


def _around_predict_step(original: Callable[..., Any], self: Any, step_func: Any) -> Any:
    """The one wrapper that Keras puts around `predict_step` inside the replicas."""
    function = original(self, step_func)
    if not is_replicated(self):
        return function

    @unconverted
    def on_share(data: Any) -> Any:
        peers = others()
        if peers is None:
            return function(data)
        rows = Rows(peers, data)
        return rows.trimmed(function(rows.filled(data)))

    return dispatch.compiled_in_stretches(on_share) if compilation.is_wanted(self) else on_share


def _fit(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    history = original(self, *args, **kwargs)
    if is_replicated(self):
        accumulation.settle(self.optimizer)
        _warn_of_drift(self)
    return history


def _warn_of_drift(model: Any) -> None:
    """A layer that writes its own state from its rows leaves each replica another value."""
    strategy = model.distribute_strategy
    weights = [
        weight
        for weight in model.non_trainable_weights
        if weight.aggregation == "none" and weight.synchronization != "on_read"
    ]
    for index in drift.drifted([weight.value for weight in weights], "the end of `fit`"):
        differences.warn_once(differences.DRIFT.format(weights[index].path), strategy)


_MODULE = "backend.tensorflow.trainer"
HOOKS = (
    Hook(_MODULE, "Trainer._maybe_symbolic_build", _before_first_step),
    Hook(_MODULE, "Trainer._make_function", _make_function),
    Hook(_MODULE, "Trainer._autoconvert_optionals", _around_predict_step),
    Hook(_MODULE, "Trainer.make_predict_function", _make_predict_function),
    Hook(_MODULE, "reduce_per_replica", lockstep.join_outputs),
    Hook(_MODULE, "Trainer.fit", _fit),
)
