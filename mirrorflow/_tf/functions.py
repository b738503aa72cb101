"""Reads and copies `tf.function` objects."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import def_function


def is_plain_function(fn: Any) -> bool:
    """Whether `fn` is a `tf.function` that adds nothing but tracing to its Python body."""
    # A function without required parameters may report an empty signature that it was not given.
    return type(fn) is def_function.Function and not fn.input_signature


def is_compiled(fn: Any) -> bool:
    return isinstance(fn, def_function.Function) and bool(fn._jit_compile)


def body_of(fn: Any) -> Callable[..., Any]:
    """The Python body of a `tf.function`, converted by AutoGraph if the function would be."""
    body: Callable[..., Any] = fn.python_function
    if not fn._autograph:
        return tf.autograph.experimental.do_not_convert(body)  # type: ignore[no-any-return]
    return body


def traced_like(fn: Any, body: Callable[..., Any]) -> Callable[..., Any]:
    """A new, uncompiled `tf.function` of `body` with the tracing settings of `fn`."""
    traced: Callable[..., Any] = tf.function(
        body,
        autograph=fn._autograph,
        reduce_retracing=fn._reduce_retracing,
        experimental_autograph_options=fn._experimental_autograph_options,
    )
    return traced
