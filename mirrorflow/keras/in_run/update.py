"""Runs an optimizer's rule once for each element of a weight, in one compiled function."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from mirrorflow._tf import functions, graphs
from mirrorflow.collectives import combine, fusion
from mirrorflow.core import context, devices, structure
from mirrorflow.core.protocols import Peers
from mirrorflow.errors import ContextError
from mirrorflow.keras import optimizer_state
from mirrorflow.strategy.base import team_of
from mirrorflow.variables import gathered

#: In elements.
_LARGEST_TINY = 1024


@dataclasses.dataclass
class _Task:
    weight: Any
    #: The gradient is the sum of these.
    addends: list[Any]
    #: Its `Pieces`, or None if every replica updates its own copy.
    pieces: Any
    decays: bool

    @property
    def is_sparse(self) -> bool:
        return all(isinstance(addend, tf.IndexedSlices) for addend in self.addends)

    @property
    def is_cut(self) -> bool:
        return self.pieces is not None and bool(self.pieces.is_cut)


class _Piece:
    """Stands for a stretch of a weight, or of a slot, while an elementwise rule runs."""

    def __init__(self, weight: Any, value: tf.Tensor) -> None:
        self._unique_id = weight._unique_id  # By which the optimizer finds its slots.
        self.value, self.dtype, self.shape = value, value.dtype, value.shape

    def __tf_tensor__(self, dtype: Any = None, name: Any = None) -> tf.Tensor:
        return tf.convert_to_tensor(self.value, dtype)

    def assign(self, value: tf.Tensor) -> None:
        self.value = value

    def assign_add(self, delta: tf.Tensor) -> None:
        self.value += delta

    def assign_sub(self, delta: tf.Tensor) -> None:
        self.value -= delta

    def scatter_add(self, delta: tf.IndexedSlices) -> None:
        self.value = tf.tensor_scatter_nd_add(self.value, delta.indices[:, None], delta.values)

    def scatter_sub(self, delta: tf.IndexedSlices) -> None:
        self.value = tf.tensor_scatter_nd_sub(self.value, delta.indices[:, None], delta.values)


def _is_compiled(optimizer: Any) -> bool:
    if tf.executing_eagerly() or graphs.uses_sessions():
        return False
    team = team_of(context.frame().strategy)
    wanted = team.tuning.compile_update
    if wanted is None:
        wanted = optimizer_state.gains(team, optimizer._trainable_variables)
        # XLA refuses its scatter when ops must be deterministic.
        wanted = wanted and not graphs.must_be_deterministic()
    return bool(wanted)


def _is_stock(optimizer: Any) -> bool:
    """A rule that the user wrote may hold ops that XLA lacks, or Python that must run eagerly."""
    return bool(type(optimizer).__module__.startswith("keras.src."))


def improves(optimizer: Any) -> bool:
    """Whether `apply` takes the place of Keras's weight decay and update."""
    return _is_stock(optimizer) and (
        optimizer_state.is_sharded(optimizer) or _is_compiled(optimizer)
    )


def apply_to_whole(
    optimizer: Any, gradients: Sequence[Any], weights: Sequence[Any], learning_rate: Any
) -> None:
    """For a sharded optimizer outside `run`, where Keras would update each copy in turn."""
    if context.frame().component is not None:
        raise ContextError(
            f"Expected `strategy.run` or cross-replica context for a step of {optimizer.name!r}, "
            "whose state is spread over the replicas, but this is code for one replica alone. "
            "Move the step, or set MIRRORFLOW_SHARD_OPTIMIZER=off."
        )
    for gradient, weight in zip(gradients, map(optimizer_state.storage_of, weights), strict=True):
        optimizer.update_step(structure.select(0, gradient), weight, learning_rate)


def apply(
    peers: Peers,
    optimizer: Any,
    gradients: Sequence[Any],
    weights: Sequence[Any],
    learning_rate: Any,
    *,
    summed: bool,
    decays: bool,
) -> None:
    """On each replica, acting alone. Unless `summed`, the gradients are this replica's own."""
    gradients = [*map(combine.as_operand, gradients)]
    columns = [[gradient] for gradient in gradients] if summed else peers.collect(gradients)
    rounds: list[list[_Task]] = []  # A weight that is listed twice is updated twice.
    listed: collections.Counter[int] = collections.Counter()
    for weight, addends in zip(map(optimizer_state.storage_of, weights), columns, strict=True):
        pieces = optimizer_state.pieces_of(optimizer, weight)
        task = _Task(weight, addends, pieces, decays and optimizer._use_weight_decay(weight))
        is_plain_sgd = type(optimizer) is keras.optimizers.SGD and not optimizer.momentums
        if task.is_sparse and is_plain_sgd and not task.decays:
            task.pieces = None  # Writing a few rows of each copy costs less than sending it.
        if listed[id(weight)] == len(rounds):
            rounds.append([])
        rounds[listed[id(weight)]].append(task)
        listed[id(weight)] += 1
    for tasks in rounds:
        _apply_once(peers, optimizer, tasks, learning_rate)


def _apply_once(peers: Peers, optimizer: Any, tasks: Sequence[_Task], learning_rate: Any) -> None:
    own = [task for task in tasks if task.pieces is None or peers.rank in task.pieces.owners]
    frame = context.frame()
    groups: dict[Any, list[_Task]] = {}
    for task in own:
        kind = (task.weight.dtype, task.decays) if _is_tiny(optimizer, task) else None
        groups.setdefault(kind, []).append(task)
    large = groups.pop(None, [])
    with context.updating(frame.strategy, frame.component or 0):
        for group in groups.values():
            _run_as_one(optimizer, group, learning_rate)
        results = _run(optimizer, large, peers.rank, learning_rate) if large else []
    if sharded := [task for task in tasks if task.pieces is not None]:
        new_pieces = dict(zip(map(id, large), results, strict=True))
        for task in own:
            if task.pieces is not None and not task.pieces.is_cut:
                new_pieces[id(task)] = task.weight.value()
        kept = [task for task in sharded if gathered.can_take_piece(task.weight)]
        if kept:
            gathered.take_pieces(peers, [(task.weight, new_pieces[id(task)]) for task in kept])
        if sent := [task for task in sharded if not gathered.can_take_piece(task.weight)]:
            _share_out(peers, sent, new_pieces)


def _is_tiny(optimizer: Any, task: _Task) -> bool:
    return (
        task.weight.shape.is_fully_defined()
        and task.weight.shape.num_elements() <= _LARGEST_TINY
        and not (task.is_sparse or task.is_cut)
        and optimizer_state.slots_of(optimizer, task.weight) is not None
    )


def _run_as_one(optimizer: Any, tasks: Sequence[_Task], learning_rate: Any) -> None:
    """Lays tiny weights end to end, since tracing and compiling cost the same for any size."""
    first = tasks[0].weight
    slots = [optimizer_state.slots_of(optimizer, task.weight) or [] for task in tasks]
    columns = [[task.weight for task in tasks], *zip(*slots, strict=True)]
    handles = [
        [optimizer_state.storage_of(variable).handle for variable in column] for column in columns
    ]
    values = [
        [tf.raw_ops.ReadVariableOp(resource=handle, dtype=first.dtype) for handle in column]
        for column in handles
    ]
    packs = [_Piece(first, fusion.pack(column)) for column in values]
    addends = []
    for of_replica in zip(*(task.addends for task in tasks), strict=True):
        with tf.device(devices.of(of_replica[0]) or graphs.current_device()):
            addends.append(fusion.pack([*map(tf.convert_to_tensor, of_replica)]))
    with keras.StatelessScope(initialize_variables=False) as scope:
        for slot, pack in zip(slots[0], packs[1:], strict=True):
            scope.add_update((slot, pack))
        decay = _scalar(optimizer.weight_decay) if tasks[0].decays else None
        _rule(optimizer, tf.add_n(addends), packs[0], _scalar(learning_rate), decay)
    for column, pack in zip(handles, packs, strict=True):
        for handle, value in zip(column, fusion.unpack(pack.value, values[0]), strict=True):
            tf.raw_ops.AssignVariableOp(resource=handle, value=value)


def _rule(optimizer: Any, gradient: Any, target: Any, learning_rate: tf.Tensor, decay: Any) -> None:
    if decay is not None:
        rate, factor = (tf.cast(value, target.dtype) for value in (learning_rate, decay))
        target.assign_sub(tf.convert_to_tensor(target) * factor * rate)
    optimizer.update_step(gradient, target, learning_rate)


def _run(optimizer: Any, tasks: Sequence[_Task], rank: int, learning_rate: Any) -> list[Any]:
    """Returns the new piece of each weight that is cut. The others are updated in place."""
    compiled = _is_compiled(optimizer)

    def rule(inputs: list[Any], learning_rate: tf.Tensor, decay: tf.Tensor) -> list[Any]:
        results = []
        for task, (addends, piece) in zip(tasks, inputs, strict=True):
            target = task.weight.component() if piece is None else _Piece(task.weight, piece)
            if task.is_sparse:
                shape = tf.constant(list(task.weight.shape), tf.int64)
                gradient = combine.total([tf.IndexedSlices(*pair, shape) for pair in addends])
                gradient = gradient if piece is None else task.pieces.part(gradient, rank)
            else:
                gradient = tf.add_n(addends)
            _rule(optimizer, gradient, target, learning_rate, decay if task.decays else None)
            results.append(None if piece is None else target.value)
        return results

    inputs = [_inputs(task, rank, compiled=compiled) for task in tasks]
    decay = optimizer.weight_decay if any(task.decays for task in tasks) else 0.0
    arguments = inputs, *(_scalar(value) for value in (learning_rate, decay))
    run: Callable[..., list[Any]] = functions.compiled_here(rule, arguments) if compiled else rule
    return run(*arguments)


def _scalar(value: Any) -> tf.Tensor:
    """A Python number keeps its precision for float64 weights."""
    return tf.convert_to_tensor(value, tf.float64 if isinstance(value, float) else None)


def _inputs(task: _Task, rank: int, *, compiled: bool) -> tuple[list[Any], tf.Tensor | None]:
    """The terms of the gradient, and this replica's piece of a weight that is cut."""
    piece = task.pieces.part(task.weight.value(), rank) if task.is_cut else None
    if task.is_sparse:
        addends = task.addends
        if compiled and any(tf.get_static_value(tf.size(a.indices)) is None for a in addends):
            addends = [_padded(combine.total(addends))]
        return [(addend.values, addend.indices) for addend in addends], piece
    addends = []
    for addend in task.addends:
        with tf.device(devices.of(addend) or graphs.current_device()):  # Only the piece travels.
            dense = tf.convert_to_tensor(addend)
            addends.append(task.pieces.part(dense, rank) if task.is_cut else dense)
    return addends, piece


def _padded(slices: tf.IndexedSlices) -> tf.IndexedSlices:
    """XLA compiles anew for each size, so zeros fill an unknown one up to a power of two."""
    count = tf.size(slices.indices)
    sizes = tf.constant([1 << bits for bits in range(31)])
    missing = sizes[tf.searchsorted(sizes, [count])[0]] - count
    values, indices = (
        tf.pad(part, [[0, missing]] + [[0, 0]] * (part.shape.rank - 1))
        for part in (slices.values, slices.indices)
    )
    return tf.IndexedSlices(values, indices, slices.dense_shape)


def _share_out(peers: Peers, tasks: Sequence[_Task], new_pieces: dict[int, Any]) -> None:
    """Sends the owners' results to every copy of the weights."""
    nothing = functools.cache(tf.zeros)

    def offer(task: _Task, piece: tf.Tensor | None) -> tf.Tensor:
        return nothing(task.pieces.empty_shape, task.weight.dtype) if piece is None else piece

    offers = [offer(task, new_pieces.get(id(task))) for task in tasks]
    columns = peers.collect(offers)
    if peers.can_merge() and not peers.spans_workers:  # One replica joins the pieces for all.
        firsts = [task.pieces.owners[0] for task in tasks]
        for index, task in enumerate(tasks):
            if firsts[index] == peers.rank:
                offers[index] = task.pieces.joined(columns[index])
        values = [parts[first] for first, parts in zip(firsts, peers.collect(offers), strict=True)]
    else:
        values = [task.pieces.joined(parts) for task, parts in zip(tasks, columns, strict=True)]
    for task, value in zip(tasks, values, strict=True):
        if task.pieces.owners != [peers.rank]:
            tf.raw_ops.AssignVariableOp(resource=task.weight.handle, value=value)
