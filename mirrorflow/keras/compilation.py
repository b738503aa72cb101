"""Honours `jit_compile=True` on several replicas, where XLA cannot take a whole step."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from mirrorflow.keras.hooks import Hook, is_ours, is_replicated
from mirrorflow.parameter_server.strategy import ParameterServerStrategy

_hidden: set[int] = set()


def is_wanted(model: Any) -> bool:
    return id(model) in _hidden or bool(model.jit_compile)


@contextlib.contextmanager
def hidden(model: Any) -> Iterator[None]:
    """While Keras makes a step's function, which it would compile as a whole."""
    if not (is_replicated(model) and model.jit_compile):
        yield
        return
    _hidden.add(id(model))
    model._jit_compile = False
    try:
        yield
    finally:
        model._jit_compile = True
        _hidden.discard(id(model))


def _refuses_xla(original: Callable[..., bool], model: Any) -> bool:
    """Keras then warns, and turns it off. XLA cannot reach a variable on a server."""
    if not is_ours(model):
        return original(model)
    return isinstance(model.distribute_strategy, ParameterServerStrategy)


HOOKS = (Hook("trainers.trainer", "_uses_multi_replica_tf_distribute", _refuses_xla),)
