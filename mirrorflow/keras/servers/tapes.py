"""Has `tf.GradientTape` treat a sharded variable as one. It works without Keras."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from mirrorflow._tf.strategies import stored_in
from mirrorflow.keras import hooks
from mirrorflow.variables.sharded import ShardedVariable, with_shards


def _is_sharded(source: Any) -> bool:
    return isinstance(stored_in(source), ShardedVariable)


def _gradient(
    original: Callable[..., Any], self: Any, target: Any, sources: Any, *args: Any, **kwargs: Any
) -> Any:
    flat = tf.nest.flatten(sources)
    if not any(map(_is_sharded, flat)):
        return original(self, target, sources, *args, **kwargs)
    found = with_shards(
        lambda parts: original(self, target, parts, *args, **kwargs), [*map(stored_in, flat)]
    )
    return tf.nest.pack_sequence_as(sources, found)


def _watch(original: Callable[..., Any], self: Any, tensor: Any) -> None:
    flat = tf.nest.flatten(tensor)
    if any(map(_is_sharded, flat)):
        tensor = [stored_in(one).variables if _is_sharded(one) else one for one in flat]
    original(self, tensor)


HOOKS = (
    hooks.Hook("", "GradientTape.gradient", _gradient, package="tensorflow"),
    hooks.Hook("", "GradientTape.watch", _watch, package="tensorflow"),
)


def install() -> None:
    hooks.attach(HOOKS)
