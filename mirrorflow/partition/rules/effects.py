"""Where ops with state or effects run: on each replica, in each process, or once."""

from mirrorflow._tf.python_ops import PYTHON_OPS
from mirrorflow.partition.graph.nodes import READS, Node
from mirrorflow.partition.layouts import AS_IT_IS, ON_FIRST, REPLICATED, Layout, Owned
from mirrorflow.partition.rules.base import Choice


def of_access(node: Node) -> Choice | None:
    """For the read or the write of a whole variable."""
    storage = node.inputs[0].storage if node.inputs else None
    if storage is None or node.op not in ("ReadVariableOp", "AssignVariableOp"):
        return None
    layout: Layout = storage.read_as if node.outputs else storage.written_as
    return Choice(
        (REPLICATED, layout)[: len(node.inputs)],
        (layout,) * len(node.outputs),
        owner=layout.replica if isinstance(layout, Owned) else None,
        once_per_process=storage.is_shared,
    )


def on_whole_inputs(node: Node) -> Choice:
    if node.op == "Assert":  # Its other inputs are only for the message.
        return Choice((REPLICATED, *[AS_IT_IS] * (len(node.inputs) - 1)), ())
    stores = [value.storage for value in node.inputs if value.storage]
    if node.is_pure or node.op in READS or node.op.startswith("Cudnn"):
        return Choice.whole(node)
    if stores:
        return Choice.whole(node, once_per_process=stores[0].is_shared)
    is_local = any(value.is_handle or value.is_container for value in node.outputs)
    changes_resource = node.written() and not node.outputs and "Summary" not in node.op
    if node.op not in PYTHON_OPS and (is_local or changes_resource):
        return Choice.whole(node, once_per_process=True)
    return Choice.whole(node, ON_FIRST, owner=ON_FIRST.replica)
