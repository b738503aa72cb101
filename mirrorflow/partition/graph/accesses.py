"""Reads each variable once and writes it once, where it can, and orders the accesses.

In between, the variable is a value like any other, which can have any layout.
"""

from collections.abc import Iterable

from mirrorflow._tf.python_ops import PYTHON_OPS
from mirrorflow.partition.graph.nodes import (
    LOOP,
    ON_ROWS,
    ON_VALUES,
    READS,
    Graph,
    Node,
    Value,
    type_attribute,
)
from mirrorflow.partition.layouts import Split

_ARITHMETIC = {"AssignAddVariableOp": "AddV2", "AssignSubVariableOp": "Sub"}
#: They run code that the graph does not show: Python's, or the functions of a dataset.
_OPAQUE = {*PYTHON_OPS, "ReduceDataset", "DatasetToSingleElement"}


def arrange(graph: Graph) -> None:
    scattered = {n.inputs[0] for n in graph.walk() if n.op.startswith("ResourceScatter")}
    _Accesses(scattered, {}).arrange(graph)


class _Accesses:
    """Of one graph, without its bodies."""

    def __init__(self, scattered: set[Value], read_before: dict[Value, Value]) -> None:
        self._scattered, self._read_before = scattered, read_before
        self._made: list[Node] = []
        self._known = dict(read_before)
        self._unwritten: dict[Value, Node] = {}
        #: By handle, or None for all other effects: the last write, and the reads since.
        self._uses: dict[Value | None, tuple[list[Node], list[Node]]] = {}
        self._opaque: list[Node] = []

    def arrange(self, graph: Graph) -> None:
        graph.rewrite(self._change)
        self._made = []
        self._flush([*self._unwritten])
        graph.nodes += self._made

    def _change(self, node: Node) -> list[Node]:
        self._made = []
        variables = [value for value in node.inputs if value.storage]
        if node.bodies:
            read_before = self._read_before | self._invariants(node)
            for body in node.bodies:
                _Accesses(self._scattered, read_before).arrange(body)
            self._as_it_is(node)
        elif variables and node.op == "ReadVariableOp":
            node.outputs[0].replaced_by = self._value(node, variables[0])
        elif variables and node.op == "AssignVariableOp":
            self._assign(node, *node.inputs)
        elif variables and node.op in _ARITHMETIC:
            handle, change = node.inputs
            inputs = [self._value(node, handle), change]
            total = _like(node, _ARITHMETIC[node.op], inputs, T=type_attribute(change.dtype))
            self._made.append(total)
            self._assign(node, handle, total.add_output(change.dtype, inputs[0].declared))
        elif variables and not _is_direct(node):
            self._on_values(node)
        else:
            self._as_it_is(self._as_lookup(node) or node)
        return self._made

    def _invariants(self, node: Node) -> dict[Value, Value]:
        """A sharded weight is read before a loop, or each iteration would gather it."""
        if node.op != LOOP or _may_use_any_variable(node):
            return {}
        uses = [one for body in node.bodies for one in body.walk() if not one.bodies]
        others = {value for one in uses if one.op != "ReadVariableOp" for value in one.inputs}
        weights = [v for v in node.inputs if v.storage and v.storage.is_sharded_weight]
        return {handle: self._value(node, handle) for handle in weights if handle not in others}

    def _as_it_is(self, node: Node) -> None:
        is_opaque = _may_use_any_variable(node)
        if is_opaque:
            self._flush([*self._unwritten])
            node.waits += [w for key, (writes, _) in self._uses.items() if key for w in writes]
            self._known.clear()
        self._flush(node.inputs)
        self._order(node)
        if is_opaque:
            self._opaque = [node]
        for handle in node.written():
            self._known.pop(handle, None)

    def _value(self, reader: Node, handle: Value) -> Value:
        if handle not in self._known:
            assert handle.storage is not None
            variable = handle.storage.variable
            node = _like(reader, "ReadVariableOp", [handle], dtype=type_attribute(variable.dtype))
            node.waits = []
            shape = None if variable.shape.rank is None else variable.shape.as_list()
            self._known[handle] = node.add_output(variable.dtype, shape)
            self._order(node)
        return self._known[handle]

    def _assign(self, writer: Node, handle: Value, value: Value) -> None:
        node = _like(writer, "AssignVariableOp", [handle, value], dtype=type_attribute(value.dtype))
        if handle in self._unwritten:
            node.waits += self._unwritten[handle].waits
        self._known[handle], self._unwritten[handle] = value, node

    def _flush(self, handles: Iterable[Value]) -> None:
        for handle in handles:
            if handle in self._unwritten:
                self._order(self._unwritten.pop(handle))

    def _on_values(self, node: Node) -> None:
        inputs = [self._value(node, value) if value.storage else value for value in node.inputs]
        outer = _like(node, ON_VALUES, inputs)
        outer.inner = node
        self._made.append(outer)
        for output in node.outputs:
            output.replaced_by = outer.add_output(output.dtype, output.declared)
        for handle, old in zip(node.inputs, inputs, strict=True):
            if handle.storage:
                new = outer.add_output(old.dtype, old.declared)
                if node.op not in READS:
                    self._assign(node, handle, new)

    def _as_lookup(self, node: Node) -> Node | None:
        """Each whole read of a variable that takes sparse updates copies it."""
        table = node.inputs[0].node if node.op == "GatherV2" else None
        if table is None or table.op != "ReadVariableOp" or node.get("batch_dims"):
            return None
        handle = table.inputs[0]
        is_current = self._known.get(handle) is node.inputs[0] and handle in self._scattered
        is_direct = _is_direct(table) or _is_cut_by_rows(handle)
        if not (is_current and is_direct and node.inputs[2].literal() == 0):
            return None
        types = {"dtype": node.attributes["Tparams"], "Tindices": node.attributes["Tindices"]}
        lookup = _like(node, "ResourceGather", [handle, node.inputs[1]], **types)
        (output,) = node.outputs
        output.replaced_by = lookup.add_output(output.dtype, output.declared)
        return lookup

    def _order(self, node: Node) -> None:
        written: list[Value | None] = [*node.written()]
        used: list[Value | None] = [value for value in node.inputs if value.is_handle]
        if any(value.storage for value in node.inputs):
            node.waits += self._opaque
        if node.has_effect and (node.bodies or not used):
            written.append(None)
            used.append(None)
        for key in dict.fromkeys(used):
            writes, reads = self._uses.setdefault(key, ([], []))
            node.after += writes + reads * (key in written)
            if key in written:
                self._uses[key] = [node], []
            else:
                reads.append(node)
        self._made.append(node)


def _may_use_any_variable(node: Node) -> bool:
    inner = (one for body in node.bodies for one in body.walk())
    return any(one.op in _OPAQUE for one in (node, *inner))


def _is_direct(node: Node) -> bool:
    """Whether each replica, or each process, can run it on its own handles."""
    if node.op in ON_ROWS and not node.get("batch_dims") and _is_cut_by_rows(node.inputs[0]):
        return True
    stores = [value.storage for value in node.inputs if value.storage]
    return all(one.is_whole and one.is_shared == stores[0].is_shared for one in stores)


def _is_cut_by_rows(handle: Value) -> bool:
    layout = handle.storage.read_as if handle.storage else None
    return isinstance(layout, Split) and layout.axis == 0


def _like(source: Node, op: str, inputs: list[Value], **attributes: object) -> Node:
    node = Node(op, source.name, attributes, inputs, origin=source.origin, waits=[*source.waits])
    node.compiled = source.compiled
    return node
