"""Wrappers on Keras functions, each checked against the installed Keras before it is set."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from mirrorflow._tf.autograph import unconverted
from mirrorflow._tf.strategies import StrategyBase
from mirrorflow.core import context
from mirrorflow.core.protocols import Peers
from mirrorflow.keras.internals import Internal, unexpected


@dataclasses.dataclass(frozen=True)
class Hook(Internal):
    """Calls of a function in `package` go to `wrapper(original, *args, **kwargs)` instead.

    A wrapper hands any call that does not concern one of our strategies straight to `original`.
    Its named parameters after `original` are the ones that the Keras function must start with.
    """

    wrapper: Callable[..., Any]

    def locate(self) -> tuple[Any, str]:
        owner, name = super().locate()
        function, expected = vars(owner)[name], _named_parameters(self.wrapper)[1:]
        found = _named_parameters(function) if inspect.isfunction(function) else None
        if found is None or found[: len(expected)] != expected:
            received = "no function" if found is None else f"parameters {found}"
            raise unexpected(f"`{self}({', '.join(expected)})`", received, self.package)
        return owner, name


def _named_parameters(fn: Callable[..., Any]) -> list[str]:
    parameters = inspect.signature(fn).parameters.values()
    return [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]


def attach(hooks: Sequence[Hook]) -> None:
    """Sets those that the installed Keras has. `features` refuses what needs another."""
    places = {hook: hook.locate() for hook in hooks if hook.exists()}
    assert len({*places.values()}) == len(places), "A function has one wrapper."
    for hook, (owner, name) in places.items():
        setattr(owner, name, wrapped(vars(owner)[name], hook.wrapper))


def wrapped(original: Callable[..., Any], wrapper: Callable[..., Any]) -> Callable[..., Any]:
    @unconverted
    @functools.wraps(original)
    def hooked(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    vars(hooked)["__signature__"] = inspect.signature(original)  # `tf_keras` reads `call`'s.
    return hooked


@contextlib.contextmanager
def overridden(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Sets an attribute on one instance for a while, unseen by Keras's tracking."""
    attributes = vars(owner)
    before = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(before)


def is_ours(model: Any) -> bool:
    """Whether the model runs under one of our strategies."""
    return isinstance(model.distribute_strategy, StrategyBase)


def is_replicated(model: Any) -> bool:
    return is_ours(model) and model.distribute_strategy.num_replicas_in_sync > 1


def others() -> Peers | None:
    """The calling replica's peers, if it is one of ours and is not alone."""
    peers = context.peers()
    return peers if peers is not None and peers.size > 1 else None
