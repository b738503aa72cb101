"""Edits a dataset's graph so that one pipeline reads only its share of the files."""

import tensorflow as tf

from mirrorflow._tf import dataset_nodes as nodes
from mirrorflow._tf.dataset_builder import Builder
from mirrorflow._tf.dataset_graph import DatasetGraph, parse_constant
from mirrorflow._tf.dataset_nodes import Node
from mirrorflow.data.sharding import fixed_order, random_sites
from mirrorflow.data.sharding.pipeline import Pipeline

_READERS = frozenset({"TFRecord", "TextLine", "FixedLengthRecord", "CSV"})
#: Steps that yield the same examples from all shares together as from the whole.
_DIVISIBLE = (random_sites.MAPS | random_sites.FLAT_MAPS | random_sites.BATCHES) | {
    "AssertCardinality",
    "Cache",
    "Filter",
    "GroupByWindow",
    "IgnoreErrors",
    "MaxIntraOpParallelism",
    "Options",
    "ParallelFilter",
    "ParseExample",
    "Prefetch",
    "PrivateThreadPool",
    "Rebatch",
    "Repeat",
    "Shuffle",
    "ShuffleAndRepeat",
    "Unbatch",
}


class IndivisibleError(Exception):
    """The files cannot be shared out. The message is a clause that says why."""


def share_files(
    graph: DatasetGraph, pipeline: Pipeline, *, repeatable: bool
) -> fixed_order.Outcome:
    """Makes `graph` read the pipeline's share, or raises `IndivisibleError`."""
    body, index, count = graph.body, pipeline.index, pipeline.count
    *later, reader = _path_to_reader(graph)
    names = reader.input[0]
    outcome = fixed_order.pin(graph, names, pipeline, to_the_end=repeatable)
    if outcome.may_disagree:
        raise IndivisibleError("the order of its files cannot be repeated")

    if nodes.kind(reader) in _READERS:
        with tf.init_scope():
            tensor = graph.held[names] if names in graph.held else parse_constant(body.nodes[names])
            files = tf.reshape(tensor, [-1]).numpy()
        _require_files(len(files), count)
        reader.input[0] = body.constant(files[index::count], tf.string)
    else:
        types = _element_types(graph, reader)
        _require_files(_count_files(graph, reader.input[0], types, count), count)
        reader.input[0] = body.add(
            "ShardDataset",
            [reader.input[0], body.constant(count), body.constant(index)],
            output_types=types,
            output_shapes=[tf.TensorShape(None)] * len(types),
        )
    for node in later:
        fixed_order.renew_cache(body, node)
        if nodes.kind(node) == "AssertCardinality":
            nodes.change_op(node, "Identity", node.input[:1], T=tf.variant)
    for node in body.upstream([names]):
        # The dataset's options would otherwise decide.
        if "deterministic" in node.attr:
            node.attr["deterministic"].s = b"true"
    return outcome


def _path_to_reader(graph: DatasetGraph) -> list[Node]:
    """The steps from the last one back to the one that opens the files."""
    body = graph.body
    if not any(_reads_files(graph, node) for node in body.in_order()):
        raise IndivisibleError("it reads no TFRecord, text, CSV or fixed-length files")
    path = [body.nodes[nodes.name_in(graph.result)]]
    while True:
        node, kind = path[-1], nodes.kind(path[-1])
        if kind in random_sites.FLAT_MAPS | _READERS and _reads_files(graph, node):
            return path
        if len(nodes.dataset_inputs(node)) > 1:
            raise IndivisibleError(f"it combines several inputs ({node.op})")
        if fixed_order.is_stored(body, node):
            raise IndivisibleError("it stores its elements in a file, where the shares would clash")
        if kind not in _DIVISIBLE:
            raise IndivisibleError(f"its {node.op} would give other examples on a share")
        path.append(body.nodes[nodes.name_in(node.input[0])])


def _reads_files(graph: DatasetGraph, node: Node) -> bool:
    functions = nodes.reachable([node], graph.library).values()
    inner = (other for function in functions for other in function.node_def)
    return any(nodes.kind(other) in _READERS for other in (node, *inner))


def _element_types(graph: DatasetGraph, reader: Node) -> list[tf.DType]:
    arguments = graph.library[reader.attr["f"].func.name].signature.input_arg
    width = len(arguments) - len(nodes.slots(reader)["other_arguments"])
    return [tf.as_dtype(arg.type) for arg in arguments[:width]]


def _count_files(graph: DatasetGraph, names: str, types: list[tf.DType], enough: int) -> int:
    """How many names there are before any repetition, counted up to `enough`."""
    graph = graph.copy()
    for node in list(graph.body.upstream([names])):
        if nodes.kind(node) in ("Repeat", "ShuffleAndRepeat"):
            nodes.set_input(node, "count", graph.body.constant(1))
        fixed_order.renew_cache(graph.body, node)
    builder = Builder(graph, names, tuple(tf.TensorSpec(None, dtype) for dtype in types))
    with tf.init_scope():
        dataset = builder.build(0)
        known = int(dataset.cardinality())
        return known if known >= 0 else sum(1 for _ in dataset.take(enough))


def _require_files(files: int, count: int) -> None:
    if files < count:
        raise IndivisibleError(f"it has {files} file(s) for {count} input pipelines")
