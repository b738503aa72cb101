"""Gathers the work between two rounds into as few stretches for XLA as it can."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from mirrorflow.partition.compiling import joining, ops, products, special_values
from mirrorflow.partition.graph.nodes import Node, Value
from mirrorflow.partition.layouts import REPLICATED, Need, Owned, Split
from mirrorflow.partition.ordering.rounds import Round, Schedule
from mirrorflow.partition.planning.plan import Plan

#: With fewer ops to fuse, a call of compiled code costs more than it saves.
_FEWEST_OPS = 24
#: But it is as nothing beside a product with this many multiplications, and XLA's are faster.
_LARGE_PRODUCT = 1 << 26
#: glibc maps a larger block afresh each time, and touching fresh pages is slow.
_LARGEST_BLOCK = 32 << 20
#: A stretch ends after this many bytes of activations. Its scratch space is one block, of about
#: a fifth of that.
_ACTIVATION_BYTES = 4 * _LARGEST_BLOCK
#: Between workers, a stretch ends once it has made this many bytes of gradients, so that they
#: can travel while the next one runs.
_GRADIENT_BYTES = 512 << 10
_LOWERINGS = {**special_values.LOWERINGS, "MatMul": products.narrow_first}


def compile_all(plan: Plan, schedule: Schedule, *, sends_gradients: bool) -> None:
    """Changes both, outside loops and branches."""
    steps = [*_with_label_checks(plan, schedule[plan.graph])]
    rounds = [step for step in steps if isinstance(step, list)] if sends_gradients else []
    gradients = {one.value.node: one.value.bytes for r in rounds for one in r if one.is_gradient}
    # A gradient can then leave before the backward pass goes on.
    steps = _moved_up(steps, {*gradients, *_writes_of_own_pieces(plan)})

    def fullness(node: Node) -> tuple[float, float]:
        return gradients.get(node, 0) / _GRADIENT_BYTES, _scratch(plan, node) / _ACTIVATION_BYTES

    def can_compile(node: Node) -> bool:
        return ops.can_compile(node, plan.choices[node])

    grouped: list[Node | Round | tuple[Node, ...]] = []
    for is_round, run in itertools.groupby(steps, lambda step: isinstance(step, list)):
        if is_round:
            grouped += run
            continue
        # Rounding depends on all that XLA compiles together, and replicas' shares may differ.
        # So what must be the same on all is compiled apart, or not at all.
        whole, own = _whole_first(plan, [step for step in run if isinstance(step, Node)])
        grouped += _grouped(plan, whole, can_compile, lambda _: (0, 0))
        grouped += _grouped(
            plan, own, lambda n: can_compile(n) and not _is_whole(plan, n), fullness
        )
    schedule[plan.graph] = joining.joined(plan, plan.graph, grouped)
    for node in itertools.chain(*plan.stretches.values()):
        lowering = plan.choices[node].lowering or _LOWERINGS.get(node.op)
        plan.choices[node] = dataclasses.replace(plan.choices[node], lowering=lowering)


def _earlier(node: Node) -> set[Node | None]:
    return {*(value.node for value in node.inputs), *node.waits, *node.after}


def _own_elements(value: Value, form: Need) -> float:
    """Of the replica with the largest share."""
    parts = form.shares.parts if isinstance(form, Split) else None
    return value.elements * max(parts) / sum(parts) if parts else value.elements


def _pays(plan: Plan, members: Sequence[Node]) -> bool:
    def multiplications(node: Node) -> float:
        choice = plan.choices[node]
        sizes = map(_own_elements, node.inputs + node.outputs, choice.needs + choice.yields)
        return math.sqrt(math.prod(sizes))

    has_many = sum(node.op not in ops.FREE for node in members) >= _FEWEST_OPS
    sizes = (multiplications(node) for node in members if node.op in ops.PRODUCTS)
    return has_many or any(size >= _LARGE_PRODUCT for size in sizes)


def _scratch(plan: Plan, node: Node) -> float:
    """The bytes of a replica's new activations, without those that are mapped afresh anyway."""
    sizes = (
        _own_elements(value, layout) * value.dtype.size
        for value, layout in zip(node.outputs, plan.choices[node].yields, strict=True)
        if isinstance(layout, Split) and value not in plan.stored
    )
    return 0 if node.op in ops.FREE else sum(size for size in sizes if size < _LARGEST_BLOCK)


def _with_label_checks(plan: Plan, steps: Sequence[Node | Round]) -> Iterator[Node | Round]:
    for step in steps:
        is_loss = isinstance(step, Node) and step.op == ops.SPARSE_LOSS
        if is_loss and isinstance(step, Node) and ops.can_compile(step, plan.choices[step]):
            yield special_values.label_check(plan, step)
        yield step


def _writes_of_own_pieces(plan: Plan) -> Iterator[Node]:
    """XLA can make them in place, if they come right where the slot's piece is computed."""
    layouts = plan.layouts_in(plan.graph)
    for node in plan.graph.nodes:
        need = plan.choices[node].needs[1] if node.op == "AssignVariableOp" else None
        if isinstance(need, Split | Owned) and layouts[node.inputs[1]] == need:
            yield node


def _moved_up(steps: Sequence[Node | Round], urgent: set[Node | None]) -> list[Node | Round]:
    """An urgent node follows the last step that it needs."""
    places, order = dict[Node | None, int](), list(range(len(steps)))
    last_round: dict[Node | None, int] = {}
    for index, step in enumerate(steps):
        if isinstance(step, list):
            last_round.update({user: index for one in step for user in one.users})
            continue
        if step in urgent:
            needed = [places.get(node, -1) for node in _earlier(step)]
            order[index] = max([last_round.get(step, -1), *needed])
        places[step] = order[index]
    return [steps[index] for index in sorted(range(len(steps)), key=order.__getitem__)]


def _is_whole(plan: Plan, node: Node) -> bool:
    choice = plan.choices[node]
    return all(form == REPLICATED for form in choice.yields or choice.needs)


def _whole_first(plan: Plan, nodes: Sequence[Node]) -> tuple[list[Node], list[Node]]:
    whole, rest = [], dict[Node, None]()
    for node in nodes:
        if _is_whole(plan, node) and rest.keys().isdisjoint(_earlier(node)):
            whole.append(node)
        else:
            rest[node] = None
    return whole, [*rest]


def _grouped(
    plan: Plan,
    nodes: Sequence[Node],
    can_compile: Callable[[Node], bool],
    fullness: Callable[[Node], tuple[float, float]],
) -> Iterator[Node | tuple[Node, ...]]:
    """Another op goes before the open stretch, or after it if it needs that.

    `fullness` gives the shares of a stretch's limits that a node uses up.
    """
    members, after, used = dict[Node, None](), dict[Node, None](), np.zeros(2)

    def closed() -> list[Node | tuple[Node, ...]]:
        pays = _pays(plan, [*members])
        steps: list[Node | tuple[Node, ...]] = [tuple(members)] if pays else [*members]
        steps += after
        members.clear()
        after.clear()
        used.fill(0)
        return steps

    for node in nodes:
        earlier = _earlier(node)
        is_late = not after.keys().isdisjoint(earlier)
        only_stores = node.op == "AssignVariableOp" and node.inputs[1].node not in members
        joins = can_compile(node) and not only_stores
        if used.max() >= 1 or (is_late and joins):
            yield from closed()
            is_late = False
        if joins:
            members[node] = None
        elif is_late or not members.keys().isdisjoint(earlier):
            after[node] = None
        else:
            yield node
            continue
        used += fullness(node)
    yield from closed()
