"""TensorFlow's global seed and generator, and the op seeds that eager code draws."""

import contextlib
import copy
from collections.abc import Iterator

import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.ops import stateful_random_ops


@contextlib.contextmanager
def global_seed_preserved() -> Iterator[None]:
    runtime = context.context()
    seed, stream = runtime._seed, copy.copy(getattr(runtime, "_rng", None))
    try:
        yield
    finally:
        runtime._seed, runtime._rng = seed, stream


def global_generator_state() -> list[int] | None:
    """None unless the program has used `tf.random.get_global_generator`."""
    generator = stateful_random_ops.global_generator
    return None if generator is None else generator.state.numpy().tolist()


def set_global_generator_state(state: list[int]) -> None:
    tf.random.get_global_generator().reset(state)
