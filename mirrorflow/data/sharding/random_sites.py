"""Finds the random ops and Python calls in a dataset that can decide which rows go where.

Each value carries the set of such ops that it depends on. Those that reach a decision (a
predicate, an index, a count, a file name) matter; the rest are augmentation.
"""

from collections.abc import Iterable, Sequence

from mirrorflow._tf import dataset_nodes as nodes
from mirrorflow._tf.dataset_graph import DatasetGraph
from mirrorflow._tf.dataset_nodes import Body, Node
from mirrorflow._tf.python_ops import PYTHON_OPS

#: An op, as the names of its function and its node.
Site = tuple[str, str]
#: What a tensor depends on, or for a dataset what each of its components does.
Marks = tuple[frozenset[Site], ...]

CALL_OPS = frozenset({"PartitionedCall", "StatefulPartitionedCall"})
MAPS = frozenset({"Map", "ParallelMap", "MapAndBatch"})
FLAT_MAPS = frozenset({"FlatMap", "Interleave", "ParallelInterleave"})
BATCHES = frozenset({"Batch", "ParallelBatch", "PaddedBatch", "MapAndBatch", "DenseToSparseBatch"})

_DECIDING_FUNCTIONS = frozenset({"predicate", "key_func", "window_size_func"})
_DECIDING_INPUTS = {"Gather": 1, "GatherV2": 1, "GatherNd": 1, "ResourceGather": 1, "TopKV2": 0}
_CLEAN: Marks = (frozenset(),)


def deciding_sites(graph: DatasetGraph, result: str) -> set[Site]:
    """The ops, of those that `result` needs, that may differ among pipelines and move rows."""
    flow = _Flow(graph)
    (marks,) = flow.through(graph.body, [], [result])
    # Python that makes whole batches is free to choose their rows.
    return flow.deciding | ((_union([marks]) & flow.python) - flow.batched)


def _union(values: Iterable[Marks]) -> frozenset[Site]:
    return frozenset().union(*(part for marks in values for part in marks))


def _components(marks: Marks, count: int) -> list[Marks]:
    if len(marks) == count:
        return [(part,) for part in marks]
    return [(_union([marks]),)] * count


def _draws(node: Node) -> bool:
    signature = nodes.signature_of(node.op)
    if signature is None or not signature.is_stateful:
        return False
    return node.op == "RngReadAndSkip" or any(attr.name == "seed" for attr in signature.attr)


class _Flow:
    def __init__(self, graph: DatasetGraph) -> None:
        self._library = graph.library
        self.deciding: set[Site] = set()
        self.python: set[Site] = set()
        self.batched: set[Site] = set()

    def through(
        self, body: Body, arguments: Sequence[Marks], results: Sequence[str]
    ) -> list[Marks]:
        """The marks of `results`, given those of the function's arguments."""
        known = {arg.name: [marks] for arg, marks in zip(body.arguments, arguments, strict=True)}

        def marks_of(reference: str) -> Marks:
            outputs = known.get(nodes.name_in(reference), [_CLEAN])
            return outputs[int(reference.rpartition(":")[2]) if len(outputs) > 1 else 0]

        for node in body.upstream(results):
            inputs = [marks_of(reference) for reference in nodes.data_inputs(node)]
            if nodes.is_dataset(node):
                known[node.name] = [self._dataset(node, inputs)]
            elif node.op in CALL_OPS:
                known[node.name] = self._call(node.attr["f"].func.name, inputs) or [_CLEAN]
            else:
                known[node.name] = [self._op(body, node, inputs)]
        return [marks_of(reference) for reference in results]

    def _call(self, name: str, arguments: Sequence[Marks]) -> list[Marks]:
        body = Body(self._library[name])
        if len(arguments) != len(body.arguments):
            arguments = [(_union(arguments),)] * len(body.arguments)
        return self.through(body, arguments, body.results)

    def _op(self, body: Body, node: Node, inputs: list[Marks]) -> Marks:
        site = (body.function.signature.name, node.name)
        marks = _union(inputs)
        if node.op in _DECIDING_INPUTS:
            self.deciding |= _union([inputs[_DECIDING_INPUTS[node.op]]])
        if node.op in PYTHON_OPS:
            self.python.add(site)
            if all(map(body.is_constant, nodes.data_inputs(node))):
                self.deciding.add(site)
        if node.op in PYTHON_OPS or _draws(node):
            marks |= {site}
        for name in [node.op, *(function.name for _, function in nodes.callees(node))]:
            if name in self._library:
                # Twice, since a loop's results are its next arguments.
                for _ in range(2 if node.op.endswith("While") else 1):
                    marks |= _union(self._call(name, [(marks,)]))
        return (marks,)

    def _dataset(self, node: Node, inputs: list[Marks]) -> Marks:
        kind, slots = nodes.kind(node), nodes.slots(node)
        datasets, captured = [], []
        for arg in nodes.signature_of(node.op).input_arg:
            values = [inputs[position] for position in slots[arg.name]]
            if arg.name == "selector_input_dataset":
                self.deciding |= _union(values)
            elif "dataset" in arg.name:
                datasets += values
            elif arg.type_list_attr:
                captured += values
            else:
                self.deciding |= _union(values)
        if kind in ("TensorSlice", "Unbatch", "Unique"):
            self.deciding |= _union(inputs)

        if kind == "Zip":
            marks = tuple(part for dataset in datasets for part in dataset)
        else:
            marks = datasets[0] if len(datasets) == 1 else (_union(inputs),)
        for key, function in nodes.callees(node):
            width = len(self._library[function.name].signature.input_arg) - len(captured)
            results = self._call(function.name, [*_components(marks, width), *captured])
            if key in _DECIDING_FUNCTIONS:
                self.deciding |= _union(results)
            elif kind in MAPS:
                marks = tuple(_union([result]) for result in results)
            elif kind in FLAT_MAPS:
                marks = results[0]
            else:
                marks = (_union([marks, *results]),)
        if kind in BATCHES:
            self.batched |= _union([marks])
        return marks
