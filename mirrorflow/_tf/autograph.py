"""Keeps AutoGraph out of the library while it goes on converting users' functions."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from tensorflow.python.autograph.core import ag_ctx, converter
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
    # Not `tf_convert`: it rebuilds exceptions, and fixes the status in a decorated `fn` for good.
    status = ag_ctx.control_status_ctx()

    @unconverted
    def converted(*args: Any, **kwargs: Any) -> Any:
        with status:
            if status.status != ag_ctx.Status.ENABLED:
                return fn(*args, **kwargs)
            options = converter.ConversionOptions(recursive=True, optional_features=None)
            try:
                return api.converted_call(fn, args, kwargs, options=options)
            except Exception as error:
                _keep_type(error)
                raise

    return converted


def _keep_type(error: Exception) -> None:
    """Lets an exception pass as it is, if AutoGraph would rebuild it as another type."""
    rebuilt = api._ErrorMetadata([], None, "", {}, "").create_exception(error)
    if type(rebuilt) is not type(error):
        vars(error)["ag_pass_through"] = True
        record = vars(error).pop("ag_error_metadata", None)
        if record is not None:
            add_note(error, record.get_message().strip())  # It names the user's own lines.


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
