"""Shows the workers what `adapt` leaves in a layer outside its variables, for them to compare."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from mirrorflow._tf.strategies import strategy_of
from mirrorflow.core import context
from mirrorflow.keras.hooks import Hook
from mirrorflow.variables.sync.states import Constants
from mirrorflow.variables.sync.tracker import tracker_of


def _name(layer: Any) -> str:
    return f"what `adapt` computes for {type(layer).__name__} layer {layer.name!r}"


def _moments(layer: Any) -> Constants:
    return Constants(layer, _name(layer), _read_moments, _store_moments)


def _read_moments(layer: Any) -> Any:
    moments = layer.mean, layer.variance
    is_known = not any(one is None or tf.is_symbolic_tensor(one) for one in moments)
    return np.stack(np.broadcast_arrays(*moments)) if is_known else None


def _store_moments(layer: Any, moments: Any) -> None:
    layer.mean, layer.variance = map(tf.constant, moments)


def _bins(layer: Any) -> Constants:
    return Constants(layer, _name(layer), lambda one: np.array(one.bin_boundaries or [], float))


def _finalize_state(original: Callable[..., Any], self: Any) -> None:
    original(self)
    mean = getattr(self, "adapt_mean", None)
    mean = mean if isinstance(mean, tf.Variable) else getattr(mean, "_value", None)
    if tracker := tracker_of(strategy_of(mean)):
        tracker.note_constants_written(_moments(self), mean)


def _call_using(constants: Callable[[Any], Constants]) -> Callable[..., Any]:
    def call(original: Callable[..., Any], self: Any, inputs: Any) -> Any:
        if tracker := tracker_of(context.frame().strategy):
            tracker.on_constants(self, lambda: constants(self))
        return original(self, inputs)

    return call


def hooks_in(package: str) -> tuple[Hook, ...]:
    """`tf_keras` has these too."""
    normalization, bins = (f"layers.preprocessing.{n}" for n in ("normalization", "discretization"))
    hook = functools.partial(Hook, package=package)
    return (
        hook(normalization, "Normalization.finalize_state", _finalize_state),
        hook(normalization, "Normalization.call", _call_using(_moments)),
        hook(bins, "Discretization.call", _call_using(_bins)),
    )
