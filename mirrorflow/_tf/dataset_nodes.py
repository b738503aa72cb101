"""Reads and edits the nodes of a dataset's graph, and of the functions that it calls."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import tensorflow as tf
from tensorflow.core.framework import function_pb2, node_def_pb2
from tensorflow.python.framework import op_def_library, op_def_registry

Node: TypeAlias = node_def_pb2.NodeDef
Function: TypeAlias = function_pb2.FunctionDef


def signature_of(op: str) -> Any:
    """The op's definition, or None if `op` names a function."""
    return op_def_registry.get(op)


def name_in(reference: str) -> str:
    """The node or argument that an input such as `node:output:0` or `^node` refers to."""
    return reference.lstrip("^").partition(":")[0]


def data_inputs(node: Node) -> list[str]:
    return [reference for reference in node.input if not reference.startswith("^")]


def slots(node: Node) -> dict[str, range]:
    """The positions in `node.input` of each of the op's named inputs."""
    found, start = {}, 0
    for arg in signature_of(node.op).input_arg:
        size = 1
        if arg.number_attr:
            size = node.attr[arg.number_attr].i
        elif arg.type_list_attr:
            size = len(node.attr[arg.type_list_attr].list.type)
        found[arg.name] = range(start, start + size)
        start += size
    return found


def input_named(node: Node, name: str) -> str:
    return str(node.input[slots(node)[name].start])


def set_input(node: Node, name: str, reference: str) -> None:
    node.input[slots(node)[name].start] = reference


def is_dataset(node: Node) -> bool:
    signature = signature_of(node.op)
    outputs = [arg.type for arg in signature.output_arg] if signature else []
    return "Dataset" in node.op and outputs == [tf.variant.as_datatype_enum]


def kind(node: Node) -> str:
    """A dataset op's name without its version: `Shuffle` for `ShuffleDatasetV3`."""
    if not is_dataset(node):
        return ""
    return str(node.op.removeprefix("Experimental").removeprefix("Legacy").partition("Dataset")[0])


def dataset_inputs(node: Node) -> list[str]:
    positions = slots(node)
    return [
        node.input[position]
        for arg in signature_of(node.op).input_arg
        if arg.type == tf.variant.as_datatype_enum
        for position in positions[arg.name]
    ]


def callees(node: Node) -> list[tuple[str, Any]]:
    """The attributes that name functions, each with the message whose `name` does so."""
    found = []
    for key in sorted(node.attr):
        value = node.attr[key]
        if value.HasField("func"):
            found.append((key, value.func))
        elif value.HasField("list"):
            found += [(key, function) for function in value.list.func]
    return [(key, function) for key, function in found if function.name]


def set_attributes(node: Node, **attributes: Any) -> None:
    types = {attr.name: attr.type for attr in signature_of(node.op).attr}
    for key, value in attributes.items():
        node.attr[key].CopyFrom(op_def_library.value_to_attr_value(value, types[key], key))


def change_op(node: Node, op: str, inputs: Sequence[str], **attributes: Any) -> None:
    """Makes `node` another op, which keeps its control inputs and the attributes that fit."""
    node.input[:] = [*inputs, *(name for name in node.input if name.startswith("^"))]
    node.op = op
    for key in set(node.attr) - {attr.name for attr in signature_of(op).attr}:
        del node.attr[key]
    set_attributes(node, **attributes)


class Body:
    """A function's nodes, by name. Edits change the function that was given."""

    def __init__(self, function: Function) -> None:
        self.function = function
        self.nodes: dict[str, Node] = {node.name: node for node in function.node_def}

    def copy(self) -> "Body":
        function = Function()
        function.CopyFrom(self.function)
        return Body(function)

    @property
    def arguments(self) -> list[Any]:
        return list(self.function.signature.input_arg)

    @property
    def results(self) -> list[str]:
        return [self.function.ret[arg.name] for arg in self.function.signature.output_arg]

    def producer(self, reference: str) -> Node | None:
        """The node behind an input, or None for an argument."""
        return self.nodes.get(name_in(reference))

    def upstream(self, references: Iterable[str]) -> Iterator[Node]:
        """The nodes that `references` need, inputs first, in the same order in every process."""
        seen: set[str] = set()
        stack = [(name_in(reference), False) for reference in reversed(list(references))]
        while stack:
            name, expanded = stack.pop()
            if expanded:
                yield self.nodes[name]
            elif name in self.nodes and name not in seen:
                seen.add(name)
                stack.append((name, True))
                node = self.nodes[name]
                controls = sorted(source for source in node.input if source.startswith("^"))
                sources = [*data_inputs(node), *controls]
                stack += [(name_in(source), False) for source in reversed(sources)]

    def in_order(self) -> list[Node]:
        return list(self.upstream([*self.results, *sorted(self.function.control_ret.values())]))

    def add(self, op: str, inputs: Sequence[str] = (), **attributes: Any) -> str:
        """Adds a node, and returns a reference to its first output."""
        names = (f"mirrorflow/{op}_{number}" for number in itertools.count(len(self.nodes)))
        name = next(name for name in names if name not in self.nodes)
        self.nodes[name] = self.function.node_def.add(name=name, op=op, input=inputs)
        set_attributes(self.nodes[name], **attributes)
        return f"{name}:{signature_of(op).output_arg[0].name}:0"

    def constant(self, value: Any, dtype: tf.DType = tf.int64) -> str:
        return self.add("Const", value=tf.make_tensor_proto(value, dtype), dtype=dtype)

    def is_constant(self, reference: str) -> bool:
        node = self.producer(reference)
        return node is not None and node.op == "Const"

    def value(self, reference: str) -> Any:
        """A scalar input as a NumPy array if it is a constant, and otherwise None."""
        if not self.is_constant(reference):
            return None
        return tf.make_ndarray(self.nodes[name_in(reference)].attr["value"].tensor)

    def prepend_argument(self, name: str, dtype: tf.DType) -> None:
        arguments = self.function.signature.input_arg
        arguments.insert(0, type(self.function.signature).ArgDef())
        arguments[0].name, arguments[0].type = name, dtype.as_datatype_enum
        # These hints go by position, and the function runs without them.
        self.function.ClearField("arg_attr")
        self.function.ClearField("resource_arg_unique_id")
        self.function.attr.pop("_input_shapes", None)


def reachable(nodes: Iterable[Node], library: dict[str, Function]) -> dict[str, Function]:
    """The functions that `nodes` call, directly or not."""
    found: dict[str, Function] = {}
    pending = list(nodes)
    while pending:
        node = pending.pop()
        for name in [node.op, *(function.name for _, function in callees(node))]:
            if name in library and name not in found:
                found[name] = library[name]
                pending += library[name].node_def
    return found
