"""Puts one node in the place of each group that XLA is to compile."""

import collections
from collections.abc import Sequence

from mirrorflow.partition.graph.nodes import Graph, Node, Value
from mirrorflow.partition.ordering.rounds import Round
from mirrorflow.partition.planning.plan import Plan


def joined(
    plan: Plan, graph: Graph, steps: Sequence[Node | Round | tuple[Node, ...]]
) -> list[Node | Round]:
    """A group is a tuple. Its members go into `plan.stretches`."""
    users: dict[Value, set[Node | None]] = collections.defaultdict(set)
    sent = {one.value for step in steps if isinstance(step, list) for one in step}
    for user, value, _ in plan.uses_in(graph):
        users[value].add(user)
    result: list[Node | Round] = []
    unused: set[Node] = set()
    for step in steps:
        if not isinstance(step, tuple):
            result.append(step)
            continue
        members = set(step)
        reads = [read for read in _read_again(step) if read.outputs[0] not in sent]
        unused.update(read for read in reads if users[read.outputs[0]] <= members)
        nodes = [*reads, *step]
        made = {value for node in nodes for value in node.outputs}
        inputs = {value: None for node in nodes for value in node.inputs if value not in made}
        outputs = [value for node in step for value in node.outputs if users[value] - members]
        stretch = Node("Stretch", "compiled", {}, [*inputs], outputs)
        stretch.waits = [*{one: None for node in nodes for one in node.waits if one not in members}]
        plan.stretches[stretch] = nodes
        result.append(stretch)
    unused -= {one for node in graph.nodes for one in node.waits}
    return [step for step in result if isinstance(step, list) or step not in unused]


def _read_again(members: Sequence[Node]) -> list[Node]:
    """The value of an earlier read would keep the buffer that XLA wants to write to."""
    used = {value.node for node in members for value in node.inputs} - {*members}
    return [
        read
        for write in members
        for read in write.after
        if read.op == "ReadVariableOp" and read in used and read.inputs[0] in write.written()
    ]
