"""Runs the stages in turn, from the graph of one device to a function of the replicas' shares."""

import dataclasses
from collections.abc import Sequence

import tensorflow as tf

from mirrorflow.partition import shapes, sizes
from mirrorflow.partition.compiling import products
from mirrorflow.partition.emitting import emit, forms
from mirrorflow.partition.graph import accesses, containers, simplifying
from mirrorflow.partition.graph.nodes import Graph
from mirrorflow.partition.layouts import REPLICATED, Layout, Shares, Split
from mirrorflow.partition.ordering import schedule
from mirrorflow.partition.planning import narrowing, plan, planner
from mirrorflow.partition.storage import Exchange


@dataclasses.dataclass(frozen=True)
class Argument:
    #: That of a first call, by which costs are judged.
    shape: Sequence[int]
    #: Whether each replica gets its rows. Otherwise all get the whole.
    is_split: bool


class Program:
    """`graph` is changed in place. `rows` has each replica's, or is None if nothing is divided.

    It serves other rows too, if `graph` leaves the batch size open, unless it is `for_xla`.
    """

    def __init__(
        self,
        graph: Graph,
        arguments: Sequence[Argument],
        rows: Sequence[int] | None,
        *,
        for_xla: bool = False,
    ) -> None:
        pairs = [*zip(graph.arguments, arguments, strict=True)]
        for value, argument in pairs if for_xla else ():
            value.declared = tuple(argument.shape)
        batch = None
        if rows is not None and any(a.is_split and v.declared and v.declared[0] for v, a in pairs):
            batch = plan.Batch(sum(rows), Shares.of(rows))
        elif rows is not None:
            batch = plan.Batch(sizes.BATCH, Shares())
        examples = {str(sizes.BATCH): sum(rows or ())}
        self._layouts: list[Layout] = []
        for index, (value, argument) in enumerate(pairs):
            names = [f"input{index}_{axis}" for axis in range(len(argument.shape))]
            examples.update(zip(names, argument.shape, strict=True))
            static = value.declared or [None] * len(names)
            shape = [
                sizes.unknown(n) if s is None else s for n, s in zip(names, static, strict=True)
            ]
            is_split = batch is not None and argument.is_split
            value.shape = (batch.rows, *shape[1:]) if batch and is_split else tuple(shape)
            self._layouts.append(Split(0, batch.shares) if batch and is_split else REPLICATED)
        simplifying.normalize(graph)
        accesses.arrange(graph)
        _tidy(graph)
        shapes.infer(graph, containers.families(graph), examples)
        simplifying.fold(graph)
        if for_xla:
            products.merge_sums(graph)
        _tidy(graph)
        self.plan = planner.make(graph, self._layouts, batch, containers.families(graph))
        narrowing.narrow(self.plan)
        self.schedule = schedule.make(self.plan)

    def function(self, exchange: Exchange) -> tf.types.experimental.ConcreteFunction:
        """It takes all replicas' rows, and then each argument: whole, or each local share."""
        local = range(len(exchange.replicas))
        specs = [
            tf.TensorSpec(forms.static_shape(value, layout, replica), value.dtype)
            for value, layout in zip(self.plan.graph.arguments, self._layouts, strict=True)
            for replica in exchange.replicas[: 1 if layout == REPLICATED else None]
        ]

        def partitioned_step(rows: tf.Tensor, *flat: tf.Tensor) -> list[tf.Tensor]:
            remaining = iter(flat)
            arguments = [
                dict.fromkeys(local, next(remaining))
                if layout == REPLICATED
                else {index: next(remaining) for index in local}
                for layout in self._layouts
            ]
            return emit.step(self.plan, self.schedule, exchange, arguments, rows)

        traced = tf.function(partitioned_step, autograph=False)
        return traced.get_concrete_function(tf.TensorSpec([exchange.size], tf.int32), *specs)


def _tidy(graph: Graph) -> None:
    simplifying.merge_duplicates(graph)
    simplifying.drop_unused(graph)
