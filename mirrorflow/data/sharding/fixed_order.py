"""Edits a dataset's graph so that every pipeline, and every run, draws the same order from it.

TensorFlow's generators take two seeds. The first is made from the shared seed and the op's place
in the graph, and the second is the epoch's number. Inside a function the second seed is instead a
new first argument, zipped onto each element, so that neither threads nor timing affect a draw.
"""

import dataclasses
import hashlib
from collections.abc import Hashable

import tensorflow as tf

from mirrorflow._tf import dataset_nodes as nodes
from mirrorflow._tf.dataset_graph import EPOCH, DatasetGraph
from mirrorflow._tf.dataset_nodes import Body, Node
from mirrorflow._tf.python_ops import PYTHON_OPS
from mirrorflow.data.sharding import random_sites
from mirrorflow.data.sharding.dataset_seeds import (
    PHILOX,
    as_on_one_device,
    flag_of,
    generator_of,
    seeds_of,
)
from mirrorflow.data.sharding.pipeline import Pipeline
from mirrorflow.data.sharding.selections import Selection, UnseededSplitError, selections

#: Stands in for an `interleave`'s default, which depends on the machine's cores.
CYCLE_LENGTH = 16
READS_GENERATOR = "it reads a Python generator, whose order cannot be checked"

_CALL_SEED = "mirrorflow_seed"
_CALLS = "calls"
_BRANCH_OPS = frozenset({"If", "StatelessIf", "Case", "StatelessCase"})
_STATELESS = {
    "Multinomial": "StatelessMultinomial",
    "RandomShuffle": "StatelessShuffle",
    "RandomStandardNormal": "StatelessRandomNormal",
    "RandomUniform": "StatelessRandomUniform",
    "RandomUniformInt": "StatelessRandomUniformInt",
    "TruncatedNormal": "StatelessTruncatedNormal",
}
CALLS_PYTHON = "it calls a Python function that may pick rows at random"
#: By the start of an op's name: sources whose elements can be read only once.
USED_UP = {
    "DataServiceDataset": "it takes elements from the tf.data service",
    "IteratorGetNext": "it takes elements from another iterator",
    "QueueDequeue": "it takes elements from a queue",
}
_OUTSIDE_SOURCES = {"GeneratorDataset": READS_GENERATOR, **USED_UP}


@dataclasses.dataclass(frozen=True)
class Outcome:
    #: Why another run may still have another order, as clauses.
    hazards: list[str]
    #: Whether the pipelines may still disagree on what they share.
    may_disagree: bool
    #: The user's own seeds that the order depends on.
    given_seeds: list[tuple[int, ...]]

    @property
    def runs_python(self) -> bool:
        """Whether Python code, whose state TensorFlow does not know, may decide the order."""
        return READS_GENERATOR in self.hazards or CALLS_PYTHON in self.hazards


@dataclasses.dataclass(frozen=True)
class _Place:
    """The surroundings of a node."""

    body: Body
    #: The second seed, or None in a function that cannot be given one.
    seed: str | None
    #: Whether the pipelines must agree here.
    shared: bool
    #: Whether the order must repeat here, for other pipelines or for a later run.
    ordered: bool
    #: Whether a cache replays this node's output, so that its order must never change.
    frozen: bool
    selection: Selection


def pin(
    graph: DatasetGraph, shared: str, pipeline: Pipeline, *, to_the_end: bool = False
) -> Outcome:
    """Edits `graph` so that pipelines agree on the dataset `shared`.

    What follows `shared` is seeded too, but differently for each pipeline. The user's own seeds
    take the place of the pipeline's wherever there are some. With `to_the_end`, its order is
    made to repeat too.
    """
    to_the_end &= pipeline.order_version > 1
    last = graph.result if to_the_end else shared
    pinner = _Pinner(graph, pipeline, random_sites.deciding_sites(graph, last))
    body = graph.body
    common = {node.name for node in body.upstream([shared])}
    steps = body.in_order()
    caches = [node for node in steps if nodes.kind(node) == "Cache"]
    frozen = {node.name for node in body.upstream(cache.input[0] for cache in caches)}
    picked = selections(body, Selection())
    zero = body.constant(0)
    changed: set[str] = set()
    for node in steps:
        is_frozen = node.name in frozen
        second_seed = zero if is_frozen else EPOCH
        is_shared = node.name in common
        place = _Place(
            body, second_seed, is_shared, is_shared or to_the_end, is_frozen, picked[node.name]
        )
        before = node.SerializeToString(deterministic=True)
        pinner.visit(node, place)
        if changed.intersection(map(nodes.name_in, node.input)):
            pinner.detach(node, place)
            changed.add(node.name)
        elif node.SerializeToString(deterministic=True) != before:
            changed.add(node.name)
    return Outcome(list(pinner.hazards), any(pinner.hazards.values()), pinner.given_seeds)


def is_stored(body: Body, node: Node) -> bool:
    """Whether the node keeps its elements in files, which outlive and are shared by pipelines."""
    if nodes.kind(node) == "Cache":
        filename = body.value(nodes.input_named(node, "filename"))
        return filename is None or bool(filename.item())
    return nodes.kind(node) == "Snapshot"


def renew_cache(body: Body, node: Node) -> None:
    """Parts an in-memory cache from the original dataset's, whose content is different."""
    if node.op == "CacheDatasetV2":
        nodes.set_input(node, "cache", body.add("DummyMemoryCache"))


class _Pinner:
    def __init__(
        self, graph: DatasetGraph, pipeline: Pipeline, deciding: set[random_sites.Site]
    ) -> None:
        self._library = graph.library
        self._seed, self._index = pipeline.seed, pipeline.index
        # Version 1 mixed the run's seed into the draws of a function that had seeds of its own.
        self._reseeds_functions = pipeline.order_version == 1
        self._deciding = deciding
        self._positions: dict[Hashable, int] = {}
        self._random: set[str] = set()
        #: And whether each concerns what the pipelines share.
        self.hazards: dict[str, bool] = {}
        self.given_seeds: list[tuple[int, ...]] = []

    def visit(self, node: Node, place: _Place) -> None:
        for prefix, hazard in _OUTSIDE_SOURCES.items():
            if node.op.startswith(prefix):
                self._report(place, hazard)
                return
        draws = len(self._positions)
        if nodes.is_dataset(node):
            if place.ordered:
                _force_order(node, place)
            if {"seed", "seed_generator"} & nodes.slots(node).keys():
                self._seed_dataset(node, place)
        elif node.op == "RandomShuffle" or self._decides(node, place):
            self._seed_op(node, place)
        self._visit_functions(node, place)
        follows_draw = self._random.intersection(map(nodes.name_in, node.input))
        if not place.body.function.signature.name and (
            follows_draw or len(self._positions) > draws
        ):
            self._random.add(node.name)

    def detach(self, node: Node, place: _Place) -> None:
        """Deals with what a node has stored, now that its input has changed."""
        if not is_stored(place.body, node):
            renew_cache(place.body, node)
        elif node.name in self._random:
            self._report(place, "it stores a random order in a file, which may be another run's")

    def _decides(self, node: Node, place: _Place) -> bool:
        return (place.body.function.signature.name, node.name) in self._deciding

    def _report(self, place: _Place, hazard: str) -> None:
        if place.ordered:
            self.hazards[hazard] = place.shared or self.hazards.get(hazard, False)

    def _first_seed(self, place: _Place, identity: Hashable = None) -> str:
        """Ops with one `identity` get one seed, so that what the user kept in step stays so."""
        key = object() if identity is None else identity
        position = self._positions.setdefault(key, len(self._positions))
        source: Hashable = 0 if identity == _CALLS and not self._reseeds_functions else self._seed
        if isinstance(identity, tuple):
            source = identity
            self.given_seeds.append(identity)
        label = f"{source} {position} {'all' if place.shared else self._index}"
        digest = hashlib.sha256(label.encode()).digest()
        # Never 0, which asks TensorFlow for a seed of its own.
        return place.body.constant(int.from_bytes(digest[:7], "little") + 1)

    def _seed_dataset(self, node: Node, place: _Place) -> None:
        body = place.body
        given = (0, 0) if node.op == "ShuffleDatasetV2" else seeds_of(node, body)
        if given is None:
            return
        is_random = nodes.kind(node) == "Random"
        flag = "rerandomize_each_iteration" if is_random else "reshuffle_each_iteration"
        if node.op == "RandomDatasetV2":
            renews = flag_of(node, flag, default=False)
        elif "Shuffle" in node.op:
            renews = flag_of(node, flag, default=True)
        else:
            renews = not any(given)
        # A function makes its datasets anew in each call, from the seeds that it was given.
        is_fixed = any(given) if body.function.signature.name else not renews
        picks = place.selection.by_position if "Shuffle" in node.op else place.selection.by_value
        stays = any(given) and (not renews or (is_fixed and not self._reseeds_functions))
        if stays or (picks and (is_fixed or place.frozen)):
            self._keep(node, place, given)
            return
        if renews and place.seed is None:
            self._report(place, f"it has a {node.op} in a function that cannot be given a seed")
            return

        identity = given if any(given) else None if renews else generator_of(node, body)
        seeds = [self._first_seed(place, identity), (renews and place.seed) or body.constant(0)]
        if any(given) and nodes.kind(node) == "Shuffle" and place.seed == EPOCH:
            seeds, renews = as_on_one_device(node, body, given)
        if is_random:
            nodes.change_op(node, "RandomDatasetV2", [*seeds, ""])
        elif node.op == "ShuffleDatasetV2":
            nodes.change_op(node, "ShuffleDatasetV3", [*node.input[:2], *seeds, ""])
        nodes.set_input(node, "seed", seeds[0])
        nodes.set_input(node, "seed2", seeds[1])
        if "seed_generator" in nodes.slots(node):
            # The original's generator has state, and would override the seeds.
            nodes.set_input(node, "seed_generator", body.add("DummySeedGenerator"))
        if nodes.kind(node) != "Sampling":
            nodes.set_attributes(node, **{flag: renews and not place.frozen})

    def _keep(self, node: Node, place: _Place, given: tuple[int, ...]) -> None:
        """For draws that are the same in every pass, and that may define a split."""
        if not any(given):
            name = "shuffle" if "Shuffle" in node.op else "random draw"
            raise UnseededSplitError(
                f"a later step, such as `take`, `skip` or `filter`, picks from a {name} that is "
                "made once and has no seed"
            )
        self.given_seeds += [given] if place.shared else []

    def _seed_op(self, node: Node, place: _Place) -> None:
        if node.op in PYTHON_OPS:
            self._report(place, CALLS_PYTHON)
            return
        if place.seed is None or node.op not in _STATELESS:
            self._report(
                place,
                f"a random op ({node.op}) that cannot be seeded, as in a random filter, picks rows",
            )
            return
        body, inputs = place.body, nodes.data_inputs(node)
        given = tuple(node.attr[key].i if key in node.attr else 0 for key in ("seed", "seed2"))
        if place.selection.by_value and (any(given) or place.frozen):
            self._keep(node, place, given)  # A seeded op starts again with each pass.
            return
        first = self._first_seed(place, given if any(given) else None)
        seed = body.add("Pack", [first, place.seed], N=2, T=tf.int64)
        op = _STATELESS[node.op]
        if op == "StatelessShuffle":
            key = body.add("StatelessRandomGetKeyCounter", [seed], Tseed=tf.int64)
            counter = f"{nodes.name_in(key)}:counter:0"
            nodes.change_op(node, op, [*inputs, key, counter, body.constant(PHILOX, tf.int32)])
            return
        if "Tout" in node.attr:
            node.attr["dtype"].type = node.attr["Tout"].type
        inputs.insert(2 if op == "StatelessMultinomial" else 1, seed)
        nodes.change_op(node, op, inputs, Tseed=tf.int64)

    def _visit_functions(self, node: Node, place: _Place) -> None:
        per_element = nodes.kind(node) in random_sites.MAPS | random_sites.FLAT_MAPS
        passes_seed = per_element or node.op in random_sites.CALL_OPS | _BRANCH_OPS
        seed = _CALL_SEED if passes_seed and place.seed else None
        if node.op in self._library:
            self._visit_copy(node.op, dataclasses.replace(place, seed=None), None)
        callees = [function for _, function in nodes.callees(node)]
        bodies = [self._visit_copy(function.name, place, seed) for function in callees]
        seeded = any(_CALL_SEED in inner.input for body in bodies for inner in body.nodes.values())
        if seeded and per_element:
            self._zip_seeds(node, place, bodies[0])
        elif seeded:
            node.input.insert(int(node.op in _BRANCH_OPS), place.seed)
            node.attr["Tin"].list.type.insert(0, tf.int64.as_datatype_enum)
        for function, body in zip(callees, bodies, strict=True):
            if seeded:
                body.prepend_argument(_CALL_SEED, tf.int64)
            if body.function != self._library[function.name]:
                function.name += f"_pinned_{len(self._library)}"
                body.function.signature.name = function.name
                self._library[function.name] = body.function

    def _visit_copy(self, name: str, place: _Place, seed: str | None) -> Body:
        body = Body(self._library[name]).copy()
        picked = selections(body, place.selection)
        for node in body.in_order():
            inner = dataclasses.replace(place, body=body, seed=seed, selection=picked[node.name])
            self.visit(node, inner)
        return body

    def _zip_seeds(self, node: Node, place: _Place, function: Body) -> None:
        """Puts a seed before each of the node's input elements."""
        assert place.seed is not None
        body = place.body
        seeds = body.add(
            "RandomDatasetV2",
            [self._first_seed(place, _CALLS), place.seed, body.add("DummySeedGenerator")],
            rerandomize_each_iteration=not place.frozen,
            output_types=[tf.int64],
            output_shapes=[[]],
        )
        width = len(function.arguments) - len(nodes.slots(node)["other_arguments"])
        node.input[0] = body.add(
            "ZipDataset",
            [seeds, node.input[0]],
            N=2,
            output_types=[tf.int64, *(arg.type for arg in function.arguments[:width])],
            output_shapes=[[], *[tf.TensorShape(None)] * width],
        )


def _force_order(node: Node, place: _Place) -> None:
    body, slots = place.body, nodes.slots(node)
    if "deterministic" in node.attr and node.attr["deterministic"].s == b"false":
        node.attr["deterministic"].s = b"true"
    if flag_of(node, "sloppy", default=False):
        node.attr["sloppy"].b = False
    if "sloppy" in slots:
        nodes.set_input(node, "sloppy", body.constant(False, tf.bool))
    if place.selection.by_position:  # Another cycle length would give it other examples.
        return
    if "cycle_length" in slots and body.value(nodes.input_named(node, "cycle_length")) == -1:
        calls = None
        if "num_parallel_calls" in slots:
            calls = body.value(nodes.input_named(node, "num_parallel_calls"))
        length = int(calls) if calls is not None and calls > 0 else CYCLE_LENGTH
        nodes.set_input(node, "cycle_length", body.constant(length))
