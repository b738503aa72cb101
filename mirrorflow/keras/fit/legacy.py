"""Gives `tf_keras` models the same partitioned steps. It is loaded only if `tf_keras` is in use."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from mirrorflow._tf.strategies import StrategyBase, workers_of
from mirrorflow.core import context
from mirrorflow.data.workers.parallel_dataset import ParallelDataset
from mirrorflow.keras import adapted, features, hooks
from mirrorflow.keras.fit import callbacks, inputs, legacy_writers, writers
from mirrorflow.keras.fit.steps import Step
from mirrorflow.keras.hooks import is_replicated, overridden
from mirrorflow.keras.internals import Internal
from mirrorflow.parameter_server.strategy import ParameterServerStrategy

_concat = Internal("engine.training", "concat", package="tf_keras.src")


def _function_maker(kind: str, name: str) -> Callable[..., Any]:
    """For `make_train_function` and its two kin."""

    def make(original: Callable[..., Any], self: Any, force: bool = False) -> Any:
        if not is_replicated(self):
            if kind == "train":
                writers.refuse_weights_of_workers(self)
            return original(self, force)
        if force or getattr(self, f"{kind}_function") is None:
            setattr(self, f"{kind}_function", _function(self, kind, name))
        return getattr(self, f"{kind}_function")

    return make


def _function(model: Any, kind: str, name: str) -> Callable[[Any], Any]:
    def counted(data: Any) -> Any:
        outputs = getattr(model, f"{kind}_step")(data)
        getattr(model, f"_{kind}_counter").assign_add(1)
        return outputs

    step = Step(model, counted, name, autograph=True)

    def on_iterator(iterator: Any) -> Any:
        count = 1 if model._steps_per_execution is None else int(model._steps_per_execution)
        spec = iterator.element_spec
        results = [step(next(iterator), spec, source=spec) for _ in range(count)]
        if kind == "predict" and count > 1:
            return tf.nest.map_structure(lambda *rows: _concat(rows), *results)
        return results[-1]

    return on_iterator


def _data_handler(
    original: Callable[..., Any], self: Any, x: Any, *args: Any, **kwargs: Any
) -> None:
    """Epochs get the job's number of steps in place of this worker's."""
    workers = workers_of(context.frame().strategy)
    if workers is None or not kwargs.get("distribute", True):
        original(self, x, *args, **kwargs)
        return
    in_same_order = inputs.compare_python_data(x, workers)
    original(self, x, *args, **kwargs)
    dataset = self._dataset = inputs.for_call(self._dataset, in_same_order=in_same_order)
    inputs.require_same_length(dataset, workers, self._adapter.get_size())
    handler: Any = weakref.proxy(self)

    def infer_steps(*_: Any) -> None:
        """Also before each epoch, which must not end where one with other files did."""
        steps = inputs.agreed_length(dataset, workers, handler._adapter.get_size())
        if steps is not None or isinstance(dataset, ParallelDataset):
            handler._inferred_steps = steps

    if self._steps_per_epoch is None:
        self._infer_steps, self._inferred_steps = infer_steps, None
        infer_steps()
        self._validate_data_handler()


def _single_batch(
    original: Callable[..., Any], strategy: Any, x: Any, *args: Any, **kwargs: Any
) -> Any:
    inputs.require_same_batch(x, strategy)  # Its order too, which `distribute` lets differ.
    return original(strategy, x, *args, **kwargs)


def _supports_loss_scaling(original: Callable[[], bool]) -> bool:
    strategy = context.frame().strategy
    is_served = isinstance(strategy, ParameterServerStrategy)
    return (isinstance(strategy, StrategyBase) and not is_served) or original()


def _in_multi_worker_mode(original: Callable[..., bool], self: Any) -> bool:
    """`predict` would replace the dataset's `auto_shard_policy`."""
    return not hooks.is_ours(self) and original(self)


def _reduction(original: Callable[..., Any], self: Any) -> Any:
    """It refuses a mean over the batch under any strategy, but a whole step has the whole batch."""
    if not context.frame().is_whole_step:
        return original(self)
    with overridden(self, "_allow_sum_over_batch_size", True):
        return original(self)


Hook = functools.partial(hooks.Hook, package="tf_keras.src")
_OF_FIT = (
    Hook("engine.training", "Model.make_train_function", _function_maker("train", "fit")),
    Hook("engine.training", "Model.make_test_function", _function_maker("test", "evaluate")),
    Hook("engine.training", "Model.make_predict_function", _function_maker("predict", "predict")),
    Hook("engine.training", "Model.predict", inputs.noting_model),
    Hook("engine.training", "Model._in_multi_worker_mode", _in_multi_worker_mode),
    Hook("engine.data_adapter", "single_batch_iterator", _single_batch),
    Hook("engine.data_adapter", "DataHandler.__init__", _data_handler),
    Hook(
        "mixed_precision.loss_scale_optimizer",
        "strategy_supports_loss_scaling",
        _supports_loss_scaling,
    ),
    Hook("losses", "Loss._get_reduction", _reduction),
    *legacy_writers.HOOKS,
    *(Hook("callbacks", *hook) for hook in callbacks.TRAINING_HOOKS),
)
_OF_ADAPT = adapted.hooks_in("tf_keras.src")
HOOKS = (*_OF_FIT, *_OF_ADAPT)
NEEDS: features.Needs = {
    features.LEGACY_FIT: [*_OF_FIT, _concat],
    features.LEGACY_ADAPT: [*_OF_ADAPT],
}


def install() -> None:
    hooks.attach(HOOKS)
    features.refuse_incomplete(NEEDS)
