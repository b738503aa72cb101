"""Reads the ops of a traced function, and makes copies of them in another."""

import contextlib
import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import tensorflow as tf
from tensorflow.python.client import pywrap_tf_session as c_api
from tensorflow.python.framework import function_def_to_graph, op_def_registry, ops

Attribute: TypeAlias = tf.compat.v1.AttrValue

_CACHED_BODIES = {
    "then_branch": "_true_graph",
    "else_branch": "_false_graph",
    "cond": "_cond_graph",
    "body": "_body_graph",
}


@functools.cache
def is_stateful(op_type: str) -> bool:
    """True for a function that is called by its own name."""
    definition = op_def_registry.get(op_type)
    return definition is None or bool(definition.is_stateful)


def called_by(op: tf.Operation) -> tf.Graph | None:
    """The graph that `op` calls, if it is a plain function call."""
    if op.type in ("PartitionedCall", "StatefulPartitionedCall"):
        return _graph_of(op, op.get_attr("f").name)
    return None if op_def_registry.get(op.type) else _graph_of(op, op.type)


def body_of(op: tf.Operation, attribute: str) -> tf.Graph:
    """A branch of an `If`, or a part of a `While`."""
    cached = getattr(op, _CACHED_BODIES[attribute], None)
    return cached or _graph_of(op, op.get_attr(attribute).name)


def branches_of(op: tf.Operation) -> list[tf.Graph]:
    """Of a `Case`."""
    return [_graph_of(op, branch.name) for branch in op.get_attr("branches")]


def _graph_of(op: tf.Operation, name: str) -> tf.Graph:
    function = _function(op, name)
    if not hasattr(function, "graph"):  # From `Defun`, as in the CTC loss.
        with op.graph.as_default():
            function.graph = function_def_to_graph.function_def_to_graph(function.definition)
    return function.graph


def _function(op: tf.Operation, name: str) -> Any:
    graph = op.graph
    while graph._get_function(name) is None and hasattr(graph, "outer_graph"):
        graph = graph.outer_graph
    return graph._get_function(name)


def asks_for_xla(attributes: Mapping[str, Attribute]) -> bool:
    return any(
        attributes[name].b for name in ("_XlaMustCompile", "_XlaCompile") if name in attributes
    )


class Template:
    """Adds ops of one type and with the same attributes, several times as fast as `tf.raw_ops`.

    It heeds no `tf.device`, name scope or `tf.control_dependencies`.
    """

    def __init__(
        self,
        op_type: str,
        attributes: Mapping[str, Attribute],
        origin: tf.Operation | None = None,
        *,
        compiled: bool = False,
    ) -> None:
        """`origin`'s graph has the functions that the attributes name."""
        self._type, self._graph = op_type, ops.get_default_graph()
        self._compiled = compiled
        self._attributes = [(name, value.SerializeToString()) for name, value in attributes.items()]
        for attribute in attributes.values():
            if attribute.HasField("func"):
                self._graph._add_function_recursive(_function(origin, attribute.func.name))
        #: For each argument, the length of its list of tensors, or None if it is one tensor.
        self._lengths = [
            attributes[number].i if number else len(attributes[types].list.type) if types else None
            for number, types in _list_attributes(op_type)
        ]

    def add(
        self,
        name: str,
        inputs: Sequence[tf.Tensor],
        device: str,
        waits: Sequence[tf.Operation] = (),
    ) -> tf.Operation:
        graph = self._graph
        remaining = iter([graph.capture(tensor)._as_tf_output() for tensor in inputs])
        with graph._c_graph.get() as c_graph:
            description = c_api.TF_NewOperation(c_graph, self._type, graph.unique_name(name))
        c_api.TF_SetDevice(description, device)
        for length in self._lengths:
            if length is None:
                c_api.TF_AddInput(description, next(remaining))
            else:
                c_api.TF_AddInputList(description, [*itertools.islice(remaining, length)])
        for op in waits:
            c_api.TF_AddControlInput(description, op._c_op)
        for attribute in self._attributes:
            c_api.TF_SetAttrValueProto(description, *attribute)
        for mark, value in _marks(device).items() if self._compiled else ():
            c_api.TF_SetAttrValueProto(description, mark, value.SerializeToString())
        return tf.Operation._from_c_op(c_api.TF_FinishOperation(description), graph)


@functools.cache
def _list_attributes(op_type: str) -> list[tuple[str, str]]:
    return [(arg.number_attr, arg.type_list_attr) for arg in op_def_registry.get(op_type).input_arg]


def create(
    op_type: str,
    inputs: Sequence[tf.Tensor],
    attributes: Mapping[str, Attribute],
    name: str,
) -> tf.Operation:
    """Adds one op in the usual way, under the open scopes."""
    return ops.get_default_graph()._create_op_internal(
        op_type, [*inputs], name=name, attrs=attributes
    )


def call(function: Any, tensors: list[tf.Tensor]) -> Any:
    """Runs a concrete function of flat tensors, without checking their types again."""
    return function._call_flat(tensors, function.captured_inputs)


def compiling(device: str) -> contextlib.AbstractContextManager[None]:
    """Marks new ops for XLA, which then compiles each stretch of them that it can."""
    marks = _marks(device)
    scope: contextlib.AbstractContextManager[None] = ops.get_default_graph()._attr_scope(marks)
    return scope


def _marks(device: str) -> dict[str, Attribute]:
    """Without a scope for each device, a stretch could span two logical CPUs."""
    return {"_XlaCompile": Attribute(b=True), "_XlaScope": Attribute(s=device.encode())}


def hidden_from_xla(tensor: tf.Tensor) -> tf.Tensor:
    """In a compiled function: the same value, which XLA will not simplify with its users."""
    types = Attribute(list=Attribute.ListValue(type=[tensor.dtype.as_datatype_enum]))
    return create("XlaOptimizationBarrier", [tensor], {"T": types}, "hidden").outputs[0]


def packed_results(function: Any, tensors: Sequence[tf.Tensor]) -> Any:
    """Flat tensors in the structure that a concrete function returns."""
    return function.function_type.pack_output(tensors)
