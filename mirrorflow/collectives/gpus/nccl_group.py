"""Sums and gathers of tensors that stay on the GPU, in the forms that NCCL takes."""

import math
from collections.abc import Callable, Hashable, Sequence

import numpy as np
import tensorflow as tf

from mirrorflow._tf import graphs, session_runs
from mirrorflow.collectives import combine, fusion, naming
from mirrorflow.collectives.gpus.launches import Launch, Launcher
from mirrorflow.collectives.sequence import HOST, CallSequence
from mirrorflow.collectives.workers.link import Link
from mirrorflow.collectives.workers.turns import Call
from mirrorflow.core import devices
from mirrorflow.core.protocols import COLLECTIVE, SharedState
from mirrorflow.transports import ring
from mirrorflow.transports.protocol import NCCL_DEVICE, rounded_up

#: Other dtypes go through host memory.
_DTYPES = (tf.float16, tf.bfloat16, tf.float32, tf.float64)
#: The lengths to which uneven parts are filled up, since each length takes a key for ever.
_LENGTHS = np.unique([rounded_up(count << shift) for count in range(1, 16) for shift in range(40)])

#: Gives every other worker's tensors, in rank order.
HostGather = Callable[[Sequence[tf.Tensor]], list[tf.Tensor]]


def suits(value: tf.Tensor) -> bool:
    # Scalars are quicker in the header that every collective has anyway.
    is_on_gpu = devices.type_of(devices.current()) == "GPU"
    return is_on_gpu and value.dtype in _DTYPES and value.shape.rank != 0


class NcclGroup:
    """For tensors that `suits` accepts, on the nccl transport."""

    def __init__(
        self, link: Link, sequence: CallSequence, state: Callable[[], SharedState | None]
    ) -> None:
        self._launcher = Launcher(link, sequence, state)
        self._rank, self._size = link.rank, link.size

    def sum(
        self,
        call: Call,
        tensors: Sequence[tf.Tensor],
        strand: Hashable,
        capacity: int,
        *,
        compressed: bool,
    ) -> list[tf.Tensor]:
        """Without a `capacity`, each dtype has one pack, whatever a worker's trace knows of sizes.

        Half precision travels as float32, unless `compressed`. bfloat16 always does: TensorFlow
        would tell NCCL that it is float32.
        """
        if not tensors:
            return []
        if capacity:
            buckets = fusion.plan([[tensor] for tensor in tensors], capacity, math.inf)
        else:
            dtypes = dict.fromkeys(tensor.dtype for tensor in tensors)
            buckets = [[i for i, t in enumerate(tensors) if t.dtype == dtype] for dtype in dtypes]
        results = list(tensors)
        with graphs.unrecorded(), tf.device(NCCL_DEVICE):
            packs = [_pack([tensors[i] for i in bucket], compressed) for bucket in buckets]
            totals = self._run(Launch(call, ring.SUM, packs, tensors), strand)
            for bucket, total in zip(buckets, totals, strict=True):
                pieces = _unpack(total, [tensors[index] for index in bucket])
                for index, piece in zip(bucket, pieces, strict=True):
                    results[index] = piece
        return results

    def reduce_scatter(self, call: Call, flats: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """An all-to-all and a sum here, in which half precision adds as float32."""
        with graphs.unrecorded(), tf.device(NCCL_DEVICE):
            chunks = [tf.reshape(flat, [self._size, -1]) for flat in flats]
            tables = self._moved(call, ring.ALL_TO_ALL, chunks)
            wide = [tf.cast(t, tf.float32) if t.dtype.size < tf.float32.size else t for t in tables]
            return [
                tf.cast(tf.reduce_sum(terms, 0), flat.dtype)
                for terms, flat in zip(wide, flats, strict=True)
            ]

    def gather_alike(self, call: Call, flats: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """A row from each worker."""
        with graphs.unrecorded(), tf.device(NCCL_DEVICE):
            return self._moved(call, ring.GATHER, [tf.reshape(flat, [1, -1]) for flat in flats])

    def gather(
        self, call: Call, tensors: Sequence[tf.Tensor], on_host: HostGather
    ) -> list[tf.Tensor]:
        """Like `on_host`, which gets only the shapes of what suits NCCL. Sizes may differ."""
        kept = {index: tensor for index, tensor in enumerate(tensors) if suits(tensor)}
        with graphs.unrecorded():
            shapes = [tf.shape(tensor, tf.int64) for tensor in kept.values()]
            with tf.device(HOST):
                # Workers compare the dtypes and ranks of empty tensors in their place.
                sent = [*tensors, *shapes]
                for index, shape in zip(kept, shapes, strict=True):
                    sent[index] = tf.zeros(tf.zeros_like(shape), kept[index].dtype)
                received = on_host(sent)
                rows = [received[at : at + len(sent)] for at in range(0, len(received), len(sent))]
                rows.insert(self._rank, sent)
                everyones = [[row[at] for row in rows] for at in range(len(tensors), len(sent))]
                sizes = [[tf.reduce_prod(shape) for shape in column] for column in everyones]
                lengths = [*map(_length_for, sizes)]
            with tf.device(NCCL_DEVICE):
                flats = [*map(_filled_up, kept.values(), lengths)]
                tables = self.gather_alike(call, flats)
                for index, table, *columns in zip(kept, tables, everyones, sizes, strict=True):
                    for rank, (shape, size) in enumerate(zip(*columns, strict=True)):
                        if rank != self._rank:
                            rows[rank][index] = tf.reshape(table[rank][:size], shape)
        del rows[self._rank]
        return [tensor for row in rows for tensor in row[: len(tensors)]]

    def _moved(self, call: Call, op: str, tables: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        # TensorFlow would tell NCCL that bfloat16 is float32.
        sent = [tf.bitcast(t, tf.float16) if t.dtype == tf.bfloat16 else t for t in tables]
        results = self._run(Launch(call, op, sent, tables))
        for result, table in zip(results, tables, strict=True):
            result.set_shape([self._size, table.shape[1]])
        return [
            result if result.dtype == table.dtype else tf.bitcast(result, table.dtype)
            for result, table in zip(results, tables, strict=True)
        ]

    def _run(self, launch: Launch, strand: Hashable = None) -> list[tf.Tensor]:
        with naming.scope(launch.call.purpose), session_runs.labelled(COLLECTIVE):
            return self._launcher.run(launch, strand)


def _size_of(tensor: tf.Tensor) -> int | tf.Tensor:
    known = tensor.shape.num_elements()
    return tf.size(tensor, tf.int64) if known is None else int(known)


def _pack(tensors: Sequence[tf.Tensor], compressed: bool) -> tf.Tensor:
    """Flat, and never empty."""
    pack, dtype = tf.reshape(fusion.pack(tensors), [-1]), tensors[0].dtype
    if not any(tensor.shape.num_elements() for tensor in tensors):
        with tf.device(HOST):
            length = tf.maximum(tf.cast(_size_of(pack), tf.int64), 1)
        pack = _filled_up(pack, length)
    is_widened = dtype == tf.bfloat16 or (dtype == tf.float16 and not compressed)
    return tf.cast(pack, tf.float32) if is_widened else pack


def _unpack(pack: tf.Tensor, like: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    sizes = [*map(_size_of, like)]
    pack = tf.cast(pack, like[0].dtype)
    if len(like) == 1 and like[0].shape.num_elements():
        return [tf.reshape(pack, like[0].shape)]
    with tf.device(HOST):
        lengths = tf.convert_to_tensor([*sizes, -1], tf.int64)
    pieces = tf.split(pack, lengths, num=len(like) + 1)[:-1]
    return [
        combine.shaped_like(tf.reshape(piece, tf.shape(tensor)), tensor)
        for piece, tensor in zip(pieces, like, strict=True)
    ]


def _length_for(sizes: Sequence[tf.Tensor]) -> tf.Tensor:
    return tf.reduce_min(tf.where(tf.reduce_max(sizes) <= _LENGTHS, _LENGTHS, _LENGTHS[-1]))


def _filled_up(tensor: tf.Tensor, length: tf.Tensor) -> tf.Tensor:
    size = _size_of(tensor)
    with tf.device(HOST):
        missing = tf.reshape(length - size, [1])
    return tf.concat([tf.reshape(tensor, [-1]), tf.zeros(missing, tensor.dtype)], 0)
