"""Collectives on tensors between the processes of a job, eagerly and in graphs."""

import contextlib
import dataclasses
import functools
import math
import os
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import tensorflow as tf

from mirrorflow._tf import graphs
from mirrorflow.cluster import departure, gpu_shares
from mirrorflow.cluster.description import Cluster
from mirrorflow.cluster.health.limits import Limits
from mirrorflow.cluster.meeting import CREATION, Meeting
from mirrorflow.cluster.mpi import world as mpi_world
from mirrorflow.collectives import combine, fusion
from mirrorflow.collectives.gpus import nccl_group
from mirrorflow.collectives.local import nccl
from mirrorflow.collectives.sequence import CallSequence
from mirrorflow.collectives.workers.calls import Calls, sent_dtypes
from mirrorflow.collectives.workers.link import Link
from mirrorflow.collectives.workers.spread_state import Request
from mirrorflow.collectives.workers.sums import gradients as gradient_sums
from mirrorflow.collectives.workers.timed_turns import TimedTurns
from mirrorflow.collectives.workers.turns import Call, Turns
from mirrorflow.core import spans
from mirrorflow.core.options import CommunicationOptions, parse_communication_options
from mirrorflow.core.protocols import BROADCAST, LocalParts
from mirrorflow.core.tuning import Tuning
from mirrorflow.transports import choice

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
    return WorkerGroup(name, *_links[key], options, tuning, limits, meeting.shares_memory)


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
        self.shared_state: Any = None
        self._bytes_per_pack = options.bytes_per_pack
        self._tuning = tuning
        self._calls = Calls(sequence, transport, limits.timeout, lambda: self.shared_state)
        self._gpus = nccl_group.NcclGroup(link, sequence, self._calls.state)
        self._gradients = gradient_sums.GradientSums(
            self._calls, link, self._sum, tuning.compression, options.bytes_per_pack
        )
        self._bucket_bytes = options.bytes_per_pack or (
            nccl.BUCKET_BYTES if transport == "nccl" else gradient_sums.LARGEST_BUCKET
        )
        # Copies in memory take the cores that would compute meanwhile, so few buckets are best.
        self._has_small_buckets = not (shares_memory or self._bytes_per_pack)
        self.seed: int = self.share(CREATION, int.from_bytes(os.urandom(7)))[0]

    def share(self, purpose: str, value: Any, **wording: str) -> list[Any]:
        call = self._calls.described(purpose, None, **wording)
        return self._calls.stamped(self._link.share, call, value)

    def from_chief(self, purpose: str, array: Any) -> Any:
        return self._link.from_chief(self._calls.described(purpose), array)

    def part(self, rank: int, cause: str) -> None:
        self._link.watch.part(rank, cause)

    def holding_step(
        self, must_go_on: Callable[[], bool]
    ) -> contextlib.AbstractContextManager[None]:
        return self._link.watch.holding_step(must_go_on, self._calls.timeout)

    def take_charge_of_fault(self) -> bool:
        if has_failed := self._link.has_failed:
            self._link.watch.take_charge()
        return has_failed

    def begin_step(self) -> None:
        if graphs.uses_sessions():
            self._calls.sequence.restart()

    def sum(
        self, purpose: str, values: Sequence[Any], options: Any = None, *, strand: Hashable = None
    ) -> list[Any]:
        return self._sum(purpose, values, options, strand)

    def sum_gradients(self, purpose: str, gradients: Sequence[Any]) -> list[Any]:
        # NCCL's ops are part of the graph, and sharded weights' gradients must not pile up.
        overlaps = not (self.transport == "nccl" or self._tuning.shard_weights)
        is_small = overlaps and self._has_small_buckets
        capacity = gradient_sums.network_bucket(gradients) if is_small else self._bucket_bytes
        return self._gradients.sum(purpose, gradients, capacity, overlaps=overlaps)

    def _sum(
        self,
        purpose: str,
        values: Sequence[Any],
        options: Any = None,
        strand: Hashable = None,
        *,
        compressed: bool = False,
    ) -> list[Any]:
        call = self._calls.compared(purpose, options)
        most = parse_communication_options(options).bytes_per_pack or self._bytes_per_pack
        results = list(values)
        dense = {i: value for i, value in enumerate(values) if isinstance(value, tf.Tensor)}
        for value in dense.values():
            combine.require_summable(value)
        on_gpu = {i: value for i, value in dense.items() if self._suits_nccl(value)}
        on_host = {i: value for i, value in dense.items() if i not in on_gpu}
        fn = functools.partial(
            self._calls.stamped, self._link.sum, call, compressed=compressed, most_fused=most
        )
        totals = self._calls.run_alike(purpose, fn, [*on_host.values()], strand)
        totals += self._gpus.sum(call, [*on_gpu.values()], strand, most, compressed=compressed)
        for index, total in zip([*on_host, *on_gpu], totals, strict=True):
            results[index] = total
        others = [index for index in range(len(values)) if index not in dense]
        columns = self.collect(purpose, [values[index] for index in others], options)
        for index, column in zip(others, columns, strict=True):
            results[index] = combine.total(column)
        return results

    def reduce_scatter(
        self, purpose: str, flats: Sequence[tf.Tensor], *, are_gradients: bool
    ) -> list[tf.Tensor]:
        compression = self._tuning.compression if are_gradients else None
        sent = [gradient_sums.compressed(flat, compression) for flat in flats]
        totals = self._in_buckets(
            purpose, self._link.reduce_scatter, self._gpus.reduce_scatter, sent
        )
        return [tf.cast(total, flat.dtype) for total, flat in zip(totals, flats, strict=True)]

    def gather_alike(self, purpose: str, flats: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        return self._in_buckets(purpose, self._link.gather_alike, self._gpus.gather_alike, flats)

    def _in_buckets(
        self,
        purpose: str,
        on_host: Callable[..., Any],
        on_gpu: Callable[..., Any],
        flats: Sequence[tf.Tensor],
    ) -> list[tf.Tensor]:
        results = list(flats)
        for bucket in fusion.plan([[flat] for flat in flats], self._bucket_bytes, math.inf):
            own, call = [flats[index] for index in bucket], self._calls.checked(purpose)
            if self._suits_nccl(own[0]):
                received = on_gpu(call, own)
            else:
                fn = functools.partial(self._calls.stamped, on_host, call)
                received = self._calls.run(purpose, fn, own, sent_dtypes(own))
            for index, result in zip(bucket, received, strict=True):
                results[index] = result
        return results

    def collect(self, purpose: str, values: Sequence[Any], options: Any = None) -> list[list[Any]]:
        if not values:
            return []
        tensors = tf.nest.flatten(list(values), expand_composites=True)
        call, link = self._calls.compared(purpose, options), self._link

        def of_others(arrays: list[Any]) -> list[Any]:
            rows = self._calls.stamped(link.gather, call, arrays)
            return [array for rank, row in enumerate(rows) if rank != link.rank for array in row]

        def on_host(sent: Sequence[tf.Tensor]) -> list[tf.Tensor]:
            return self._calls.run(purpose, of_others, sent, sent_dtypes(sent) * (self.size - 1))

        uses_nccl = any(map(self._suits_nccl, tensors))
        received = self._gpus.gather(call, tensors, on_host) if uses_nccl else on_host(tensors)
        for tensor, own in zip(received, tensors * (self.size - 1), strict=True):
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
        call = self._calls.compared(purpose, **wording)
        fn = functools.partial(self._link.broadcast, call, root=root)
        return self._calls.run_alike(purpose, fn, tensors, strand, label=BROADCAST)

    def start_scatter(self, purpose: str, messages: Any, size: int) -> Callable[[], Any]:
        return self._link.scatters.start(Call(purpose, timeout=self._calls.timeout), messages, size)

    def in_order(
        self,
        purpose: str,
        fn: Callable[[list[Any]], Sequence[Any]],
        tensors: Sequence[tf.Tensor],
        dtypes: Sequence[tf.DType],
        strand: Hashable,
    ) -> list[tf.Tensor]:
        self._calls.checked(purpose)
        return self._calls.run(purpose, fn, tensors, dtypes, strand)

    def register(self, parts: LocalParts, owner: object) -> int:
        spread_state = self._link.spread_state
        spread_state.discard(self.share("the creation of sharded state", spread_state.unwanted()))
        return spread_state.add(parts, owner)

    def fetch(self, purpose: str, ticket: int) -> list[tf.Tensor]:
        parts = self._link.request(self._calls.checked(purpose), Request(False, ticket))
        return [*map(tf.convert_to_tensor, parts)]

    def deliver(self, purpose: str, ticket: int, whole: tf.Tensor) -> None:
        self._link.request(
            self._calls.checked(purpose), Request(True, ticket), graphs.array_of(whole)
        )

    def _suits_nccl(self, value: tf.Tensor) -> bool:
        return self.transport == "nccl" and nccl_group.suits(value)
