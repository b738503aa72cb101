"""How each node runs, and so each value's layout."""

import dataclasses
import functools
from collections.abc import Iterable, Sequence

from mirrorflow.partition import sizes
from mirrorflow.partition.graph.nodes import Graph, Node, Value
from mirrorflow.partition.layouts import (
    Layout,
    Need,
    Shares,
    Split,
)
from mirrorflow.partition.ordering.rounds import Round
from mirrorflow.partition.rules.base import Choice
from mirrorflow.partition.sizes import Dim


@dataclasses.dataclass(frozen=True)
class Batch:
    rows: Dim
    shares: Shares


@dataclasses.dataclass
class Plan:
    graph: Graph
    choices: dict[Node, Choice] = dataclasses.field(default_factory=dict)
    #: For the graph and each body: the layouts of its arguments, and of the outer values it uses.
    given: dict[Graph, dict[Value, Layout]] = dataclasses.field(default_factory=dict)
    #: And those in which it returns its results.
    returned: dict[Graph, Sequence[Layout]] = dataclasses.field(default_factory=dict)
    #: Values that hold something of each example, with no sum over examples in between.
    activations: set[Value] = dataclasses.field(default_factory=set)
    #: Values that are split because a variable is, and not by examples.
    stored: set[Value] = dataclasses.field(default_factory=set)
    #: The sums that a node waits for, so that their terms are freed before it makes more.
    awaited: dict[Node, Round] = dataclasses.field(default_factory=dict)
    #: For a node of the schedule that stands for one call of compiled code, the nodes in that.
    stretches: dict[Node, list[Node]] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def weight_splits(self) -> dict[sizes.Shape | None, Split]:
        """By shape, which alone decides how a sharded weight is cut."""
        stores = [value.storage for value in self.graph.outer_values() if value.storage]
        return {
            tuple(one.variable.shape): one.read_as
            for one in stores
            if one.is_sharded_weight and isinstance(one.read_as, Split)
        }

    def layouts_in(self, graph: Graph) -> dict[Value, Layout]:
        layouts = dict(self.given[graph])
        for node in graph.nodes:
            layouts.update(zip(node.outputs, self.choices[node].yields, strict=True))
        return layouts

    def uses_in(self, graph: Graph) -> Iterable[tuple[Node | None, Value, Need]]:
        """Who takes which value in which form. None stands for the graph's results."""
        for node in graph.nodes:
            for value, need in zip(node.inputs, self.choices[node].needs, strict=True):
                yield node, value, need
        for value, layout in zip(graph.results, self.returned[graph], strict=True):
            yield None, value, layout
