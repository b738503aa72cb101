"""Sums a step's gradients in buckets, each of which leaves as soon as it is ready."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from mirrorflow._tf import graphs
from mirrorflow.collectives import combine, fusion
from mirrorflow.collectives.workers.calls import Calls
from mirrorflow.collectives.workers.link import Link
from mirrorflow.collectives.workers.sums.packing import Kind

#: A bucket costs a call of Python, about 0.3 ms. The smallest takes 1 ms at 1 Gbit/s.
_SMALLEST_BUCKET, LARGEST_BUCKET = 128 << 10, 8 << 20
#: The link is idle until the first is ready, and the core while the last travels.
_BUCKETS_ON_A_NETWORK = 8
_COMPRESSIBLE = (tf.float32, tf.float64)


def network_bucket(gradients: Sequence[Any]) -> int:
    """In bytes."""
    total = sum(fusion.size_in_bytes(one) for one in gradients if isinstance(one, tf.Tensor))
    return min(max(total // _BUCKETS_ON_A_NETWORK, _SMALLEST_BUCKET), LARGEST_BUCKET)


def compressed(gradient: Any, compression: str | None) -> Any:
    return _cast(gradient, compression) if _is_compressed(gradient, compression) else gradient


class GradientSums:
    """`sum_alone` takes a purpose, some gradients and `compressed`, and waits for their sums."""

    def __init__(
        self,
        calls: Calls,
        link: Link,
        sum_alone: Callable[..., list[Any]],
        compression: str | None,
        most_fused: int,
    ) -> None:
        self._calls, self._link, self._sum_alone = calls, link, sum_alone
        self._compression, self._most_fused = compression, most_fused

    def sum(
        self, purpose: str, gradients: Sequence[Any], capacity: int, *, overlaps: bool
    ) -> list[Any]:
        dense = [i for i, gradient in enumerate(gradients) if isinstance(gradient, tf.Tensor)]
        dense.reverse()  # The backward pass yields the last layer's first.
        plan = fusion.plan([[gradients[index]] for index in dense], capacity, math.inf)
        buckets = [[dense[place] for place in bucket] for bucket in plan]
        sent = [compressed(gradient, self._compression) for gradient in gradients]

        def of(bucket: list[int]) -> tuple[list[Any], bool]:
            is_compressed = _is_compressed(gradients[bucket[0]], self._compression)
            return [sent[index] for index in bucket], is_compressed

        static = [bucket for bucket in buckets if sent[bucket[0]].shape.is_fully_defined()]
        totals: dict[int, Any] = {}
        # A session may fetch some of the sums alone.
        if overlaps and len(static) > 1 and not graphs.uses_sessions():
            summed = self._in_series(purpose, [*map(of, static)])
            totals.update(zip(itertools.chain(*static), summed, strict=True))
        for bucket in [*buckets, sorted({*range(len(gradients))} - {*dense})]:
            if bucket and bucket[0] not in totals:
                own, is_compressed = of(bucket)
                summed = self._sum_alone(purpose, own, compressed=is_compressed)
                totals.update(zip(bucket, summed, strict=True))
        return [_cast(totals[index], one.dtype) for index, one in enumerate(gradients)]

    def _in_series(
        self, purpose: str, buckets: Sequence[tuple[list[tf.Tensor], bool]]
    ) -> list[tf.Tensor]:
        calls, tensors = self._calls, [tensor for own, _ in buckets for tensor in own]
        call = calls.compared(purpose)
        for tensor in tensors:
            combine.require_summable(tensor)
        kinds = [([*map(_kind_of, own)], is_compressed) for own, is_compressed in buckets]
        series = self._link.series(kinds, self._most_fused)
        if tf.executing_eagerly():  # An eager tensor would hold only a copy of the ticket.
            at_once = functools.partial(calls.stamped, series.at_once, call)
            return calls.run_alike(purpose, at_once, tensors)

        def send(arrays: list[Any]) -> list[Any]:
            series.send(arrays)
            return [np.array(True)]

        ticket = calls.run(purpose, lambda _: [calls.stamped(series.begin, call)], [], [tf.bool])
        for own, _ in buckets:
            calls.run(purpose, send, own, [tf.bool])
        totals = calls.run(purpose, lambda _: series.receive(), ticket, [t.dtype for t in tensors])
        return [*map(combine.shaped_like, totals, tensors)]


def _kind_of(tensor: tf.Tensor) -> Kind:
    return Kind(np.dtype(tensor.dtype.as_numpy_dtype), tuple(tensor.shape))


def _is_compressed(gradient: Any, compression: str | None) -> bool:
    return compression is not None and gradient.dtype in _COMPRESSIBLE


def _cast(gradient: Any, dtype: Any) -> Any:
    if isinstance(gradient, tf.IndexedSlices):
        values = tf.cast(gradient.values, dtype)
        return tf.IndexedSlices(values, gradient.indices, gradient.dense_shape)
    return tf.cast(gradient, dtype)
