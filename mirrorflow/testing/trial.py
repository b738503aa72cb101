"""Takes a model through `fit`, `evaluate` and `predict`, and reports each value on the way."""

import dataclasses
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from mirrorflow._tf.strategies import strategy_of
from mirrorflow.testing.batches import first_inputs


@dataclasses.dataclass(frozen=True)
class Observation:
    what: str
    when: str
    value: np.ndarray


Observer = Callable[[Observation], None]


@dataclasses.dataclass(frozen=True)
class Reference:
    """What happened on one device."""

    model: keras.Model
    start: list[np.ndarray]
    observations: list[Observation]


def on_one_device(build_model: Callable[[], Any], data: tf.data.Dataset, epochs: int) -> Reference:
    with tf.device("CPU:0"):
        model = _built(build_model, data)
        reference = Reference(model, [np.array(v) for v in _state(model)], [])
        _run(model, data, epochs, reference.observations.append)
    for weight in model.trainable_weights:
        if np.isnan(np.array(weight)).any():
            raise ValueError(
                f"Expected training on one device to give numbers to compare, received NaN in "
                f"weight {weight.path!r}. Check the data, the loss and the learning rate."
            )
    return reference


def on_replicas(
    build_model: Callable[[], Any],
    data: tf.data.Dataset,
    epochs: int,
    strategy: Any,
    reference: Reference,
    observe: Observer,
) -> None:
    with strategy.scope():
        model = _built(build_model, data)
    reused = [w.path for w in model.weights if strategy_of(w.value) is not strategy]
    if reused or model is reference.model:
        raise ValueError(
            f"Expected a new model from each call of `build_model`, received one with weights "
            f"made earlier: {reused}. Create or load all of its layers inside `build_model`."
        )
    shapes = [tuple(variable.shape) for variable in _state(model)]
    expected = [value.shape for value in reference.start]
    if shapes != expected:
        raise ValueError(
            f"Expected the same model from each call of `build_model`, received weights of shapes "
            f"{expected} and then {shapes}. Make it independent of the strategy and of past calls."
        )
    for variable, value in zip(_state(model), reference.start, strict=True):
        variable.assign(value)
    _run(model, data, epochs, observe)


def _built(build_model: Callable[[], Any], data: tf.data.Dataset) -> keras.Model:
    if isinstance(build_model, keras.Model) or not callable(build_model):
        raise TypeError(
            f"Expected a function for `build_model`, received {type(build_model).__name__}. Pass "
            "one that creates, compiles and returns the model."
        )
    model = build_model()
    if not isinstance(model, keras.Model):
        raise TypeError(
            f"Expected a Keras 3 model from `build_model`, received {type(model)}. Return a "
            "compiled `keras.Model`."
        )
    if not model.compiled:
        raise ValueError(
            f"Expected a compiled model from `build_model`, received {model.name!r}, which is "
            "not. Call its `compile` before returning it."
        )
    if _defines(model, "call") and not all(layer.built for layer in model._flatten_layers()):
        model(first_inputs(data))
    return model


def _state(model: keras.Model) -> list[Any]:
    """The weights, and also seeds and recurrent states."""
    return [*model.trainable_variables, *model.non_trainable_variables]


def _defines(model: keras.Model, *methods: str) -> bool:
    return any(getattr(type(model), name) is not getattr(keras.Model, name) for name in methods)


def _run(model: keras.Model, data: tf.data.Dataset, epochs: int, observe: Observer) -> None:
    def report(kind: str, when: str, values: Any) -> None:
        for path, value in keras.tree.flatten_with_path(values):
            name = f"{kind} {'/'.join(map(str, path))!r}" if path else kind
            if value is not None:
                observe(Observation(name, when, _as_array(value)))

    def report_training(when: str, logs: Any) -> None:
        report("log", when, logs or {})
        for weight in model.weights:
            report(f"weight {weight.path!r}", when, weight)

    model.fit(data, epochs=epochs, shuffle=False, verbose=0, callbacks=[_Steps(report_training)])
    if _defines(model, "call", "test_step"):
        report("log", "in evaluate", model.evaluate(data, verbose=0, return_dict=True))
    if _defines(model, "call", "predict_step"):
        report("output", "in predict", model.predict(data, verbose=0))


def _as_array(value: Any) -> np.ndarray:
    if isinstance(value, tf.RaggedTensor):
        value = value.to_tensor()
    elif isinstance(value, tf.SparseTensor):
        value = tf.sparse.to_dense(tf.sparse.reorder(value))
    return np.array(value)


class _Steps(keras.callbacks.Callback):
    def __init__(self, report: Callable[[str, Any], None]) -> None:
        super().__init__()
        self._report = report
        self._epoch = 0

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._epoch = epoch + 1

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._report(f"in fit, after step {batch + 1} of epoch {self._epoch}", logs)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._report(f"in fit, at the end of epoch {self._epoch}", logs)

    def on_train_end(self, logs: Any = None) -> None:
        # An optimizer may have swapped in its moving averages by now.
        self._report("at the end of fit", None)
