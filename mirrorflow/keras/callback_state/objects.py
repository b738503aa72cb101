"""Tells apart the objects that callbacks hold, and reads and sets their attributes."""

import dataclasses
import functools
import inspect
import logging
import sys
import sysconfig
import threading
import types
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from mirrorflow._tf.strategies import stored_in, strategy_of

#: Keras's callbacks set these up anew in each run.
_SET_UP_BY_KERAS = frozenset(
    {
        "_batch_trace_context",
        "_is_tracing",
        "_model",
        "_prev_summary_state",
        "_profiler_started",
        "_summary_module",
        "_writers",
        "append_header",
        "model",
        "monitor_op",
        "params",
    }
)
_HANDLES = (types.ModuleType, threading.Thread, logging.Logger, logging.Handler, tf.data.Dataset)
_HANDLE_METHODS = ("__call__", "__exit__", "close", "get_figure", "writerow")


def is_callback(value: Any) -> bool:
    return hasattr(type(value), "on_train_begin") and hasattr(type(value), "set_model")


def is_handle(value: Any) -> bool:
    """A file, a function, a figure or the like, which each run makes for itself."""
    methods = (name in vars(base) for base in type(value).__mro__ for name in _HANDLE_METHODS)
    return isinstance(value, _HANDLES) or (any(methods) and not inspect.isgenerator(value))


def is_open(value: Any) -> bool:
    """Whether its attributes are its state. Those of a library's object may be anything."""
    if is_callback(value) or type(value) is types.SimpleNamespace:
        return True
    return not isinstance(value, type) and (
        dataclasses.is_dataclass(value) or _is_the_programs(type(value))  # type: ignore[arg-type]
    )


@functools.lru_cache(256)
def _is_the_programs(kind: type) -> bool:
    def is_own(base: type) -> bool:
        path = getattr(sys.modules.get(base.__module__), "__file__", None) or ""
        is_installed = "-packages" in path or path.startswith(sysconfig.get_path("stdlib"))
        is_installed |= base.__module__.partition(".")[0] in ("mirrorflow", "keras", "tensorflow")
        return base.__module__ == "__main__" or (bool(path) and not is_installed)

    bases = [base for base in kind.__mro__[:-1] if base.__module__ not in ("abc", "typing")]
    return bool(bases) and all(map(is_own, bases))


def attributes_of(value: Any) -> dict[str, Any]:
    """Without those that its own `__getstate__` leaves out."""
    found = dict(getattr(value, "__dict__", {}))
    for base in type(value).__mro__:
        for name, member in vars(base).items():
            if isinstance(member, types.MemberDescriptorType) and hasattr(value, name):
                found[name] = getattr(value, name)
    found.pop("__dict__", None)
    has_own = any("__getstate__" in vars(base) for base in type(value).__mro__[:-1])
    if has_own and isinstance(wanted := value.__getstate__(), dict):
        found = {name: one for name, one in found.items() if name in wanted}
    ignored = _SET_UP_BY_KERAS if is_callback(value) else ()
    return {name: one for name, one in found.items() if name not in ignored}


def variables_of(value: Any) -> list[Any] | None:
    """Those of a variable, a model, a metric or a random generator. None for other objects."""
    if isinstance(value, tf.Variable | keras.Variable):
        return [value]
    if isinstance(value, tf.random.Generator | keras.random.SeedGenerator):
        return [value.state]
    if isinstance(value, keras.Layer | keras.Metric | keras.Optimizer | tf.Module):
        return _variables_in([value, *_optimizers_of(value)])
    return None


def trained_by(model: Any) -> list[Any]:
    """The variables of a model, of its metrics and of its optimizers."""
    return _variables_in([model, *getattr(model, "metrics", ()), *_optimizers_of(model)])


def _optimizers_of(owner: Any) -> list[Any]:
    return [one for _, one in sorted(vars(owner).items()) if hasattr(one, "apply_gradients")]


def _variables_in(owners: list[Any]) -> list[Any]:
    listed = [getattr(owner, "variables", ()) for owner in owners]
    return [one for some in listed for one in (some() if callable(some) else some)]


def scope_of(variable: Any) -> Any:
    """The strategy that it was made under, or None."""
    return strategy_of(stored_in(variable))


def name_of(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def class_named(name: str) -> Any:
    """The latest that the program has defined, or None. Nothing is imported."""
    module, _, qualified = name.partition(":")
    if isinstance(kind := getattr(sys.modules.get(module), "__dict__", {}).get(qualified), type):
        return kind
    return next((kind for kind in reversed([*_classes()]) if _has_name(kind, name)), None)


def _has_name(kind: type, name: str) -> bool:
    return name.endswith(kind.__name__) and name_of(kind) == name


def _classes() -> Iterator[type]:
    seen: set[int] = set()
    waiting: list[type] = [object]
    for kind in waiting:
        subclasses: list[type] = type.__subclasses__(kind)
        for one in subclasses:
            if id(one) not in seen:
                seen.add(id(one))
                waiting.append(one)
                yield one
