"""The values, nodes and graphs that all stages work on."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import tensorflow as tf

from mirrorflow._tf import op_graphs
from mirrorflow._tf.op_graphs import Attribute
from mirrorflow._tf.python_ops import PYTHON_OPS
from mirrorflow.partition.sizes import Shape
from mirrorflow.partition.storage import Storage

#: Each element is a size, or None where it is not known.
Content = npt.NDArray[np.object_]

LOOP, IF, CASE = "While", "If", "Case"
#: Runs `Node.inner`, an op on variables, on their values. It also gives the new values.
ON_VALUES = "OnValues"
#: Ops that take a variable's handle and the numbers of some rows, and touch only those.
ON_ROWS = frozenset(
    {"ResourceGather"}
    | {f"ResourceScatter{how}" for how in ("Add", "Sub", "Mul", "Div", "Min", "Max", "Update")}
)
#: Ops on a resource that leave it as it is.
READS = frozenset(
    {
        "ReadVariableOp",
        "ResourceGather",
        "ResourceGatherNd",
        "VariableShape",
        "VarIsInitializedOp",
        "LookupTableFindV2",
        "LookupTableSizeV2",
        "LookupTableExportV2",
    }
)


@dataclasses.dataclass(eq=False, slots=True)
class Value:
    dtype: tf.DType
    #: The static shape that TensorFlow inferred.
    declared: tuple[int | None, ...] | None
    node: "Node | None" = None
    #: For an eager tensor that the function uses.
    captured: tf.Tensor | None = None
    storage: Storage | None = None
    replaced_by: "Value | None" = None
    # `shapes` fills in the rest.
    shape: Shape | None = None
    #: Of a small integer tensor.
    content: Content | None = None
    #: An estimate.
    elements: int = 1

    def current(self) -> "Value":
        value = self
        while value.replaced_by is not None:
            value = value.replaced_by
        return value

    @property
    def bytes(self) -> int:
        return int(self.elements * self.dtype.size)

    @property
    def is_handle(self) -> bool:
        return self.dtype is tf.resource

    @property
    def is_container(self) -> bool:
        """A list or an Optional, whose `shape` and layout are those of its elements."""
        return self.dtype is tf.variant

    def numbers(self) -> list[int] | None:
        """The flat content, if all of it is plain numbers."""
        flat = None if self.content is None else [*self.content.flat]
        return flat if flat is not None and all(isinstance(n, int) for n in flat) else None

    def literal(self) -> Any:
        """The array of a constant, or else None."""
        if self.node is None or self.node.op != "Const":
            return None
        return tf.make_ndarray(self.node.attributes["value"].tensor)


@dataclasses.dataclass(eq=False, slots=True)
class Node:
    op: str
    name: str
    attributes: Mapping[str, Attribute]
    #: For control flow: the predicate or the loop's first values, then what its bodies use.
    inputs: list[Value]
    outputs: list[Value] = dataclasses.field(default_factory=list)
    origin: tf.Operation | None = None
    #: A conditional's branches, or a loop's condition and body.
    bodies: list["Graph"] = dataclasses.field(default_factory=list)
    #: Effects that the program makes this node wait for.
    waits: list["Node"] = dataclasses.field(default_factory=list)
    #: Earlier uses of its resources.
    after: list["Node"] = dataclasses.field(default_factory=list)
    on_host: bool = False
    compiled: bool = False
    inner: "Node | None" = None

    def add_output(self, dtype: tf.DType, declared: Sequence[int | None] | None) -> Value:
        self.outputs.append(Value(dtype, None if declared is None else tuple(declared), self))
        return self.outputs[-1]

    def get(self, name: str, default: Any = None) -> Any:
        """An attribute that is a number, a flag, a string or a list of integers."""
        attribute = self.attributes.get(name)
        if attribute is None:
            return default
        kind = attribute.WhichOneof("value")
        if kind == "list":
            return list(attribute.list.i)
        return attribute.s.decode() if kind == "s" else getattr(attribute, kind)

    @property
    def operands(self) -> int:
        """How many inputs of control flow are its own."""
        return len(self.outputs) if self.op == LOOP else 1

    @property
    def is_random(self) -> bool:
        """Whether its kernel keeps a generator."""
        is_unmarked = self.op in ("FractionalMaxPool", "FractionalAvgPool")
        return is_unmarked or ("seed2" in self.attributes and op_graphs.is_stateful(self.op))

    @property
    def has_effect(self) -> bool:
        """Whether it must run even if nothing uses its results."""
        if self.bodies:
            return any(node.has_effect for body in self.bodies for node in body.nodes)
        if self.op == ON_VALUES or self.op in READS:
            return False
        return op_graphs.is_stateful(self.op) and not self.is_random

    @property
    def is_pure(self) -> bool:
        """Whether its outputs follow from its inputs."""
        if self.op == ON_VALUES:
            return True
        has_state = self.is_random or op_graphs.is_stateful(self.op)
        return not (self.bodies or self.op in PYTHON_OPS or has_state)

    def written(self) -> list[Value]:
        """The handles whose resources it may change."""
        if self.bodies:
            inner = {v for body in self.bodies for node in body.nodes for v in node.written()}
            return [value for value in self.inputs if value in inner]
        return [] if self.op in READS else [value for value in self.inputs if value.is_handle]


@dataclasses.dataclass(eq=False)
class Graph:
    """A body may also use values of the graphs around it."""

    arguments: list[Value]
    nodes: list[Node] = dataclasses.field(default_factory=list)
    results: list[Value] = dataclasses.field(default_factory=list)

    def walk(self) -> Iterator[Node]:
        """All nodes, those of bodies too."""
        for node in self.nodes:
            yield node
            for body in node.bodies:
                yield from body.walk()

    def outer_values(self) -> list[Value]:
        own = {*self.arguments, *(value for node in self.nodes for value in node.outputs)}
        used = itertools.chain(*(node.inputs for node in self.nodes), self.results)
        return [value for value in dict.fromkeys(used) if value not in own]

    def rewrite(self, change: Callable[[Node], Sequence[Node]]) -> None:
        """Puts what `change` returns in each node's place, and follows `Value.replaced_by`."""
        nodes: list[Node] = []
        for node in self.nodes:
            node.inputs = [value.current() for value in node.inputs]
            nodes += change(node)
            if node.bodies:
                link_bodies(node)
        self.nodes = nodes
        self.results = [value.current() for value in self.results]


def link_bodies(node: Node) -> None:
    """Lists what the bodies use as inputs of their node."""
    used = dict.fromkeys(value for body in node.bodies for value in body.outer_values())
    node.inputs[node.operands :] = used


def constant(array: Any, dtype: tf.DType, name: str) -> Node:
    tensor = tf.make_tensor_proto(array, dtype)
    attributes = {"dtype": type_attribute(dtype), "value": Attribute(tensor=tensor)}
    node = Node("Const", name, attributes, [])
    node.add_output(dtype, np.shape(array))
    return node


def type_attribute(dtype: tf.DType) -> Attribute:
    return Attribute(type=dtype.as_datatype_enum)


def broadcast_axes(axes: Value) -> tuple[Value, Value, int] | None:
    """For the axes that a broadcast's gradient sums over: both shapes, and the first axis."""
    offset: Any = 0
    if axes.node is not None and axes.node.op == "AddV2":
        start, axes = axes.node.inputs
        offset = start.literal() if start.declared == () else None
    if axes.node is None or axes.node.op != "BroadcastGradientArgs" or offset is None:
        return None
    own, other = axes.node.inputs[:: 1 if axes.node.outputs[0] is axes else -1]
    return own, other, int(offset)
