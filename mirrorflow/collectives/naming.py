"""The names under which collectives appear in graphs and in TensorFlow's profiler."""

import contextlib
import functools
import re
from typing import Any

import tensorflow as tf


@functools.lru_cache(maxsize=1024)
def profiler_name(purpose: str) -> str:
    """`a SUM all-reduce` gives `mirrorflow/SUM_all_reduce`, which is also valid for an op."""
    words = re.findall(r"[A-Za-z0-9]+", re.sub(r"^(an?|the) ", "", purpose))
    return f"mirrorflow/{'_'.join(words)}"


def scope(purpose: str) -> contextlib.AbstractContextManager[Any]:
    """Names the ops that are traced in it."""
    if tf.executing_eagerly():
        return contextlib.nullcontext()
    named: contextlib.AbstractContextManager[Any] = tf.name_scope(profiler_name(purpose))
    return named
