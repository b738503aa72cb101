"""Keeps apart what each replica leaves on a layer while it runs.

The replicas share the layer objects, and others run whenever one waits at a collective.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from mirrorflow.keras.hooks import Hook
from mirrorflow.keras.internals import in_stateless_scope


class _Replica(threading.local):
    active = False

    def __init__(self) -> None:
        self.losses: dict[int, list[Any]] = {}
        self.tensors: dict[tuple[int, str], tuple[Any, Any]] = {}


_replica = _Replica()


@contextlib.contextmanager
def of_one_replica() -> Iterator[None]:
    """Entered on a replica's thread, which ends with it."""
    _replica.active = True
    yield


def put_back() -> None:
    for (_, name), (layer, value) in _replica.tensors.items():
        vars(layer)[name] = value


def _set_attribute(original: Callable[..., Any], self: Any, name: str, value: Any) -> None:
    original(self, name, value)
    if not _replica.active:
        return
    if name in vars(self) and any(isinstance(v, tf.Tensor) for v in keras.tree.flatten(value)):
        _replica.tensors[id(self), name] = self, vars(self)[name]
    else:
        _replica.tensors.pop((id(self), name), None)


def _add_loss(original: Callable[..., Any], self: Any, loss: Any) -> None:
    if not _replica.active or in_stateless_scope():
        original(self, loss)
        return
    before = len(self._losses)
    original(self, loss)
    _replica.losses.setdefault(id(self), []).extend(self._losses[before:])
    del self._losses[before:]


def _own_losses(original: Callable[..., Any], self: Any) -> Any:
    if not _replica.active or in_stateless_scope():
        return original(self)
    return list(_replica.losses.get(id(self), ()))


def _clear_losses(original: Callable[..., Any], self: Any) -> None:
    if _replica.active:
        _replica.losses.pop(id(self), None)
    original(self)


HOOKS = (
    Hook("layers.layer", "Layer.__setattr__", _set_attribute),
    Hook("layers.layer", "Layer.add_loss", _add_loss),
    Hook("layers.layer", "Layer._get_own_losses", _own_losses),
    Hook("layers.layer", "Layer._clear_losses", _clear_losses),
)
