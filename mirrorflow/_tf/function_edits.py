"""Reads a traced function as a definition that can be edited, and runs edited definitions."""

import contextlib
import copy
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.core.function.polymorphism import function_type
from tensorflow.python.eager import context
from tensorflow.python.eager.polymorphic_function import atomic_function

from mirrorflow._tf import dataset_nodes as nodes
from mirrorflow._tf import op_graphs
from mirrorflow._tf.dataset_nodes import Body, Function, Node

CALLS = ("PartitionedCall", "StatefulPartitionedCall")
_INLINED = "/mirrorflow_inlined/"
_serial_numbers = itertools.count()


def read(concrete: Any) -> tuple[Body, dict[str, Function]]:
    """A copy of the function's definition, and the functions that it calls, directly or not."""
    body, runtime = Body(concrete.function_def).copy(), context.context()
    library: dict[str, Function] = {}
    pending = [*body.nodes.values()]
    while pending:
        node = pending.pop()
        called = [function.name for _, function in nodes.callees(node)]
        for name in called if nodes.signature_of(node.op) else [node.op, *called]:
            if name not in library:
                known = concrete.graph._get_function(name)
                library[name] = known.cached_definition if known else runtime.get_function_def(name)
                pending += library[name].node_def
    return body, library


def captures(concrete: Any, body: Body) -> dict[str, tf.Tensor]:
    """The eager tensors that the function uses, by the names of their arguments in `body`."""
    graph = concrete.graph
    names = {id(t): arg.name for t, arg in zip(graph.inputs, body.arguments, strict=True)}
    return {names[id(inner)]: outer for outer, inner in graph.captures}


def traced_tensors(concrete: Any, body: Body) -> Callable[[str], tf.Tensor | None]:
    """Finds the tensor behind a reference, also in an inlined call. Added nodes have none."""
    arguments = dict(zip((arg.name for arg in body.arguments), concrete.graph.inputs, strict=True))

    def find(reference: str) -> tf.Tensor | None:
        if (node := body.producer(reference)) is None:
            return arguments.get(reference)
        graph, (*calls, name) = concrete.graph, node.name.split(_INLINED)
        with contextlib.suppress(KeyError):
            for call in calls:
                graph = op_graphs.called_by(graph.get_operation_by_name(call))
            op, references = graph.get_operation_by_name(name), outputs(node)
            if op.type == node.op and len(op.outputs) == len(references):
                return dict(zip(references, op.outputs, strict=True)).get(reference)
        return None

    return find


def with_defaults(function: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """A `tf.function` fills them in, and its traces do not."""
    spec = function.function_spec
    bound = spec.function_type.bind_with_defaults(args, kwargs, spec.default_values)
    return bound.args, bound.kwargs


def flat_arguments(concrete: Any, args: Any, kwargs: Any) -> list[tf.Tensor]:
    """What a call would pass to the definition before `captured_inputs`, checked as in a call."""
    twin = copy.copy(concrete)
    twin._call_flat = lambda tensors, captured_inputs: [*tensors]
    twin._captured_inputs = []
    flat: list[tf.Tensor] = twin._call_impl(args, kwargs)
    return flat


def packer(concrete: Any) -> Callable[[Sequence[tf.Tensor]], Any]:
    """Puts the definition's results into the structure that the function returns."""
    pack: Callable[[Sequence[tf.Tensor]], Any] = concrete.function_type.pack_output
    return pack


def new_name(name: str) -> str:
    return f"{name}_edited_{next(_serial_numbers)}"


def register(functions: Iterable[Function]) -> list[Any]:
    """The runtime knows them, on every task, for as long as the returned objects last."""
    return [atomic_function.from_function_def(function, None) for function in functions]


class Edited:
    """Runs a definition on flat tensors. `callees` are the new functions that it needs."""

    def __init__(self, body: Body, callees: Iterable[Function] = ()) -> None:
        self._callees = register(callees)
        signature = body.function.signature
        signature.name = new_name(signature.name)
        specs = [tf.TensorSpec(None, tf.as_dtype(arg.type)) for arg in signature.output_arg]
        kind = function_type.from_structured_signature(((), {}), specs)
        self._function = atomic_function.from_function_def(body.function, kind)

    def __call__(self, *tensors: tf.Tensor) -> list[tf.Tensor]:
        return [*(self._function.call_flat(*tensors) or ())]

    def call_as(self, concrete: Any, tensors: list[tf.Tensor]) -> list[tf.Tensor]:
        """An error shows the line at which its op was traced in `concrete`, the original."""
        own, original = self._function, concrete._inference_function
        with atomic_function.InterpolateRuntimeError(original):
            try:
                count = len(own.cached_definition.signature.output_arg)
                return [*(context.context().call_function(own.name, tensors, count) or ())]
            except tf.errors.OpError as error:
                error._message = error.message.replace(own.name.decode(), original.name.decode())
                raise


def is_compiled(one: Node | Function) -> bool:
    """Whether a function or a call stays in one piece, for XLA or for another reason."""
    return any(key in one.attr and one.attr[key].b for key in ("_XlaMustCompile", "_noinline"))


def colocated_with(node: Node) -> list[str]:
    marks = node.attr["_class"].list.s if "_class" in node.attr else []
    return [mark.decode().removeprefix("loc:@") for mark in marks]


def outputs(node: Node) -> list[str]:
    """References to them, or none for a function that is called by its own name."""
    found = []
    for arg in getattr(nodes.signature_of(node.op), "output_arg", ()):
        count = node.attr[arg.number_attr].i if arg.number_attr else 1
        if arg.type_list_attr:
            count = len(node.attr[arg.type_list_attr].list.type)
        found += [f"{node.name}:{arg.name}:{index}" for index in range(count)]
    return found


def input_types(node: Node) -> list[int]:
    """Of the data inputs of an op, as the values of TensorFlow's enum."""
    found: list[int] = []
    slots = nodes.slots(node)
    for arg in (signature := nodes.signature_of(node.op)).input_arg:
        if arg.type_list_attr:
            found += node.attr[arg.type_list_attr].list.type
        elif arg.type_attr in node.attr:
            found += [node.attr[arg.type_attr].type] * len(slots[arg.name])
        else:
            defaults = [
                one.default_value.type for one in signature.attr if one.name == arg.type_attr
            ]
            found += (defaults or [arg.type]) * len(slots[arg.name])
    return found


def set_results(body: Body, results: Sequence[tuple[str, int]]) -> None:
    """Each is a reference and its type."""
    del body.function.signature.output_arg[:]
    body.function.ret.clear()
    for index, (reference, dtype) in enumerate(results):
        body.function.signature.output_arg.add(name=f"mirrorflow_result_{index}", type=dtype)
        body.function.ret[f"mirrorflow_result_{index}"] = reference


def must_run(body: Body, reference: str) -> None:
    name = nodes.name_in(reference)
    label = f"mirrorflow_effect_{len(body.function.control_ret)}"
    body.function.signature.control_output.append(label)
    body.function.control_ret[label] = name


def without_results(body: Body) -> Body:
    """A copy that still computes them, so it fails where the original does."""
    own = body.copy()
    sources = {*map(nodes.name_in, own.results)} & own.nodes.keys()
    for name in sorted(sources - {*own.function.control_ret.values()}):
        must_run(own, name)
    set_results(own, [])
    return own


def add_effect(body: Body, op: str, inputs: Sequence[str], **attributes: Any) -> str:
    """Adds an op that has no output, and returns a reference by which to wait for it."""
    name = f"mirrorflow/{op}_{len(body.nodes)}"
    body.nodes[name] = body.function.node_def.add(name=name, op=op, input=inputs)
    nodes.set_attributes(body.nodes[name], **attributes)
    return f"^{name}"


def redirect(body: Body, new: Mapping[str, str]) -> None:
    """Whatever takes one of these references takes its value in `new` instead."""
    for node in body.nodes.values():
        if any(reference in new for reference in node.input):
            node.input[:] = [new.get(reference, reference) for reference in node.input]
    for name, reference in [*body.function.ret.items()]:
        body.function.ret[name] = new.get(reference, reference)


def replace_input(node: Node, old: str, new: str) -> None:
    node.input[:] = [new if reference == old else reference for reference in node.input]


def copy_to(body: Body, reference: str, device: str) -> str:
    """Repeats, on `device`, the ops that make a value from no argument. Returns the new value."""
    suffix = f"/mirrorflow_copy_{len(body.nodes)}"

    def renamed(one: str) -> str:
        name, colon, output = one.partition(":")
        return name + suffix + colon + output

    for node in [*body.upstream([reference])]:
        own = body.nodes[node.name + suffix] = body.function.node_def.add()
        own.CopyFrom(node)
        own.name, own.device, own.input[:] = node.name + suffix, device, [*map(renamed, node.input)]
        own.attr.pop("_class", None)
    return renamed(reference)


def blank(node: Node) -> None:
    """The node does nothing any more, and keeps its place in the order of effects."""
    node.input[:] = [reference for reference in node.input if reference.startswith("^")]
    node.op = "NoOp"
    node.attr.clear()
    node.ClearField("experimental_type")


def inline(body: Body, call: Node, callee: Function) -> None:
    inner = Body(callee)
    given = dict(zip((arg.name for arg in inner.arguments), nodes.data_inputs(call), strict=True))
    waits = [reference for reference in call.input if reference.startswith("^")]
    prefix = call.name + _INLINED
    handles = {arg.name for arg in inner.arguments if arg.type == tf.resource.as_datatype_enum}

    def renamed(reference: str) -> str:
        if not reference.startswith("^"):
            return given.get(reference, prefix + reference)
        return "^" + nodes.name_in(renamed(reference[1:]))

    for node in callee.node_def:
        own = body.nodes[prefix + node.name] = body.function.node_def.add()
        own.CopyFrom(node)
        own.name, own.device = prefix + node.name, node.device or call.device
        own.input[:] = [*map(renamed, node.input), *waits]
        own.attr.pop("_class", None)
        for name in colocated_with(node):
            if name in handles or name in inner.nodes:
                own.attr["_class"].list.s.append(f"loc:@{nodes.name_in(renamed(name))}".encode())
        if not own.experimental_debug_info.original_func_names:  # For the line in an error.
            own.experimental_debug_info.original_node_names[:] = [node.name]
            own.experimental_debug_info.original_func_names[:] = [callee.signature.name]
    redirect(body, {f"{call.name}:output:{i}": renamed(one) for i, one in enumerate(inner.results)})
    blank(call)
    call.input.extend(f"^{prefix}{name}" for name in sorted(callee.control_ret.values()))


def add_scratch_copy(
    body: Body, handle: str, dtype: tf.DType, shape: tf.TensorShape
) -> tuple[str, str]:
    """A variable's ops act on a copy, which each run makes. Returns that, and its start value."""
    copied = body.add("VarHandleOp", dtype=dtype, shape=shape, shared_name=context.anonymous_name())
    filled = body.add("Identity", [copied], T=tf.resource)
    redirect(body, {handle: filled})
    start = body.add("ReadVariableOp", [handle], dtype=dtype)
    assigned = add_effect(body, "AssignVariableOp", [copied, start], dtype=dtype)
    body.nodes[nodes.name_in(filled)].input.append(assigned)
    return filled, start
