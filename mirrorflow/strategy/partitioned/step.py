"""Traces a step once for each shape of the batch, as one device would, and runs it partitioned."""

import contextlib
import dataclasses
import warnings
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeAlias

import tensorflow as tf

from mirrorflow._tf import functions, graphs, op_graphs, seeds, stack
from mirrorflow._tf.autograph import unconverted
from mirrorflow.collectives.exchange import StepExchange
from mirrorflow.core import context, devices, spans
from mirrorflow.errors import FallbackWarning
from mirrorflow.partition import report
from mirrorflow.partition.compiling import stretches, updates
from mirrorflow.partition.graph import reading
from mirrorflow.partition.program import Argument, Program
from mirrorflow.strategy import replica_count
from mirrorflow.strategy.alone import Alone
from mirrorflow.strategy.base import Strategy, team_of
from mirrorflow.strategy.member import Team
from mirrorflow.strategy.partitioned import agreement, process, stored_counts
from mirrorflow.strategy.partitioned.global_batch import GlobalBatch, packed
from mirrorflow.strategy.partitioned.storage import Storages
from mirrorflow.strategy.replica_context import ReplicaContext
from mirrorflow.variables import heap, spread, variable
from mirrorflow.variables.broadcast import broadcast_variables
from mirrorflow.variables.sync import tracker
from mirrorflow.variables.variable import DistributedVariable

_LARGE_FALLBACK = 256 << 10
_LARGE_WEIGHT = 1 << 16
_REMEMBERED_SHAPES = 1024
#: On CPUs, a step is compiled for so many shapes of the batch, and runs uncompiled for others.
_COMPILED_SHAPES = 4

Trace: TypeAlias = tf.types.experimental.ConcreteFunction


@dataclasses.dataclass
class _Partitioned:
    #: It also keeps the step's Python ops alive.
    trace: Trace
    function: Trace
    accumulators: list[DistributedVariable]


class PartitionedStep:
    """`step` takes one batch. Every worker must make the same calls.

    Args:
      purpose: names the step in messages.
      compiled: whether XLA should compile the stretches between collectives from the start.
      autograph: whether what `step` calls may ask for AutoGraph, as `tf_keras`'s layers do.
      may_pad: whether zeros may widen a share to the width of the others.
    """

    def __init__(
        self,
        strategy: Strategy,
        step: Callable[[Any], Any],
        purpose: str,
        *,
        compiled: bool = False,
        autograph: bool = False,
        may_pad: bool = False,
    ) -> None:
        self._strategy, self._team = strategy, team_of(strategy)
        self._step, self._purpose = step, purpose
        self._compiled, self._autograph, self._may_pad = compiled, autograph, may_pad
        self._tracers: dict[str, Any] = {}
        self._by_trace: dict[Hashable, _Partitioned] = {}
        self._by_shape: dict[Hashable, tuple[_Partitioned, tf.Tensor]] = {}
        self._draws: weakref.WeakKeyDictionary[Trace, reading.Draws] = weakref.WeakKeyDictionary()
        self._has_warned = False
        self._on_cpus = devices.type_of(self._team.devices[0]) == "CPU"
        self._compiled_shapes: set[Hashable] = set()
        #: Called after each trace. If it returns True, it has replaced variables.
        self.after_trace: Callable[[], bool] = lambda: False

    def __call__(
        self, shares: Any, element_spec: Any = None, *, source: Any = None, is_long: bool = False
    ) -> Any:
        """The step's whole results. With an `element_spec`, it is traced for that.

        Args:
          source: the type of all batches that may come, if that is known.
          is_long: whether the run has lasted long enough to repay compiling the step.
        """
        batch = GlobalBatch(self._team, shares, self._purpose, may_pad=self._may_pad)
        key = batch.key(), element_spec is None or str(element_spec), is_long
        if key not in self._by_shape:
            if len(self._by_shape) >= _REMEMBERED_SHAPES:
                self._by_shape.clear()
            with tf.device("/device:CPU:0"):
                rows = tf.constant(batch.rows or [0] * self._team.replicas_in_sync)
            with spans.tracing(), tracker.paused(self._strategy):
                compiles = self._compiles(batch, source, is_long=is_long)
                self._by_shape[key] = self._partitioned(batch, element_spec, compiles), rows
        made, rows = self._by_shape[key]
        spread.hold_as_terms(made.accumulators)
        tensors = [rows, *tf.nest.flatten(batch.values, expand_composites=True)]
        with functions.optimized_briefly(), stored_counts.shape_errors_explained(batch.rows):
            return op_graphs.packed_results(made.trace, op_graphs.call(made.function, tensors))

    def eagerly(self, shares: Any) -> Any:
        """Each process runs the whole batch on its first device. The chief's variables count."""
        data = GlobalBatch(self._team, shares, self._purpose, may_pad=self._may_pad).whole()
        with (
            self._strategy.scope(),
            tracker.step(self._strategy),
            variable.uses_recorded() as used,
            self._as_only_replica(),
            tf.device(self._team.devices[0]),
        ):
            results = self._step(data)
        # An op on a handle reaches one copy, and each worker draws its own unseeded numbers.
        broadcast_variables([v for v in used.values() if v.distribute_strategy is self._strategy])
        return results

    def program(self, shares: Any, element_spec: Any = None) -> Program:
        """Traces and plans the step, and runs nothing."""
        batch = GlobalBatch(self._team, shares, self._purpose, may_pad=self._may_pad)
        with tracker.paused(self._strategy):
            return self._planned(self._trace(batch, element_spec), batch)[0]

    @contextlib.contextmanager
    def _as_only_replica(self, *, one_copy: bool = False) -> Iterator[None]:
        seeds.keep_generators_plain()
        peers = Alone(self._strategy, None, among_others=True)
        replica = ReplicaContext(self._strategy, 0)
        with stack.pushed(context.replica_frame(replica, peers, None, True, one_copy)):
            yield

    def _trace(self, batch: GlobalBatch, element_spec: Any) -> Trace:
        structure = batch.structure

        @unconverted
        def one_device_step(*leaves: Any) -> Any:
            with self._as_only_replica(one_copy=True):
                return self._step(packed(structure, leaves))

        while True:
            # One whose first trace has failed could make no more variables.
            tracer = self._tracers.get(str(structure))
            tracer = tracer or functions.tracer(one_device_step, autograph=self._autograph)
            with self._strategy.scope(), stored_counts.shape_errors_explained(batch.rows):
                trace = tracer.get_concrete_function(*batch.specs(element_spec))
            self._tracers[str(structure)] = tracer
            if not self.after_trace():
                return trace
            self._tracers.clear()

    def _compiles(self, batch: GlobalBatch, source: Any, *, is_long: bool) -> bool:
        """Whether XLA gets the step's stretches, for this shape alone."""
        team = self._team
        # Compiled stretches would upset the order that keeps few sharded weights whole at a time.
        if not (self._on_cpus and (self._compiled or is_long)) or team.shards_weights:
            return False
        is_barred = team.tuning.compile_update is False or graphs.must_be_deterministic()
        pays = (self._compiled or not is_barred) and _is_steady(batch, source)
        pays = pays and process.has_threads_for(len(team.devices))
        if team.workers is not None:
            votes = team.workers.share(self._purpose, pays and process.instruction_sets())
            pays = pays and votes.count(votes[0]) == len(votes)
        if pays and len(self._compiled_shapes) < _COMPILED_SHAPES:
            self._compiled_shapes.add(batch.key())
        return pays and batch.key() in self._compiled_shapes

    def _planned(
        self, trace: Trace, batch: GlobalBatch, for_xla: bool = False
    ) -> tuple[Program, Storages]:
        storages = Storages(self._strategy, tuple(trace.variables))
        with self._strategy.scope(), self._as_only_replica(one_copy=True):
            captures = trace.captured_inputs
        graph = reading.read(trace.graph, captures, storages.of, self._draws.setdefault(trace, {}))
        stored_counts.refuse(graph, replica_count.reads_of(self._strategy), self._team, batch.rows)
        for node in graph.walk():
            # XLA draws other numbers than TensorFlow's kernels, and one device would get XLA's.
            is_draw = node.op.startswith("Stateless")
            node.compiled |= self._compiled and (is_draw or not self._on_cpus)
        arguments = []
        for values, is_split in zip(batch.values, batch.is_split, strict=True):
            for part in tf.nest.flatten(values[0], expand_composites=True):
                rows = [sum(batch.rows or ())] if is_split else part.shape[:1]
                arguments.append(Argument([*rows, *part.shape[1:]], is_split))
        return Program(graph, arguments, batch.rows, for_xla=for_xla), storages

    def _partitioned(self, batch: GlobalBatch, element_spec: Any, compiles: bool) -> _Partitioned:
        trace, team = self._trace(batch, element_spec), self._team
        specs = zip(trace.structured_input_signature[0], batch.is_split, strict=True)
        is_static = any(is_split and spec.shape[0] for spec, is_split in specs)
        rows = batch.rows if is_static else batch.rows is None
        key = id(trace), batch.is_split, rows, compiles and batch.key()
        if key in self._by_trace:
            return self._by_trace[key]
        program, storages = self._planned(trace, batch, compiles)
        if team.workers is not None:
            agreement.refuse_own_input(program.plan.graph)
            agreement.require_same_plan(team.workers, program)
            agreement.take_chiefs_values(team.workers, storages.undistributed)
        self._warn_of_fallbacks(program)
        function = self._compiled_function(program) if compiles else _function(program, team)
        if function is None:
            self._by_trace[key] = self._partitioned(batch, element_spec, False)
        else:
            self._by_trace[key] = _Partitioned(trace, function, storages.accumulators)
        return self._by_trace[key]

    def _compiled_function(self, program: Program) -> Trace | None:
        """None on all workers if any fails: a run that works must not end for the sake of speed."""
        function, failures, workers = None, [""], self._team.workers
        try:
            is_spread = workers is not None
            stretches.compile_all(program.plan, program.schedule, sends_gradients=is_spread)
            function = _function(program, self._team)
        except Exception as error:
            failures = [f"{error!r:.300}"]
        if workers is not None:
            failures = workers.share(self._purpose, failures[0])
        if any(failures):
            warnings.warn(
                f"XLA is left out of {self._purpose}, since preparing it failed: {max(failures)}. "
                "The numbers are right, but the step may be slower.",
                FallbackWarning,
                stacklevel=2,
            )
            return None
        if program.plan.stretches:
            heap.keep_freed_memory()
        return function

    def _warn_of_fallbacks(self, program: Program) -> None:
        large = [one for one in report.fallbacks(program) if one.bytes >= _LARGE_FALLBACK]
        if large and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"In {self._purpose}, {large[0]}, and every replica runs it whole. The numbers "
                "are right, but that part is no faster than on one device. "
                "`mirrorflow.keras.explain` shows the plan.",
                FallbackWarning,
                stacklevel=2,
            )


def _is_steady(batch: GlobalBatch, source: Any) -> bool:
    """Whether batches are dense, and differ at most in their rows."""
    specs = batch.specs(source)
    return all(
        isinstance(spec, tf.TensorSpec) and spec.shape[1:].is_fully_defined() for spec in specs
    )


def _function(program: Program, team: Team) -> Trace:
    _compile_update(program, team)
    return program.function(
        StepExchange(team.devices, team.cross_device_ops, team.workers, team.options, team.tuning)
    )


def _compile_update(program: Program, team: Team) -> None:
    wanted = team.tuning.compile_update
    on_cpus = devices.type_of(team.devices[0]) == "CPU"
    # XLA refuses its scatter when ops must be deterministic. And one compiled update would keep
    # the gradients of all sharded weights until the end of the step.
    gains = on_cpus and not (graphs.must_be_deterministic() or program.plan.weight_splits)
    if wanted or (wanted is None and gains):
        updates.compile_large(program.plan, program.schedule, 0 if wanted else _LARGE_WEIGHT)
