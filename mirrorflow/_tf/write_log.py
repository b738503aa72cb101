"""Proves that some variables have not been written since a moment, without looking at them.

The calls of traced functions are only listed. Their graphs are read once somebody asks: a call
that failed in an op has run nothing that waits for that op.
"""

import functools
import weakref
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import tensorflow as tf
from tensorflow.python.eager.polymorphic_function import concrete_function
from tensorflow.python.framework import auto_control_deps_utils

from mirrorflow._tf import op_graphs
from mirrorflow._tf.python_ops import PYTHON_OPS

_BODIES = {"If": ("then_branch", "else_branch"), "While": ("cond", "body")}


class _Call(NamedTuple):
    graph: tf.Graph
    #: By their places among the function's inputs.
    handles: dict[int, tf.Tensor]
    #: The Python op in which it failed, if that is known.
    failed_in: bytes | None


class WriteLog:
    """Of the variables behind these eager handles, for as long as it is kept."""

    def __init__(self, handles: Collection[int]) -> None:
        """`handles` are the ids of tensors that the caller keeps."""
        self._handles = handles
        self._calls: dict[Any, _Call] = {}
        self._is_written = False
        if handles:
            _install()
            _logs[:] = [*filter(lambda log: log() is not None, _logs), weakref.ref(self)]

    @property
    def is_empty(self) -> bool:
        return not (self._calls or self._is_written)

    def may_have_written(self) -> bool:
        return self._is_written or any(map(self._may_write, [*self._calls.values()]))

    def _may_write(self, call: _Call) -> bool:
        places = [i for i, one in call.handles.items() if id(one) in self._handles or one.is_packed]
        return bool(places) and _may_write(call.graph, places, call.failed_in)


_logs: list[weakref.ref[WriteLog]] = []
_failed: list[bytes] = []
_handle_places: weakref.WeakKeyDictionary[tf.Graph, list[int]] = weakref.WeakKeyDictionary()


def _open_logs() -> list[WriteLog]:
    return [log for reference in _logs if (log := reference()) is not None]


def note_write(handle: Any) -> None:
    """Before Python code writes a variable."""
    for log in _open_logs():
        if id(handle) in log._handles and tf.executing_eagerly():
            log._is_written = True


def note_eager_step() -> None:
    """An optimizer may then run ops on handles, which nothing shows."""
    for log in _open_logs():
        log._is_written = True


def name_of(op: tf.Operation) -> bytes:
    """What tells a Python op from all others of the process."""
    return bytes(op.get_attr("token"))


def note_failure(name: bytes) -> None:
    """In a Python op that is about to raise."""
    _failed[:] = [name]


@functools.cache
def _install() -> None:
    original = concrete_function.ConcreteFunction._call_flat

    @functools.wraps(original)
    def call(self: Any, tensor_inputs: Any, captured_inputs: Any) -> Any:
        if not (logs := _open_logs()) or not tf.executing_eagerly():
            return original(self, tensor_inputs, captured_inputs)
        graph, inputs = self.graph, [*tensor_inputs, *captured_inputs]
        if graph not in _handle_places:
            places = [i for i, one in enumerate(graph.inputs) if one.dtype == tf.resource]
            _handle_places[graph] = places
        whole = _Call(graph, {i: inputs[i] for i in _handle_places[graph]}, None)
        key = id(graph), *map(id, whole.handles.values())
        # Listed before it runs, since a signal may raise anywhere.
        firsts = [log for log in logs if log._calls.setdefault(key, whole) is whole]
        _failed.clear()
        try:
            return original(self, tensor_inputs, captured_inputs)
        except tf.errors.OpError:
            for log in firsts:
                log._calls[key] = whole._replace(failed_in=next(iter(_failed), None))
            raise

    concrete_function.ConcreteFunction._call_flat = call


def _may_write(graph: Any, places: Iterable[int], failed_in: bytes | None) -> bool:
    """Whether an op that writes one of those inputs may have run."""
    handles = {graph.inputs[place].op for place in places}
    ops = graph.get_operations()
    # Collectives run in order, so what waits for the last one that may have failed has not run.
    failed: Any = next((op for op in reversed(ops) if _holds(op, failed_in)), None)
    inner = failed and op_graphs.called_by(failed)
    unrun = set() if failed is None else _waiting_for(failed, ops)
    for op in {user for handle in handles for user in handle.outputs[0].consumers()} - unrun:
        if op is failed and inner is not None:
            inputs = [i for i, one in enumerate(op.inputs) if one.op in handles]
            if _may_write(inner, inputs, failed_in):
                return True
        elif any(one.op in handles for one in _written_by(op)):
            return True
    return False


def _written_by(op: tf.Operation) -> Iterable[tf.Tensor]:
    """An op that hands a handle on counts as a write."""
    written: Iterable[tf.Tensor] = auto_control_deps_utils.get_read_write_resource_inputs(op)[1]
    return written


def _waiting_for(failed: tf.Operation, ops: Sequence[tf.Operation]) -> set[tf.Operation]:
    """A call or branch is inlined, and then parts of it run without all of its inputs."""
    unrun = {failed}
    without_results = {failed} if failed.type in PYTHON_OPS else set()
    for op in ops[ops.index(failed) + 1 :]:
        if not unrun.isdisjoint(op.control_inputs) or (
            any(one.op in without_results for one in op.inputs) and _runs_as_one(op)
        ):
            unrun.add(op)
            without_results.add(op)
    return unrun - {failed}


def _runs_as_one(op: tf.Operation) -> bool:
    if next(_bodies(op), None) is None:
        return True
    return "_XlaMustCompile" in op.node_def.attr and bool(op.get_attr("_XlaMustCompile"))


def _holds(op: tf.Operation, name: bytes | None) -> bool:
    if name is None or op.type in PYTHON_OPS:
        return name is not None and name_of(op) == name
    return any(_holds(inner, name) for body in _bodies(op) for inner in body.get_operations())


def _bodies(op: tf.Operation) -> Iterator[tf.Graph]:
    kind = op.type.removeprefix("Stateless")
    if kind == "Case":
        yield from op_graphs.branches_of(op)
    elif kind in _BODIES:
        yield from (op_graphs.body_of(op, attribute) for attribute in _BODIES[kind])
    elif (called := op_graphs.called_by(op)) is not None:
        yield called
