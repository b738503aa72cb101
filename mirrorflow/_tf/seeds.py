"""TensorFlow's global seed, and the stream of op seeds that eager code draws from it."""

import contextlib
import copy
from collections.abc import Iterator

from tensorflow.python.eager import context


@contextlib.contextmanager
def global_seed_preserved() -> Iterator[None]:
    runtime = context.context()
    seed, stream = runtime._seed, copy.copy(getattr(runtime, "_rng", None))
    try:
        yield
    finally:
        runtime._seed, runtime._rng = seed, stream
