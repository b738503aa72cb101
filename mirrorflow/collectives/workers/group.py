"""Collectives on tensors between the processes of a job, eagerly and in graphs."""

import contextlib
import dataclasses
import functools
import itertools
import math
import os
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from mirrorflow._tf import call_stacks, graphs, session_runs, source_lines
from mirrorflow.cluster import departure, gpu_shares
from mirrorflow.cluster.description import Cluster
from mirrorflow.cluster.health.limits import Limits
from mirrorflow.cluster.meeting import CREATION, Meeting
from mirrorflow.cluster.mpi import world as mpi_world
from mirrorflow.collectives import combine, fusion, naming
from mirrorflow.collectives.sequence import CallSequence
from mirrorflow.collectives.workers import gpu_sums
from mirrorflow.collectives.workers.callers import stack_when_run
from mirrorflow.collectives.workers.link import Link
from mirrorflow.collectives.workers.spread_state import Request
from mirrorflow.collectives.workers.stamps import for_this_graph, stamped
from mirrorflow.collectives.workers.sums.packing import Kind
from mirrorflow.collectives.workers.timed_turns import TimedTurns
from mirrorflow.collectives.workers.turns import Call, Turns
from mirrorflow.core import devices, spans
from mirrorflow.core.options import CommunicationOptions, parse_communication_options
from mirrorflow.core.protocols import BROADCAST, COLLECTIVE, LocalParts
from mirrorflow.core.tuning import Tuning
from mirrorflow.errors import ContextError
from mirrorflow.transports import choice

_COMPRESSIBLE = (tf.float32, tf.float64)
#: Each bucket costs a call of Python, about 0.3 ms.
_SMALLEST_BUCKET, _BUCKET_BYTES = 128 << 10, 8 << 20
_BUCKETS_ON_A_NETWORK = 8

_meetings: dict[Cluster, Meeting] = {}
_links: dict[Hashable, tuple[Link, CallSequence]] = {}


def connect(cluster: Cluster, options: CommunicationOptions, tuning: Tuning) -> "WorkerGroup":
    """A process keeps its connections until it exits, and its strategies share them.

    Call it before asking for logical devices, since it decides which GPUs are this worker's.
    """
    limits = Limits.from_environment()
    limits = dataclasses.replace(limits, timeout=options.timeout_seconds or limits.timeout)
    on_gpus = bool(tf.config.get_visible_devices("GPU"))
    choice.require_possible(cluster, options.implementation, on_gpus=on_gpus)
    if cluster not in _meetings:
        _meetings[cluster] = Meeting(cluster, limits.silence)
    meeting = _meetings[cluster]
    meeting.wait_for_all(limits.timeout)
    gpu_shares.take_share(meeting.views, cluster.rank)
    name, reason = choice.choose(meeting, options.implementation)
    key = cluster, choice.engine_of(name)
    if key not in _links:
        transport, recorder = choice.start(meeting, name, reason), spans.recorder
        watch = meeting.watch
        link = Link(TimedTurns(transport, watch, recorder) if recorder else Turns(transport, watch))
        if not _links:
            departure.on_exit(_leave)
        _links[key] = link, CallSequence()
    return WorkerGroup(name, *_links[key], options, tuning, limits, len({*meeting.machines}) == 1)


def _leave(failure: departure.Failure | None) -> None:
    """The monitors have told the others of a failure, so only a normal end waits for them."""
    together = [failure is None and link.leave() for link, _ in _links.values()]
    mpi_world.end(together=all(together), status=failure.status if failure else 1)


class WorkerGroup:
    """Implements `Workers`."""

    def __init__(
        self,
        transport: str,
        link: Link,
        sequence: CallSequence,
        options: CommunicationOptions,
        tuning: Tuning,
        limits: Limits,
        shares_memory: bool,
    ) -> None:
        self.rank, self.size, self.transport = link.rank, link.size, transport
        self._link = link
        self._sequence = sequence
        self._timeout = limits.timeout
        self.shared_state: Any = None
        self._bytes_per_pack = options.bytes_per_pack
        self._compression, self._shards_weights = tuning.compression, tuning.shard_weights
        self._shares_memory = shares_memory
        self.seed: int = self.share(CREATION, int.from_bytes(os.urandom(7)))[0]

    def share(self, purpose: str, value: Any, **wording: str) -> list[Any]:
        call = self._described(purpose, self._timeout, **wording)
        return stamped(self.shared_state, self._link.share, call, value)

    def from_chief(self, purpose: str, array: Any) -> Any:
        return self._link.from_chief(self._described(purpose, self._timeout), array)

    def part(self, rank: int, cause: str) -> None:
        self._link.watch.part(rank, cause)

    def holding_step(
        self, must_go_on: Callable[[], bool]
    ) -> contextlib.AbstractContextManager[None]:
        return self._link.watch.holding_step(must_go_on, self._timeout)

    def take_charge_of_fault(self) -> bool:
        if has_failed := self._link.has_failed:
            self._link.watch.take_charge()
        return has_failed

    def begin_step(self) -> None:
        if graphs.uses_sessions():
            self._sequence.restart()

    def sum(
        self, purpose: str, values: Sequence[Any], options: Any = None, *, strand: Hashable = None
    ) -> list[Any]:
        return self._sum(purpose, values, options, strand)

    def sum_gradients(self, purpose: str, gradients: Sequence[Any]) -> list[Any]:
        dense = [i for i, gradient in enumerate(gradients) if isinstance(gradient, tf.Tensor)]
        dense.reverse()  # The backward pass yields the last layer's first.
        sent = [_cast(g, self._compression) if self._compresses(g) else g for g in gradients]
        sizes = [fusion.size_in_bytes(gradients[index]) for index in dense]
        capacity = self._bytes_per_pack or _bucket_bytes(sum(sizes), self._shares_memory)
        plan = fusion.plan([[gradients[i]] for i in dense], capacity, math.inf)
        buckets = [[dense[place] for place in bucket] for bucket in plan]
        together = [bucket for bucket in buckets if self._may_overlap(sent[bucket[0]])]
        totals: dict[int, Any] = {}
        if len(together) > 1:
            own = [([sent[i] for i in b], self._compresses(gradients[b[0]])) for b in together]
            indices = itertools.chain(*together)
            totals.update(zip(indices, self._sum_in_series(purpose, own), strict=True))
        for bucket in [*buckets, sorted({*range(len(gradients))} - {*dense})]:
            if bucket and bucket[0] not in totals:
                compressed = self._compresses(gradients[bucket[0]])
                summed = self._sum(purpose, [sent[i] for i in bucket], compressed=compressed)
                totals.update(zip(bucket, summed, strict=True))
        return [_cast(totals[i], gradient.dtype) for i, gradient in enumerate(gradients)]

    def _compresses(self, gradient: Any) -> bool:
        return self._compression is not None and gradient.dtype in _COMPRESSIBLE

    def _may_overlap(self, gradient: tf.Tensor) -> bool:
        """A session may fetch some sums alone, and sharded weights' gradients must not pile up."""
        is_barred = self._shards_weights or graphs.uses_sessions() or self._suits_nccl(gradient)
        return gradient.shape.is_fully_defined() and not is_barred

    def _sum_in_series(
        self, purpose: str, buckets: Sequence[tuple[list[tf.Tensor], bool]]
    ) -> list[tf.Tensor]:
        """Each bucket comes with whether it is compressed."""
        call, tensors = self._compared_call(purpose), [t for own, _ in buckets for t in own]
        for tensor in tensors:
            combine.require_summable(tensor)
        kinds = [
            ([Kind(np.dtype(t.dtype.as_numpy_dtype), tuple(t.shape)) for t in own], compressed)
            for own, compressed in buckets
        ]
        series = self._link.series(kinds, self._bytes_per_pack)

        def begin(_: Any) -> list[Any]:
            return [stamped(self.shared_state, series.begin, call)]

        def send(arrays: list[Any]) -> list[Any]:
            series.send(arrays)
            return [True]

        if tf.executing_eagerly():  # No tensor would hold the ticket, only a copy of it.
            at_once = functools.partial(stamped, self.shared_state, series.at_once, call)
            return self._run(purpose, at_once, tensors, tensors)
        flag = [tf.TensorSpec([], tf.bool)]
        ticket = self._run(purpose, begin, [], flag)
        for own, _ in buckets:
            self._run(purpose, send, own, flag)
        totals = self._run(purpose, lambda _: series.receive(), ticket, tensors)
        return [*map(combine.shaped_like, totals, tensors)]

    def _sum(
        self,
        purpose: str,
        values: Sequence[Any],
        options: Any = None,
        strand: Hashable = None,
        *,
        compressed: bool = False,
    ) -> list[Any]:
        call = self._compared_call(purpose, options)
        most = parse_communication_options(options).bytes_per_pack or self._bytes_per_pack
        results = list(values)
        dense = {i: value for i, value in enumerate(values) if isinstance(value, tf.Tensor)}
        for value in dense.values():
            combine.require_summable(value)
        on_gpu = {i: value for i, value in dense.items() if self._suits_nccl(value)}
        on_host = {i: value for i, value in dense.items() if i not in on_gpu}
        for group, add in (on_host, self._link.sum), (on_gpu, self._link.sum_on_gpu):
            fn = functools.partial(
                stamped, self.shared_state, add, call, compressed=compressed, most_fused=most
            )
            totals = self._same_shapes(purpose, fn, [*group.values()], strand, group is on_gpu)
            for index, total in zip(group, totals, strict=True):
                results[index] = total
        others = [index for index in range(len(values)) if index not in dense]
        columns = self.collect(purpose, [values[index] for index in others], options)
        for index, column in zip(others, columns, strict=True):
            results[index] = combine.total(column)
        return results

    def reduce_scatter(
        self, purpose: str, flats: Sequence[tf.Tensor], *, are_gradients: bool
    ) -> list[tf.Tensor]:
        compresses = are_gradients and self._compression is not None
        sent = [
            tf.cast(flat, self._compression) if compresses and flat.dtype in _COMPRESSIBLE else flat
            for flat in flats
        ]
        totals = self._in_buckets(purpose, self._link.reduce_scatter, sent)
        return [tf.cast(total, flat.dtype) for total, flat in zip(totals, flats, strict=True)]

    def gather_alike(self, purpose: str, flats: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        return self._in_buckets(purpose, self._link.gather_alike, flats)

    def _in_buckets(
        self, purpose: str, collective: Callable[..., Any], flats: Sequence[tf.Tensor]
    ) -> list[tf.Tensor]:
        results, capacity = list(flats), self._bytes_per_pack or _BUCKET_BYTES
        for bucket in fusion.plan([[flat] for flat in flats], capacity, math.inf):
            own = [flats[index] for index in bucket]
            fn = functools.partial(stamped, self.shared_state, collective, self._call(purpose))
            received = self._run(purpose, fn, own, own, on_gpu=self._suits_nccl(own[0]))
            for index, result in zip(bucket, received, strict=True):
                results[index] = result
        return results

    def collect(self, purpose: str, values: Sequence[Any], options: Any = None) -> list[list[Any]]:
        if not values:
            return []
        tensors = tf.nest.flatten(list(values), expand_composites=True)
        call, link = self._compared_call(purpose, options), self._link

        def of_others(arrays: list[Any]) -> list[Any]:
            rows = stamped(self.shared_state, link.gather, call, arrays)
            return [array for rank, row in enumerate(rows) if rank != link.rank for array in row]

        like = tensors * (self.size - 1)
        received = self._run(purpose, of_others, tensors, like)
        for tensor, own in zip(received, like, strict=True):
            tensor.set_shape(combine.any_sizes(own.shape))
        starts = range(0, len(received), len(tensors))
        rows = [combine.rebuilt(values, received[start:]) for start in starts]
        rows.insert(self.rank, list(values))
        return [list(column) for column in zip(*rows, strict=True)]

    def broadcast(
        self,
        purpose: str,
        tensors: Sequence[tf.Tensor],
        root: int = 0,
        *,
        strand: Hashable = None,
        **wording: str,
    ) -> list[tf.Tensor]:
        call = self._compared_call(purpose, **wording)
        fn = functools.partial(self._link.broadcast, call, root=root)
        return self._same_shapes(purpose, fn, tensors, strand, label=BROADCAST)

    def start_scatter(self, purpose: str, messages: Any, size: int) -> Callable[[], Any]:
        return self._link.scatters.start(Call(purpose, timeout=self._timeout), messages, size)

    def in_order(
        self,
        purpose: str,
        fn: Callable[[list[Any]], Sequence[Any]],
        tensors: Sequence[tf.Tensor],
        dtypes: Sequence[tf.DType],
        strand: Hashable,
    ) -> list[tf.Tensor]:
        self._call(purpose)  # It refuses where no collective can run.
        with graphs.unrecorded(), naming.scope(purpose), session_runs.labelled(COLLECTIVE):
            return self._sequence.call(for_this_graph(fn), tensors, dtypes, strand=strand)

    def register(self, parts: LocalParts, owner: object) -> int:
        spread_state = self._link.spread_state
        spread_state.discard(self.share("the creation of sharded state", spread_state.unwanted()))
        return spread_state.add(parts, owner)

    def fetch(self, purpose: str, ticket: int) -> list[tf.Tensor]:
        parts = self._link.request(self._call(purpose), Request(False, ticket))
        return [*map(tf.convert_to_tensor, parts)]

    def deliver(self, purpose: str, ticket: int, whole: tf.Tensor) -> None:
        self._link.request(self._call(purpose), Request(True, ticket), graphs.array_of(whole))

    def _compared_call(self, purpose: str, options: Any = None, **wording: str) -> Call:
        """For values that a like call could get instead, if the user's program swaps the two."""
        call = self._call(purpose, options, **wording)
        if call_stacks.is_ignored():
            return call
        return dataclasses.replace(call, stack=stack_when_run(self._sequence), kind=purpose)

    def _call(self, purpose: str, options: Any = None, **wording: str) -> Call:
        if graphs.is_compiling():
            raise ContextError(
                f"Expected uncompiled code for {purpose}, but this is inside a function with "
                "`jit_compile=True`, which cannot reach other workers. Compile only the work "
                "between collectives."
            )
        graphs.mark_unsaveable(
            f"This function was traced to wait for other workers at {purpose}, and a SavedModel "
            "runs on one replica. Save the function that each replica runs instead."
        )
        if graphs.uses_sessions():  # Two that look alike may start in either order.
            graph = graphs.current_graph()
            made = graph.get_collection_ref((id(self._link), "collectives")) if graph else []
            made.append(None)
            purpose += f", the graph's collective number {len(made)}"
        options = parse_communication_options(options)
        if (asked := options.implementation.name.lower()) not in ("auto", self.transport):
            raise ValueError(
                f"Expected the strategy's transport, {self.transport}, in the `options` of "
                f"{purpose}, received {asked}. Give it to the strategy's constructor instead."
            )
        return self._described(purpose, options.timeout_seconds or self._timeout, **wording)

    def _described(self, purpose: str, timeout: float, **wording: Any) -> Call:
        return Call(purpose, timeout=timeout, line=source_lines.of_caller(), **wording)

    def _suits_nccl(self, value: tf.Tensor) -> bool:
        if not (self.transport == "nccl" and value.dtype in gpu_sums.DTYPES):
            return False
        # Scalars are quicker in the header that every collective has anyway.
        return devices.type_of(devices.current()) == "GPU" and value.shape.rank != 0

    def _same_shapes(
        self,
        purpose: str,
        fn: Callable[[list[Any]], Sequence[Any]],
        tensors: Sequence[tf.Tensor],
        strand: Hashable,
        on_gpu: bool = False,
        label: str = COLLECTIVE,
    ) -> list[tf.Tensor]:
        if not tensors:
            return []
        results = self._run(purpose, fn, tensors, tensors, label, strand=strand, on_gpu=on_gpu)
        for result, tensor in zip(results, tensors, strict=True):
            result.set_shape(tensor.shape)
        return results

    def _run(
        self,
        purpose: str,
        fn: Callable[[list[Any]], Sequence[Any]],
        tensors: Sequence[tf.Tensor],
        like: Sequence[tf.Tensor],
        label: str = COLLECTIVE,
        **how: Any,
    ) -> list[tf.Tensor]:
        for tensor in tensors:
            if not tensor.dtype.is_numpy_compatible:
                raise TypeError(
                    f"Expected numbers, booleans or strings to send to other workers, received "
                    f"dtype {tensor.dtype.name}, which has a meaning in one process only. Send "
                    "the values that it holds."
                )
        dtypes = [tensor.dtype for tensor in like]
        with graphs.unrecorded(), naming.scope(purpose), session_runs.labelled(label):
            return self._sequence.call(for_this_graph(fn), tensors, dtypes, **how)


def _bucket_bytes(total: int, shares_memory: bool) -> int:
    """Copies in memory take the cores that would compute meanwhile, so those go in few buckets."""
    wanted = _BUCKET_BYTES if shares_memory else total // _BUCKETS_ON_A_NETWORK
    return min(max(wanted, _SMALLEST_BUCKET), _BUCKET_BYTES)


def _cast(gradient: Any, dtype: Any) -> Any:
    if isinstance(gradient, tf.IndexedSlices):
        values = tf.cast(gradient.values, dtype)
        return tf.IndexedSlices(values, gradient.indices, gradient.dense_shape)
    return tf.cast(gradient, dtype)
