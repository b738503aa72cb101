"""Gives a Keras 3 model its step functions, and surrounds its `fit`."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from mirrorflow._tf.strategies import workers_of
from mirrorflow.keras import accumulation, optimizer_state
from mirrorflow.keras.adoption import adopt
from mirrorflow.keras.fit import compilation, inputs, writers
from mirrorflow.keras.fit.steps import Step
from mirrorflow.keras.hooks import Hook, is_ours, is_replicated
from mirrorflow.keras.internals import concat
from mirrorflow.keras.resume import callback as resume
from mirrorflow.keras.servers import server_steps
from mirrorflow.keras.servers.metric_state import metrics_of


def _before_first_step(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> None:
    """Keras would use up a batch to build the model. As on one device, the first step does."""
    if not is_ours(self):
        original(self, *args, **kwargs)
        return
    with self.distribute_strategy.scope() as strategy:
        for metric in [*metrics_of(self), *_given_to_compile(self)]:
            adopt(metric.variables, strategy)


def _given_to_compile(model: Any) -> list[Any]:
    """The model lists these only once its first step has built them."""
    compiled = getattr(model, "_compile_metrics", None)
    given = [compiled._user_metrics, compiled._user_weighted_metrics] if compiled else []
    return [one for one in keras.tree.flatten(given) if isinstance(one, keras.metrics.Metric)]


def training_step(model: Any, step_function: Any) -> Step:
    step = Step(model, step_function, "fit")
    optimizer, weights = model.optimizer, model.trainable_weights
    is_stock = getattr(step_function, "__func__", None) is keras.Model.train_step
    if is_stock or model._distribute_strategy is None:
        optimizer_state.require_in_scope(weights, model.distribute_strategy)
    # A trace that creates variables is thrown away, and made again.
    if (
        is_stock
        and type(optimizer) in optimizer_state.KNOWN
        and not optimizer.built
        and all(layer.built for layer in model._flatten_layers())
        and weights
    ):
        with model.distribute_strategy.scope():
            optimizer_state.build(optimizer, weights)

    def spread_accumulators() -> bool:
        """True if the trace still has the old ones."""
        is_wanted = (
            type(optimizer) in optimizer_state.KNOWN and optimizer.gradient_accumulation_steps
        )
        if not (is_wanted and optimizer.built) or accumulation.is_spread(optimizer):
            return False
        return accumulation.spread(optimizer, model.distribute_strategy)

    if workers_of(model.distribute_strategy) is not None and not model.run_eagerly:
        spread_accumulators()
        step.partitioned.after_trace = spread_accumulators
    return step


def _make_function(original: Callable[..., Any], self: Any, step_function: Any) -> Any:
    if server_steps.is_served(self):
        return server_steps.function_for(self, step_function)
    is_test = step_function == self.test_step
    if not is_replicated(self):
        if not is_test:
            writers.refuse_weights_of_workers(self)
        return original(self, step_function)
    step = Step(self, step_function, "evaluate") if is_test else training_step(self, step_function)
    long_run = compilation.LongRun(self)

    def on_iterator(iterator: Any) -> Any:
        source = None
        if not isinstance(iterator, tf.distribute.DistributedIterator):  # From `*_on_batch`.
            iterator = (inputs.split_given(batch, self.distribute_strategy) for batch in iterator)
        else:
            source = iterator.element_spec
        # One device traces its loop for the iterator's type.
        spec = source if self.steps_per_execution > 1 else None
        is_training = source is not None and not is_test
        logs = [
            step(shares, spec, source=source, is_long=is_training and long_run.has_begun(iterator))
            for shares in itertools.islice(iterator, self.steps_per_execution)
        ]
        if not logs:
            raise StopIteration
        if not is_test:
            accumulation.note_step(self.optimizer)
        return logs[-1]

    return on_iterator


def _make_predict_function(original: Callable[..., Any], self: Any, force: bool = False) -> Any:
    if not (is_replicated(self) or server_steps.is_served(self)):
        return original(self, force)
    if force or self.predict_function is None:
        is_served = server_steps.is_served(self)
        self.predict_function = server_steps.predictor(self) if is_served else _predictor(self)
    return self.predict_function


def _predictor(model: Any) -> Callable[[list[Any]], Any]:
    step = Step(model, model.predict_step, "predict")

    def on_batches(batches: list[Any]) -> Any:
        first, *more = map(step, batches)
        return keras.tree.map_structure(lambda *rows: concat(rows), first, *more) if more else first

    return on_batches


def _fit(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    try:
        with server_steps.stopping(lambda: self.train_function):
            history = original(self, *args, **kwargs)
        if is_replicated(self):
            accumulation.settle(self.optimizer)
        return history
    finally:
        resume.close_fits_of(self)


def _predict(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    with server_steps.stopping(lambda: self.predict_function):
        return inputs.noting_model(original, self, *args, **kwargs)


def _epoch_iterator(
    original: Callable[..., Any],
    self: Any,
    distribute_strategy: Any = None,
    *args: Any,
    **kwargs: Any,
) -> None:
    resume.note_input(self, kwargs.get("x"))
    initialize = functools.partial(original, self, distribute_strategy, *args, **kwargs)
    inputs.prepare_epochs(self, initialize, distribute_strategy, kwargs.get("x"))


def _train_begin(original: Callable[..., Any], self: Any, logs: Any = None) -> None:
    resume.begin(self, lambda: writers.begin_training(self, lambda: original(self, logs)))


_MODULE = "backend.tensorflow.trainer"
HOOKS = (
    Hook(_MODULE, "Trainer._maybe_symbolic_build", _before_first_step),
    Hook(_MODULE, "Trainer._make_function", _make_function),
    Hook(_MODULE, "Trainer.make_predict_function", _make_predict_function),
    Hook(_MODULE, "Trainer.fit", _fit),
    Hook(_MODULE, "Trainer.predict", _predict),
    Hook(_MODULE, "TFEpochIterator.__init__", _epoch_iterator),
    Hook("callbacks.callback_list", "CallbackList.on_train_begin", _train_begin),
)
