"""One resource handle that stands for a handle on each of several devices."""

import functools
import weakref
from collections.abc import Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.framework import auto_control_deps, ops


def pack_handles(components: Sequence[tf.Variable]) -> tf.Tensor:
    _order_packed_uses()
    handles = [component.handle for component in components]
    with tf.init_scope():
        packed = ops.pack_eager_tensors(handles)
    packed._packed_from = handles
    return packed


@functools.cache
def _order_packed_uses() -> None:
    """Has `tf.function` count a use of a packed handle as a use of the handles in it.

    It orders ops by the handle that they take, so the two kinds of use would otherwise race.
    """
    known: weakref.WeakKeyDictionary[tf.Graph, tuple[int, dict[str, list[str]]]]
    known = weakref.WeakKeyDictionary()

    def mirrorflow_packed_handles(op: tf.Operation, reads: Any, writes: Any) -> bool:
        graph = op.graph
        if not graph.building_function or not (reads or writes):
            return False
        captured = len(graph.function_captures.by_val_internal)
        if graph not in known or known[graph][0] != captured:
            known[graph] = captured, _aliases(graph)
        aliases = known[graph][1]
        if not aliases:
            return False
        added = False
        for used in (reads, writes):
            for name in [name for handle in used for name in aliases.get(handle.name, ())]:
                part = graph.get_tensor_by_name(name)
                if part not in used and part not in writes:
                    used.add(part)
                    added = True
        return added

    auto_control_deps.register_acd_resource_resolver(mirrorflow_packed_handles)


def _aliases(graph: tf.Graph) -> dict[str, list[str]]:
    """For each packed input of a function, the inputs that hold its parts.

    Names, unlike tensors, do not keep the graph alive.
    """
    origins = _origins(graph)
    names = {id(origin): name for name, origin in origins.items()}
    return {
        name: [names[id(part)] for part in origin._packed_from if id(part) in names]
        for name, origin in origins.items()
        if hasattr(origin, "_packed_from")
    }


def _origins(graph: tf.Graph) -> dict[str, tf.Tensor]:
    """The eager handle behind each captured one, followed through the enclosing functions."""
    outer = functools.cache(_origins)
    origins = {}
    for external, internal in graph.captures if graph.building_function else ():
        if internal.dtype == tf.resource:
            symbolic = tf.is_symbolic_tensor(external)
            origin = outer(external.graph).get(external.name) if symbolic else external
            if origin is not None:
                origins[internal.name] = origin
    return origins
