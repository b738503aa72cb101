"""Makes the ops of this process's replicas, each on its own copies of the variables."""

import contextlib
import copy
import functools
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from mirrorflow._tf import op_graphs
from mirrorflow._tf.variables import scratch_variable
from mirrorflow.core import devices
from mirrorflow.partition.emitting import forms
from mirrorflow.partition.emitting.control_flow import ControlFlow
from mirrorflow.partition.emitting.job import Job
from mirrorflow.partition.emitting.transfers import Held
from mirrorflow.partition.graph.nodes import LOOP, ON_VALUES, Graph, Node, Value
from mirrorflow.partition.layouts import (
    AS_IT_IS,
    REPLICATED,
    LocalSizes,
    Need,
    Owned,
    Partial,
    Split,
    SplitOrBroadcast,
)
from mirrorflow.partition.ordering.rounds import Round, Schedule, Transfer
from mirrorflow.partition.planning.plan import Plan
from mirrorflow.partition.rules.base import Call
from mirrorflow.partition.storage import Exchange


def step(
    plan: Plan, steps: Schedule, exchange: Exchange, arguments: Sequence[Held], rows: tf.Tensor
) -> list[tf.Tensor]:
    """Inside a `tf.function`: the whole results. `rows` has each replica's part of the batch."""
    graph, job = plan.graph, Job(plan, steps, exchange, rows)
    inputs = dict(zip(graph.arguments, arguments, strict=True))
    scope = _Scope(job, graph, range(len(exchange.replicas)), inputs)
    scope.run()
    return [scope.form(value, REPLICATED, 0) for value in graph.results]


class _Scope:
    """One graph or body, on the replicas `group` of this process."""

    def __init__(
        self, job: Job, graph: Graph, group: Sequence[int], inputs: dict[Value, Held]
    ) -> None:
        self._job, self._graph, self._group = job, graph, group
        self._replicas = job.exchange.replicas
        self._layouts = job.plan.layouts_in(graph)
        self._forms: dict[tuple[Value, Need], Held] = {
            (value, self._layouts[value]): held for value, held in inputs.items()
        }
        self._ops: dict[Node, dict[int, tf.Operation]] = {}
        self._templates: dict[Node, op_graphs.Template] = {}
        #: The last round, and what came with it.
        self._gate: list[tf.Operation] = []
        self._gated: set[Value] = set()
        self._received: dict[Transfer, Held] = {}
        self._ends: dict[Node | Transfer, list[tf.Operation]] = {}
        #: Whether this is the inside of a stretch, whose call waits in its nodes' place.
        self._is_compiled = False

    def run(self) -> None:
        steps = self._job.steps[self._graph]
        last = next((step for step in reversed(steps) if isinstance(step, list)), None)
        for step in steps:
            if isinstance(step, list):
                self._round(step, is_last=step is last)
            elif step in self._job.plan.stretches:
                self._stretch(step)
            elif step.bodies:
                self._control_flow(step)
            elif step.op != "Const":
                self._node(step)

    def form(self, value: Value, need: Need, local: int) -> tf.Tensor:
        if need is AS_IT_IS:
            need = REPLICATED if isinstance(self._layouts[value], Owned) else self._layouts[value]
        held = self._forms.setdefault((value, need), {})
        if local not in held and need == REPLICATED:
            held[local] = self._from_outside(value, local)
        elif local not in held:
            with tf.device(self._job.exchange.devices[local]):
                held[local] = self._from_whole(value, need, local)
        return held[local]

    def _from_outside(self, value: Value, local: int) -> tf.Tensor:
        if value.captured is not None:
            return value.storage.handle(local) if value.storage else value.captured
        node, device = value.node, self._job.exchange.devices[local]
        assert node is not None and node.op == "Const"
        return self._template(node).add(self._name(node, local), [], device).outputs[0]

    def _from_whole(self, value: Value, need: Need, local: int) -> tf.Tensor:
        portion = functools.partial(self._job.portion, local=local)
        whole = functools.partial(self.form, value, REPLICATED, local)
        if isinstance(need, LocalSizes):
            return forms.local_sizes(value, whole, need, portion)
        if isinstance(need, SplitOrBroadcast):
            return forms.share_of(whole(), need.split, portion(need.split.shares), broadcasts=True)
        if isinstance(need, Split):
            share = forms.share_of(whole(), need, portion(need.shares))
            share.set_shape(forms.static_shape(value, need, self._replicas[local]))
            return share
        is_zero = isinstance(need, Partial) and self._replicas[local]
        return tf.zeros_like(whole()) if is_zero else whole()

    def _name(self, node: Node, local: int) -> str:
        return f"replica_{self._replicas[local]}/{node.name}"

    def _holders(self, layout: Need, group: Sequence[int]) -> list[int]:
        is_owned = isinstance(layout, Owned)
        return [i for i in group if not is_owned or Owned(self._replicas[i]) == layout]

    def _round(self, transfers: Round, *, is_last: bool) -> None:
        results = self._job.transfers.run(transfers, [*map(self._to_send, transfers)])
        for one, held in zip(transfers, results, strict=True):
            self._forms[one.value, one.target] = self._received[one] = held
        if is_last and self._job.delays_writes:
            self._gate = [tf.group([tensor for held in results for tensor in held.values()])]
            self._gated = {one.value for one in transfers}

    def _to_send(self, transfer: Transfer) -> Held:
        held = self._held(transfer.value, transfer.source, self._group)
        if not transfer.after:
            return held
        with tf.control_dependencies([op for one in transfer.after for op in self._end_of(one)]):
            return self._identities(held)

    def _end_of(self, work: Node | Transfer) -> list[tf.Operation]:
        """TensorFlow fuses no op that another waits for, so copies of the results stand in."""
        if work not in self._ends:
            if isinstance(work, Transfer):
                results, effects = [self._received[work]], []
            else:
                keys = [(value, self._layouts[value]) for value in work.outputs]
                results = [self._forms[key] for key in keys if work.op != "Const"]
                effects = [*self._ops.get(work, {}).values()]
            copies = [tensor for held in results for tensor in self._identities(held).values()]
            self._ends[work] = effects + [tensor.op for tensor in copies]
        return self._ends[work]

    def _identities(self, held: Held) -> Held:
        copies = {}
        for local, tensor in held.items():
            with tf.device(self._job.exchange.devices[local]):
                copies[local] = tf.identity(tensor)
        return copies

    def _held(self, value: Value, need: Need, group: Sequence[int]) -> Held:
        return {local: self.form(value, need, local) for local in self._holders(need, group)}

    def _awaited(self, node: Node, group: Sequence[int]) -> list[tf.Operation]:
        ops: list[tf.Operation] = []
        if self._is_compiled:
            return ops
        for made in (self._ops[effect] for effect in node.waits):
            ops += [made[local] for local in group if local in made] or made.values()
        ops += [op for one in self._job.plan.awaited.get(node, ()) for op in self._end_of(one)]
        is_gated = self._gate and (node.written() or not self._gated.isdisjoint(node.inputs))
        return ops + self._gate if is_gated else ops

    def _node(self, node: Node) -> None:
        choice, group = self._job.plan.choices[node], self._group
        if choice.owner is not None:
            group = self._holders(Owned(choice.owner), group)
        self._ops[node] = {}
        keys = zip(node.outputs, choice.yields, strict=True)
        results = [self._forms.setdefault(key, {}) for key in keys]
        for local in group[:1] if choice.once_per_process else group:
            for held, output in zip(results, self._on_replica(node, local), strict=True):
                held.update(dict.fromkeys(group if choice.once_per_process else [local], output))

    def _stretch(self, stretch: Node) -> None:
        choices, members = self._job.plan.choices, self._job.plan.stretches[stretch]
        self._ops.update({node: {} for node in members})
        for local in self._group:
            nodes = [n for n in members if choices[n].owner in (None, self._replicas[local])]
            if not nodes:
                continue
            inner = self._inside(stretch, nodes, local)
            own, wanted = set(nodes), stretch.outputs
            keys = [(value, self._layouts[value]) for value in wanted if value.node in own]
            function = functools.partial(inner._made_of, nodes, keys, local)
            device, awaited = self._job.exchange.devices[local], self._awaited(stretch, [local])
            with tf.device(device), tf.control_dependencies(awaited):
                signal, *results = tf.function(function, jit_compile=True, autograph=False)()
            for key, result in zip(keys, results, strict=True):
                self._forms.setdefault(key, {})[local] = result
            for node in (node for node in nodes if node.has_effect):
                self._ops[node][local] = signal.op

    def _inside(self, stretch: Node, nodes: Sequence[Node], local: int) -> "_Scope":
        """It makes its own constants, and its own parts of whole values, for XLA to fuse."""
        inner, given = copy.copy(self), {v for v in stretch.inputs if not _is_everywhere(v)}
        inner._forms, inner._ops, inner._templates = {}, {}, {}
        inner._group, inner._is_compiled = [local], True
        for node in nodes:
            for value, need in zip(node.inputs, self._job.plan.choices[node].needs, strict=True):
                if value in given:
                    form = need if local in self._forms.get((value, need), ()) else REPLICATED
                    tensor = self.form(value, form, local)
                    if form == self._layouts[value] or form == REPLICATED:
                        # Shapes that Python code has set, as after a lookup, are only in the plan.
                        tensor.set_shape(forms.static_shape(value, form, self._replicas[local]))
                    inner._forms[value, form] = {local: tensor}
        return inner

    def _made_of(
        self, nodes: Sequence[Node], keys: Sequence[tuple[Value, Need]], local: int
    ) -> list[tf.Tensor]:
        for node in nodes:
            self._node(node)
        return [tf.constant(0), *(self.form(*key, local) for key in keys)]

    def _on_replica(self, node: Node, local: int) -> Sequence[tf.Tensor]:
        needs = self._job.plan.choices[node].needs
        inputs = [self.form(*use, local) for use in zip(node.inputs, needs, strict=True)]
        try:
            return self._made(node, local, inputs)
        except (ValueError, tf.errors.InvalidArgumentError):
            if self._graph is self._job.plan.graph:
                raise
        # Inlining has revealed shapes for which this branch is never taken.
        with tf.device(self._job.exchange.devices[local]):
            hidden = [tf.compat.v1.placeholder_with_default(tensor, None) for tensor in inputs]
        return self._made(node, local, hidden)

    def _made(self, node: Node, local: int, inputs: list[tf.Tensor]) -> Sequence[tf.Tensor]:
        choice, device = self._job.plan.choices[node], self._job.exchange.devices[local]
        device = devices.host_of(device) if node.on_host and "GPU" in device else device
        name, awaited = self._name(node, local), self._awaited(node, [local])
        if choice.lowering is not None or node.op == ON_VALUES:
            layouts = [self._layouts[value] for value in node.inputs]
            portion = functools.partial(self._job.portion, local=local)
            marks = (
                op_graphs.compiling(device)
                if node.compiled and node.outputs
                else contextlib.nullcontext()
            )
            with tf.device(device), tf.control_dependencies(awaited), marks:
                made = (choice.lowering or _on_values)(Call(node, name, inputs, layouts, portion))
            if node.has_effect:
                self._ops[node][local] = made[0].op
            return made[: len(node.outputs)]
        storage = node.inputs[0].storage if node.inputs else None
        is_adapted = storage is not None and storage.read_as != storage.written_as
        if storage is not None and is_adapted and not node.outputs:
            with tf.device(device), tf.control_dependencies(awaited):
                inputs[1] = storage.to_hold(local, inputs[1])
        op = self._template(node).add(name, inputs, device, awaited)
        if node.has_effect:
            self._ops[node][local] = op
        if storage is not None and is_adapted and node.outputs:
            with tf.device(device):
                return [storage.as_read(local, op.outputs[0])]
        return list(op.outputs)

    def _template(self, node: Node) -> op_graphs.Template:
        if node not in self._templates:
            is_compiled = node.compiled and not node.op.endswith(("VariableOp", "Const"))
            template = op_graphs.Template(
                node.op, node.attributes, node.origin, compiled=is_compiled
            )
            self._templates[node] = template
        return self._templates[node]

    def _control_flow(self, node: Node) -> None:
        choice, devices = self._job.plan.choices[node], self._job.exchange.devices
        self._ops[node] = {}
        for group in [self._group] if self._job.is_joint(node) else [[i] for i in self._group]:
            uses = [*zip(node.inputs, choice.needs, strict=True)]
            operands = [self._held(*use, group) for use in uses[: node.operands]]
            outer = {
                value: self._held(value, need, group)
                for value, need in uses[node.operands :]
                if not (need == REPLICATED and _is_everywhere(value))
            }
            flow = ControlFlow(self._job, node, group, outer, self._holders, self._body)
            with (
                tf.device(devices[group[0]] if len(group) == 1 else None),
                tf.control_dependencies(self._awaited(node, group)),
            ):
                signal, *flat = flow.loop(operands) if node.op == LOOP else flow.branch(operands)
            self._ops[node].update(dict.fromkeys(group if node.has_effect else (), signal.op))
            for value, layout, held in zip(
                node.outputs, choice.yields, flow.grouped(flat), strict=True
            ):
                self._forms.setdefault((value, layout), {}).update(held)

    def _body(
        self, body: Graph, group: Sequence[int], inputs: dict[Value, Held], signal: Any
    ) -> list[tf.Tensor]:
        scope = _Scope(self._job, body, group, inputs)
        scope.run()
        return scope.results(signal)

    def results(self, signal: tf.Tensor) -> list[tf.Tensor]:
        """Flat, after `signal`, which now waits for all effects."""
        with tf.control_dependencies([op for made in self._ops.values() for op in made.values()]):
            signal = tf.identity(signal)
        pairs = zip(self._graph.results, self._job.plan.returned[self._graph], strict=True)
        return [signal, *(t for pair in pairs for t in self._held(*pair, self._group).values())]


def _is_everywhere(value: Value) -> bool:
    """Whether any body can make it for itself."""
    return value.captured is not None or (value.node is not None and value.node.op == "Const")


def _on_values(call: Call) -> list[tf.Tensor]:
    inner, inputs = call.node.inner, call.inputs
    assert inner is not None
    scratch = {i: scratch_variable(t) for i, t in enumerate(inputs) if inner.inputs[i].storage}
    operands = [scratch[i].handle if i in scratch else tensor for i, tensor in enumerate(inputs)]
    op = op_graphs.create(inner.op, operands, inner.attributes, call.name)
    return [*op.outputs, *(variable.read_value() for variable in scratch.values())]
