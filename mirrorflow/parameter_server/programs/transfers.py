"""Edits a step so that its worker and the servers call each other less often.

The runtime makes one call for each tensor that goes from one task to another, and one for each op
that waits for another task's. A call takes as much processor time as copying a megabyte.
"""

import collections
import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping

import tensorflow as tf

from mirrorflow._tf import dataset_nodes as nodes
from mirrorflow._tf import function_edits as edits
from mirrorflow._tf import op_graphs
from mirrorflow._tf.dataset_nodes import Body, Function, Node
from mirrorflow.parameter_server.programs import packs

#: In bytes. A larger tensor travels alone, which saves its copies.
LARGEST_PACKED = 512 << 10
_LARGEST_PACK = 4 << 20
#: The most ops that a task repeats in order to have a constant of its own.
_LONGEST_CONSTANT = 8
#: In bytes. A larger constant is data, which a copy would add to the function.
_LARGEST_NODE = 4096
#: The runtime puts these where their input is.
_OF_SHAPE = {"Shape", "Size", "Rank"}
#: Their outputs may never come, and a pack would wait for all.
_RAW_CONTROL_FLOW = {"Switch", "RefSwitch", "Enter", "RefEnter"}

#: The traced tensor that a reference stands for, if there is one.
Traced = Callable[[str], tf.Tensor | None]


@dataclasses.dataclass(eq=False)
class _Transfer:
    reference: str
    tensor: tf.Tensor
    size: int
    users: list[Node] = dataclasses.field(default_factory=list)


def economize(
    body: Body, library: Mapping[str, Function], servers: Mapping[str, str], traced: Traced
) -> bool:
    """`servers` has the device of each argument that lies on one. Returns whether calls are saved.

    Where an op runs is a forecast, on which only the speed depends.
    """
    if not servers or edits.is_compiled(body.function):
        return False
    while calls := [one for one in body.nodes.values() if _is_open_call(one, library, servers)]:
        for call in calls:
            edits.inline(body, call, library[call.attr["f"].func.name])
    if any(node.op in _RAW_CONTROL_FLOW for node in body.nodes.values()):
        return False
    saved = _drop_last_waits(body, _places(body, servers))
    saved += _copy_constants(body, _places(body, servers))
    for (source, target), group in [*_groups(body, _places(body, servers), traced)]:
        tensors = {one.reference: one.tensor for one in group}
        arrived = packs.send(body, tensors, source, target)
        for one in group:
            for user in one.users:
                edits.replace_input(user, one.reference, arrived[one.reference])
        saved += len(group) - 1
    return saved > 0


def _is_open_call(node: Node, library: Mapping[str, Function], servers: Mapping[str, str]) -> bool:
    """Whether it uses a server, and the runtime would inline it anyway."""
    if node.op not in edits.CALLS or not any(one in servers for one in node.input):
        return False
    return not (edits.is_compiled(node) or edits.is_compiled(library[node.attr["f"].func.name]))


def _places(body: Body, servers: Mapping[str, str]) -> dict[str, str]:
    """The server's device for each node or argument on one. All others are on the worker."""
    found = dict(servers)
    known = {_task(device): device for device in servers.values()}
    order = body.in_order()
    for node in order:
        handles = [servers[one] for one in node.input if one in servers]
        if handles and not nodes.callees(node):
            found[node.name] = handles[0]
        elif node.device and (device := known.get(_task(node.device))):
            found[node.name] = device
    for node in order:
        beside = edits.colocated_with(node)
        if node.op in _OF_SHAPE and not node.device:
            beside.append(nodes.name_in(node.input[0]))
        if devices := [found[name] for name in beside if name in found]:
            found.setdefault(node.name, devices[0])
    return found


def _task(device: str) -> tuple[str | None, int | None]:
    spec = tf.DeviceSpec.from_string(device)
    return spec.job, spec.task


def _is_pure(node: Node) -> bool:
    return not (op_graphs.is_stateful(node.op) or nodes.callees(node))


def _drop_last_waits(body: Body, places: Mapping[str, str]) -> int:
    """Tracing has the results wait for all writes, but a call ends only after those anyway."""
    before_an_effect: set[str] = set()
    required, dropped = {*body.function.control_ret.values()}, set()
    for node in reversed(body.in_order()):
        if node.name in before_an_effect or node.name in places or not _is_pure(node):
            before_an_effect.update(map(nodes.name_in, node.input))
        elif node.op in ("Identity", "NoOp"):
            for wait in [one for one in node.input if one[0] == "^" and one[1:] in places]:
                node.input.remove(wait)
                dropped.add(wait[1:])
    for name in sorted(dropped & body.nodes.keys() - required):
        edits.must_run(body, name)
    return len(dropped)


def _copy_constants(body: Body, places: Mapping[str, str]) -> int:
    """Such as the 1 that is added to a counter."""
    lengths: dict[str, int] = {}
    copies: dict[tuple[str, str], str] = {}
    for node in body.in_order():
        sources = [*map(nodes.name_in, node.input)]
        length = 1 + sum(lengths.get(name, _LONGEST_CONSTANT) for name in sources)
        if length <= _LONGEST_CONSTANT and _is_pure(node) and node.ByteSize() <= _LARGEST_NODE:
            lengths[node.name] = length
        if (device := places.get(node.name)) is None:
            continue
        for reference in nodes.data_inputs(node):
            name = nodes.name_in(reference)
            if name in lengths and places.get(name) != device:
                if (reference, device) not in copies:
                    copies[reference, device] = edits.copy_to(body, reference, device)
                edits.replace_input(node, reference, copies[reference, device])
    return len(copies)


def _groups(
    body: Body, places: Mapping[str, str], traced: Traced
) -> Iterator[tuple[tuple[str, str], list[_Transfer]]]:
    """Transfers that can go as one, with the devices between which they go.

    A node's round is the most transfers on a path to it. All of a group are made by one round
    and used after it, so no pack waits for itself, and none adds a round.
    """
    order, rounds = body.in_order(), dict[str, int]()
    rows = _most_rows(body, order, traced)
    routes: dict[tuple[str, str], dict[str, _Transfer]] = collections.defaultdict(dict)
    for node in order:
        target, rounds[node.name] = places.get(node.name, packs.WORKER), 0
        for reference in dict.fromkeys(node.input):
            if (name := nodes.name_in(reference)) not in body.nodes:
                continue
            source = places.get(name, packs.WORKER)
            rounds[node.name] = max(rounds[node.name], rounds[name] + (source != target))
            tensor = traced(reference) if source != target and reference[0] != "^" else None
            if tensor is not None and (size := packs.size_of(tensor, rows)) <= LARGEST_PACKED:
                transfer = _Transfer(reference, tensor, int(size))
                routes[source, target].setdefault(reference, transfer).users.append(node)

    def due(transfer: _Transfer) -> int:
        return min(rounds[user.name] for user in transfer.users)

    for route, transfers in routes.items():
        waiting = sorted(transfers.values(), key=due)
        while waiting:
            limit, room, group, later = due(waiting[0]), _LARGEST_PACK, [], []
            for one in waiting:
                if rounds[nodes.name_in(one.reference)] < limit and one.size <= room:
                    group.append(one)
                    room -= one.size
                else:
                    later.append(one)
            waiting = later
            if len(group) > 1:
                yield route, group


def _most_rows(body: Body, order: list[Node], traced: Traced) -> float:
    """A guess for tensors of unknown length: a lookup has no more rows than the step has ids."""
    inputs = [arg.name for arg in body.arguments]
    made: list[str] = []
    for node in order:
        (inputs if node.op.startswith("Iterator") else made).extend(edits.outputs(node))
    found = {name: one for name in [*inputs, *made] if (one := traced(name)) is not None}
    given = [found[name] for name in inputs if name in found and found[name].dtype != tf.resource]
    if not all(one.shape.is_fully_defined() for one in given):
        return math.inf
    sizes = (one.shape.num_elements() for one in found.values() if one.dtype.is_integer)
    return max(filter(None, sizes), default=math.inf)
