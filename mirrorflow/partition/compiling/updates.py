"""Hands the update of large variables to XLA, which on CPUs makes it in place and in one pass."""

import collections
import dataclasses
from collections.abc import Sequence

import tensorflow as tf

from mirrorflow.partition.compiling import joining, ops
from mirrorflow.partition.graph.nodes import Graph, Node
from mirrorflow.partition.ordering.rounds import Round, Schedule
from mirrorflow.partition.planning.plan import Plan
from mirrorflow.partition.rules.base import Call, Choice

_ARITHMETIC = """Abs AddN AddV2 Cast Maximum Minimum Mul Neg Pow RealDiv Rsqrt Sign Sqrt Square Sub
    """.split()  # noqa: SIM905
_SPARSE = ("ResourceScatterAdd", "ResourceScatterSub")


def compile_large(plan: Plan, schedule: Schedule, smallest: int) -> None:
    """Changes both, for tensors of at least `smallest` elements."""
    for node, choice in plan.choices.items():
        storage = node.inputs[0].storage if node.op in _SPARSE else None
        is_copy = storage is not None and storage.is_whole and not storage.is_shared
        size = storage.variable.shape.num_elements() if storage is not None and is_copy else 0
        if size and size >= smallest:
            plan.choices[node] = dataclasses.replace(choice, lowering=_sparse)
    for graph, steps in schedule.items():
        members = _last_work(plan, graph, steps, smallest)
        if any(node.op in _ARITHMETIC for node in members):
            fused = set(members)
            others = [step for step in steps if isinstance(step, list) or step not in fused]
            steps[:] = joining.joined(plan, graph, [*others, tuple(members)])


def _last_work(
    plan: Plan, graph: Graph, steps: Sequence[Node | Round], smallest: int
) -> list[Node]:
    """The writes after the last round, and the arithmetic that nothing else uses."""
    layouts, members = plan.layouts_in(graph), dict[Node, None]()
    users: dict[Node | None, list[Node | None]] = collections.defaultdict(list)
    for user, value, need in plan.uses_in(graph):
        users[value.node].append(user if need == layouts[value] else None)
    for node in graph.nodes:
        for earlier in node.after + node.waits:
            users[earlier].append(node)
    for step in reversed(steps):
        if isinstance(step, list):
            break
        if step in plan.stretches:
            continue
        if _can_fuse(step, plan.choices[step], smallest) and all(u in members for u in users[step]):
            members[step] = None
    return [*members][::-1]


def _can_fuse(node: Node, choice: Choice, smallest: int) -> bool:
    if not (node.op in _ARITHMETIC or ops.is_plain_access(node)):
        return False
    value = (node.outputs or node.inputs)[-1]
    return (
        bool(value.shape)
        and ops.is_static(value)
        and value.dtype.is_floating
        and value.elements >= smallest
        and choice.owner is None
    )


def _sparse(call: Call) -> list[tf.Tensor]:
    """Only a function of its own lets XLA update the variable in place."""
    handle, indices, rows = call.inputs
    if not indices.shape.is_fully_defined():
        if indices.shape.rank != 1 or not rows.shape.rank:
            with tf.control_dependencies([call.make()]):
                return [tf.constant(0)]
        # XLA compiles anew for each size, so zeros fill it up to a power of two.
        count, sizes = tf.size(indices), tf.constant([1 << bits for bits in range(31)])
        missing = sizes[tf.searchsorted(sizes, [count])[0]] - count
        indices, rows = (
            tf.pad(part, [[0, missing]] + [[0, 0]] * (part.shape.rank - 1))
            for part in (indices, rows)
        )

    @tf.function(jit_compile=True, autograph=False)
    def update(indices: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
        call.make([handle, indices, rows])
        return tf.constant(0)

    return [update(indices, rows)]
