"""Keeps AutoGraph out of the library while it goes on converting users' functions."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import tensorflow as tf
from tensorflow.python.autograph.impl import api
from tensorflow.python.autograph.operators import control_flow

T = TypeVar("T")


def unconverted(target: T) -> T:
    """Marks a function, or every method of a class, to be called as written.

    Unlike `do_not_convert`, this leaves conversion on for the callbacks that it is given.
    """
    members = vars(target).values() if inspect.isclass(target) else [target]
    for member in members:
        if inspect.isfunction(member):
            api.autograph_artifact(member)
    return target


def converted_like_caller(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Returns `fn` under the calling thread's AutoGraph status, to be run on any thread."""
    autograph = tf.__internal__.autograph
    converted: Callable[..., Any] = autograph.tf_convert(
        fn, autograph.control_status_ctx(), convert_by_default=False
    )
    return converted


def add_note(error: BaseException, note: str) -> None:
    """Attaches a note that survives AutoGraph, which rebuilds exceptions from its own record."""
    error.__dict__.setdefault("__notes__", []).append(note)
    record = getattr(error, "ag_error_metadata", None)
    if record is not None:
        record.cause_message += f"\n{note}"


def loop_over_iterator(iterable_type: type) -> None:
    """Makes a traced `for` use the type's iterator, which allows `break` and `return`."""

    def loop(iterable: Any, *statement: Any) -> None:
        control_flow._tf_iterator_for_stmt(iter(iterable), *statement)

    control_flow.for_loop_registry.register(iterable_type, loop)
