"""Makes a loop or a conditional of the step."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from mirrorflow.partition.emitting import forms
from mirrorflow.partition.emitting.job import Job
from mirrorflow.partition.emitting.transfers import Held
from mirrorflow.partition.graph.nodes import IF, Graph, Node, Value
from mirrorflow.partition.layouts import Layout

#: Makes a body's ops from its inputs, and returns a signal and its flat results.
MakeBody = Callable[[Graph, Sequence[int], dict[Value, Held], Any], list[tf.Tensor]]


class ControlFlow:
    """A loop or a conditional for some replicas. Its first result only shows that it has run."""

    def __init__(
        self,
        job: Job,
        node: Node,
        group: Sequence[int],
        outer: dict[Value, Held],
        holders: Any,
        make_body: MakeBody,
    ) -> None:
        self._job, self._node, self._group, self._outer = job, node, group, outer
        self._make_body = make_body
        self._layouts: Sequence[Layout] = job.plan.choices[node].yields
        self._holders = [holders(layout, group) for layout in self._layouts]

    def grouped(self, flat: Sequence[tf.Tensor]) -> list[Held]:
        remaining = iter(flat)
        return [{local: next(remaining) for local in holders} for holders in self._holders]

    def _results(self, body: Graph, signal: Any = 0, *flat: tf.Tensor) -> list[tf.Tensor]:
        arguments = dict(zip(body.arguments, self.grouped(flat), strict=True)) if flat else {}
        outer = {value: dict(held) for value, held in self._outer.items()}
        return self._make_body(body, self._group, outer | arguments, signal)

    def branch(self, operands: Sequence[Held]) -> list[tf.Tensor]:
        branches = [functools.partial(self._results, body) for body in self._node.bodies]
        selector = operands[0][self._group[0]]
        if self._node.op == IF:
            return list(tf.cond(selector, *branches))
        return list(tf.nest.flatten(tf.switch_case(selector, branches)))

    def loop(self, operands: Sequence[Held]) -> list[tf.Tensor]:
        condition, body = self._node.bodies
        shapes = [tf.TensorShape([])] + [
            forms.static_shape(value, layout, self._job.exchange.replicas[local])
            for value, layout, holders in zip(
                body.arguments, self._layouts, self._holders, strict=True
            )
            for local in holders
        ]

        def shaped(tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
            for tensor, shape in zip(tensors, shapes, strict=True):
                tensor.set_shape(shape)
            return list(tensors)

        return list(
            tf.while_loop(
                lambda *flat: self._results(condition, *flat)[1],
                lambda *flat: shaped(self._results(body, *flat)),
                shaped([tf.constant(0), *(t for held in operands for t in held.values())]),
                shapes,
                self._node.get("parallel_iterations", 10),
            )
        )
