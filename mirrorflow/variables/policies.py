"""What `handle`, a read and a write mean for each kind of variable, in each context."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import tensorflow as tf

from mirrorflow._tf import functions, graphs, stack
from mirrorflow._tf.variables import scratch_variable
from mirrorflow.collectives import combine
from mirrorflow.core import context, devices, structure
from mirrorflow.core.options import ReduceOp
from mirrorflow.core.protocols import Peers
from mirrorflow.core.values import PerReplica
from mirrorflow.errors import ContextError
from mirrorflow.variables import writes
from mirrorflow.variables.writes import Aggregation, Effect, Write

_devices_of_later_copies: set[str] = set()


class Components(Protocol):
    """What a policy sees of a variable."""

    values: Sequence[tf.Variable]
    primary: tf.Variable
    devices: Sequence[str]
    name: str
    dtype: tf.DType
    aggregation: Any
    distribute_strategy: Any

    def after(self, results: Sequence[Any]) -> Any:
        """What a write to several components returns."""


def position(variable: Components) -> tuple[int | None, Peers | None]:
    """The component that the context selects, and the peers if it is a replica's."""
    frame = context.frame()
    if frame.strategy is variable.distribute_strategy and not frame.is_whole_step:
        return frame.component, frame.peers
    return None, None


def trace_per_device(copy_devices: Sequence[str]) -> None:
    """Outside `run` the caller's device picks the copy, so one trace cannot serve all of these."""
    if len(copy_devices) > 1:
        _devices_of_later_copies.update(copy_devices[1:])
        graphs.key_traces_by(_device_of_later_copy)


def _device_of_later_copy() -> str | None:
    here = devices.canonical(graphs.calling_device())
    return here if here in _devices_of_later_copies else None


def cannot_export(variable: Components, action: str) -> None:
    if len(variable.values) > 1:
        graphs.mark_unsaveable(
            f"This function was traced to {action} all {len(variable.values)} copies of variable "
            f"{variable.name!r}, and a SavedModel holds one. Save the `tf.function` itself, with "
            "an `input_signature`, instead of a concrete function: it is then traced for one copy."
        )


class Policy:
    """Reads the component that the context selects; subclasses define writes."""

    def component(self, variable: Components) -> tf.Variable:
        """The component behind `handle`."""
        index, _ = position(variable)
        if index is None:
            here = devices.canonical(graphs.calling_device())
            index = variable.devices.index(here) if here in variable.devices else 0
        return variable.values[index]

    def source(self, variable: Components) -> Any:
        """The component, or the tensor, that a read returns."""
        return self.component(variable)

    def whole(self, variable: Components) -> Any:
        """Like `source` in cross-replica context."""
        return variable.values[0]

    def saved(self, variable: Components) -> Any:
        """The value that a checkpoint stores."""
        return self.whole(variable)

    def is_whole_here(self, variable: Components) -> bool:
        """Whether this process's first copy is the only one."""
        return len(variable.values) == 1

    def stand_in(self, variable: Components, writes: Callable[[], bool]) -> tf.Variable:
        """The component for code that knows of one copy only, and perhaps writes it."""
        on_whole = position(variable)[0] is None and not self.is_whole_here(variable)
        if on_whole and (isinstance(self, OnReadPolicy) or writes()):
            raise ContextError(
                f"Expected replica context for a loaded function that changes variable "
                f"{variable.name!r} or needs all its copies, but this is {context.describe()}. "
                "Call it through `strategy.run`, or load the SavedModel outside the scope."
            )
        return self.component(variable)

    def writes_one_copy(self, variable: Components) -> bool:
        """Whether a write, here, goes as it is to the component behind `handle` alone."""
        index, peers = position(variable)
        if index is None:
            return self.is_whole_here(variable)
        return peers is None or peers.size == 1 or self._keeps_replicas_writes(variable)

    def _keeps_replicas_writes(self, variable: Components) -> bool:
        return False

    def write(self, variable: Components, write: Write) -> Any:
        index, peers = position(variable)
        if peers is not None:
            return self.write_in_replica(variable, write, peers)
        if index is not None:
            return write.to(self.component(variable))
        frame = context.frame()
        if frame.replica_context is not None and frame.strategy is not variable.distribute_strategy:
            raise ContextError(
                f"Mixing different tf.distribute.Strategy objects: variable {variable.name!r} "
                f"belongs to {variable.distribute_strategy!r}, but was written in "
                f"{context.describe()}. Create it in the scope of the strategy that runs."
            )
        if isinstance(write.operand, PerReplica):
            raise ValueError(
                f"Expected one value to write to variable {variable.name!r}, received a "
                "per-replica value. Combine it with `strategy.reduce`, or write inside `run`."
            )
        return self.write_whole(variable, write)

    def write_in_replica(self, variable: Components, write: Write, peers: Peers) -> Any:
        return write.to(self.component(variable))

    def write_whole(self, variable: Components, write: Write) -> Any:
        """Writes in cross-replica context, or outside any scope."""
        write = write.evaluated(variable.dtype)
        count = len(variable.values)
        return self._write_each(
            variable, [write.using(structure.select(i, write.operand)) for i in range(count)]
        )

    @staticmethod
    def _write_each(variable: Components, parts: Sequence[Write]) -> Any:
        cannot_export(variable, "write")
        results = []
        for component, device, part in zip(variable.values, variable.devices, parts, strict=True):
            with tf.device(device):
                results.append(part.to(component))
        return variable.after(results)


class OnWritePolicy(Policy):
    """Copies are kept equal: replicas aggregate a write, then each applies the result."""

    def _keeps_replicas_writes(self, variable: Components) -> bool:
        return bool(variable.aggregation == Aggregation.NONE)

    def write_in_replica(self, variable: Components, write: Write, peers: Peers) -> Any:
        if peers.size > 1 and variable.aggregation != Aggregation.NONE:
            write = writes.aggregate(write, variable, peers)
        return write.to(self.component(variable))

    def write_whole(self, variable: Components, write: Write) -> Any:
        """XLA reaches one device, so the other copies follow when its function has returned."""
        if len(variable.values) == 1 or not graphs.is_compiling():
            return super().write_whole(variable, write)
        own = self.component(variable)

        def update_others() -> None:
            cannot_export(variable, "write")
            for component, device in zip(variable.values, variable.devices, strict=True):
                if component is not own:
                    with graphs.unrecorded(), tf.device(device):
                        component.assign(own.value(), read_value=False)

        functions.once_outside_xla(id(own), update_others)
        write = write.evaluated(variable.dtype)
        return variable.after([write.using(structure.select(0, write.operand)).to(own)])


class CentralPolicy(Policy):
    """There is one copy: replicas aggregate a write, and it is applied once."""

    def component(self, variable: Components) -> tf.Variable:
        return variable.values[0]

    def write_in_replica(self, variable: Components, write: Write, peers: Peers) -> Any:
        if peers.size > 1 and variable.aggregation == Aggregation.NONE and write.is_sparse:
            write = write.using(writes.all_slices(write.flattened(variable), peers))
        elif peers.size > 1:
            if variable.aggregation == Aggregation.NONE:
                raise ValueError(
                    f"Expected an `aggregation` on variable {variable.name!r}, which all replicas "
                    "share and write, received NONE. Create it with SUM, MEAN or "
                    "ONLY_FIRST_REPLICA, or write it in cross-replica context."
                )
            write = writes.aggregate(write, variable, peers)
        return peers.agreed(lambda: write.to(variable.values[0]))


class OnReadPolicy(Policy):
    """Each replica keeps its own copy, and the copies are aggregated when read as a whole."""

    def _keeps_replicas_writes(self, variable: Components) -> bool:
        return True

    def source(self, variable: Components) -> Any:
        index, peers = position(variable)
        if index is None:
            return self.whole(variable)
        local = variable.values[index]
        if peers is None or not stack.wants_combined_reads():
            return local
        if variable.aggregation == Aggregation.ONLY_FIRST_REPLICA:
            return peers.collect([local.value()])[0][0]
        return peers.reduce(self._reduce_op(variable), [local.value()])[0]

    def whole(self, variable: Components) -> Any:
        if len(variable.values) == 1 or variable.aggregation == Aggregation.ONLY_FIRST_REPLICA:
            return variable.values[0]
        return combine.reduce(self._reduce_op(variable), self._parts(variable))

    @staticmethod
    def _parts(variable: Components) -> list[tf.Tensor]:
        cannot_export(variable, "read")
        parts = []
        for component, device in zip(variable.values, variable.devices, strict=True):
            with tf.device(device):
                parts.append(component.value())
        return parts

    def write_whole(self, variable: Components, write: Write) -> Any:
        """Changes the copies so that their aggregate changes as one variable would."""
        summed = variable.aggregation == Aggregation.SUM
        linear = summed or variable.aggregation == Aggregation.MEAN
        if self.is_whole_here(variable) or not linear:
            return super().write_whole(variable, write)
        nonlinear = write.effect in (Effect.MIN, Effect.MAX) or (
            write.effect is Effect.SCALE and variable.dtype.is_integer
        )
        if nonlinear:
            write = self._as_assignment(variable, write)
        if not summed or write.effect is Effect.SCALE:
            return super().write_whole(variable, write)
        total = tf.convert_to_tensor(write.values, variable.dtype)
        shares = self._shares(variable, total)
        return self._write_each(variable, [write.using_values(share) for share in shares])

    def _shares(self, variable: Components, total: tf.Tensor) -> Sequence[tf.Tensor]:
        return writes.split_sum(total, len(variable.values))

    def _as_assignment(self, variable: Components, write: Write) -> Write:
        """Applies a scatter to the aggregate, and returns a write of the rows that it touched."""
        write = write.flattened(variable)
        scratch = scratch_variable(self.whole(variable))
        rows = tf.gather_nd(tf.convert_to_tensor(write.to(scratch)), write.coordinates)
        return Write(
            Effect.SET,
            tf.IndexedSlices(rows, write.coordinates),
            lambda component, slices: component.scatter_nd_update(slices.indices, slices.values),
            nd=True,
        )

    @staticmethod
    def _reduce_op(variable: Components) -> Any:
        if variable.aggregation == Aggregation.NONE:
            raise ValueError(
                f"Expected an `aggregation` on sync-on-read variable {variable.name!r} to read it "
                "across replicas, received NONE. Create it with SUM, MEAN or ONLY_FIRST_REPLICA, "
                "or read its copies with `strategy.experimental_local_results`."
            )
        return ReduceOp.from_variable_aggregation(variable.aggregation)


class OneCopyPolicy(Policy):
    """For a SavedModel, or a step that will be partitioned, the variable is one plain copy."""

    def component(self, variable: Components) -> tf.Variable:
        return variable.primary

    def stand_in(self, variable: Components, writes: Callable[[], bool]) -> tf.Variable:
        return variable.primary

    def writes_one_copy(self, variable: Components) -> bool:
        return True

    def write(self, variable: Components, write: Write) -> Any:
        return write.to(variable.primary)
