"""What a resumable run must know of Keras: its variables and its global seed."""

import contextlib
from collections.abc import Sequence
from typing import Any

import keras

from mirrorflow.keras import features
from mirrorflow.keras.internals import global_seed_generator, thread_settings


def variables_of(objects: Sequence[Any]) -> list[Any]:
    """TensorFlow's tracking misses seed states, some metrics, and layers in some containers."""
    if any(type_.__module__.startswith("keras.") for one in objects for type_ in type(one).__mro__):
        features.RESUME_OBJECTS.require()
    layers = [one for one in objects if isinstance(one, keras.Layer)]
    parts = [part for layer in layers for part in layer._flatten_layers()]
    held = [value for part in parts for _, value in sorted(vars(part).items())]
    optimizers = [one for one in [*objects, *held] if isinstance(one, keras.Optimizer)]
    for optimizer in optimizers:
        if not optimizer.built and len(layers) == 1 and all(one is optimizer for one in optimizers):
            _build(optimizer, layers[0])
    metrics = [metric for part in parts for metric in [*part._metrics, *part.metrics]]
    variables = [v for owner in [*layers, *optimizers, *metrics] for v in owner.variables]
    return list({id(variable): variable for variable in variables}.values())


def _build(optimizer: Any, layer: Any) -> None:
    """An optimizer makes its slots in its first step, which is too late for a restore."""
    if weights := layer.trainable_variables:
        strategy = getattr(weights[0].value, "distribute_strategy", None)
        with strategy.scope() if strategy else contextlib.nullcontext():
            optimizer.build(weights)


def global_seed() -> list[int] | None:
    generator = getattr(thread_settings.get(), "global_seed_generator", None)
    return None if generator is None else generator.state.numpy().tolist()


def set_global_seed(state: list[int]) -> None:
    global_seed_generator().state.assign(state)
