"""The collectives of a partitioned step, which makes them for all local replicas at once."""

from collections.abc import Sequence

import tensorflow as tf

from mirrorflow._tf import call_stacks
from mirrorflow.collectives import combine, pieces
from mirrorflow.collectives.cross_device_ops import CrossDeviceOps
from mirrorflow.collectives.local.all_reduce import BalancedAllReduce, Parts
from mirrorflow.collectives.pieces import Cut
from mirrorflow.core import structure
from mirrorflow.core.options import CommunicationOptions, ReduceOp
from mirrorflow.core.protocols import Workers
from mirrorflow.core.tuning import Tuning
from mirrorflow.core.values import PerReplica


class StepExchange:
    """Implements `partition.storage.Exchange`."""

    def __init__(
        self,
        devices: Sequence[str],
        local_ops: CrossDeviceOps,
        workers: Workers | None,
        options: CommunicationOptions | None,
        tuning: Tuning,
    ) -> None:
        rank, count = (0, 1) if workers is None else (workers.rank, workers.size)
        self.devices, self.size = devices, count * len(devices)
        self.replicas = range(rank * len(devices), (rank + 1) * len(devices))
        # An all-reduce would give every replica the whole gradient of a sharded weight.
        is_direct = isinstance(local_ops, BalancedAllReduce) or tuning.shard_weights
        self.adds_in_place = workers is None and is_direct
        self._local_ops, self._workers, self._options = local_ops, workers, options
        self._compresses = tuning.compression is not None

    @call_stacks.ignored()
    def sum(self, columns: Sequence[Parts], are_gradients: Sequence[bool]) -> list[Parts]:
        totals = self._local_sums(columns)
        if self._workers is None:
            return totals
        # Other sums share the gradients' buckets, unless those lose precision on the way.
        joins = any(are_gradients) and not self._compresses
        gradients = [i for i, is_gradient in enumerate(are_gradients) if is_gradient or joins][::-1]
        others = sorted({*range(len(columns))} - {*gradients})
        with tf.device(self.devices[0]):
            results = [
                *self._workers.sum("a sum in a step", [totals[i][0] for i in others]),
                *self._workers.sum_gradients(
                    "a sum of gradients", [totals[i][0] for i in gradients]
                ),
            ]
        by_index = dict(zip(others + gradients, results, strict=True))
        return [[by_index[index]] * len(self.devices) for index in range(len(columns))]

    @call_stacks.ignored()
    def sum_pieces(
        self, columns: Sequence[Parts], cuts: Sequence[Cut], *, are_gradients: bool
    ) -> list[Parts]:
        assert self._workers is not None
        terms = [total[0] for total in self._local_sums(columns)]
        with tf.device(self.devices[0]):
            purpose = "a reduce-scatter in a step"
            return [
                *pieces.summed(self._workers, purpose, terms, cuts, are_gradients=are_gradients)
            ]

    @call_stacks.ignored()
    def join_pieces(self, columns: Sequence[Parts], cuts: Sequence[Cut]) -> list[tf.Tensor]:
        with tf.device(self.devices[0]):
            return pieces.joined(self._workers, "a gather of pieces in a step", columns, cuts)

    def _local_sums(self, columns: Sequence[Parts]) -> list[Parts]:
        if len(self.devices) == 1 or not columns:
            return list(columns)
        values = [PerReplica([*map(combine.placed, self.devices, parts)]) for parts in columns]
        pairs = [(value, value) for value in values]
        totals = self._local_ops.batch_reduce(ReduceOp.SUM, pairs, self._options)
        count = len(self.devices)
        return [[structure.select(local, total) for local in range(count)] for total in totals]

    @call_stacks.ignored()
    def collect(self, columns: Sequence[Parts]) -> list[Parts]:
        if self._workers is None:
            return list(columns)
        own = [part for column in columns for part in column]
        with tf.device(self.devices[0]):
            by_worker = iter(self._workers.collect("a gather in a step", own))
        tables = [[next(by_worker) for _ in column] for column in columns]
        return [[part for row in zip(*table, strict=True) for part in row] for table in tables]
