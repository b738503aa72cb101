"""What a process must know of its own TensorFlow to hand work to another."""

import functools
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context, def_function


def reduced_function(fn: Any) -> Any:
    """Pickles a `tf.function` without its traces, which cannot be. Otherwise `NotImplemented`."""
    if type(fn) is not def_function.Function:
        return NotImplemented
    decorator = functools.partial(
        tf.function,
        input_signature=fn.input_signature or None,
        autograph=fn._autograph,
        jit_compile=fn._jit_compile,
        reduce_retracing=fn._reduce_retracing,
        experimental_attributes=fn._attributes,
        experimental_autograph_options=fn._experimental_autograph_options,
    )
    return decorator, (fn.python_function,)


def has_started() -> bool:
    """Whether the runtime has opened its devices."""
    return bool(context.context()._initialized)
