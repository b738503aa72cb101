"""Collectives through TensorFlow's own ops: a ring over gRPC, or NCCL between GPUs."""

import functools
import queue
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar, cast

import numpy as np
import tensorflow as tf

from mirrorflow._tf.collective_runtime import CollectiveRuntime
from mirrorflow.cluster.description import Cluster
from mirrorflow.errors import WorkerError
from mirrorflow.transports.protocol import NCCL_DEVICE, Array, Finish, Patience, rounded_up

T = TypeVar("T")

_HOST = "CPU:0"
_PATIENCE_SECONDS = 0.05
#: The keys of the groups of all workers. Those above pair worker 0 with one other.
_ALL_HOSTS, _ALL_GPUS = 1, 2


class _OpThread:
    """Runs actions in turn. It is a daemon, since an op may wait for a worker that is lost."""

    def __init__(self, name: str) -> None:
        self._requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
        threading.Thread(target=self._serve, name=name, daemon=True).start()

    def start(self, action: Callable[..., Any], *arguments: Any) -> queue.SimpleQueue[Any]:
        """The action's result, or its exception, arrives in the queue."""
        replies: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._requests.put((action, arguments, replies))
        return replies

    def _serve(self) -> None:
        while True:
            action, arguments, replies = self._requests.get()
            try:
                replies.put(action(*arguments))
            except Exception as error:
                replies.put(error)
            del arguments, replies


class RingTransport:
    """Implements `Transport`. Ops run on a thread, so that the caller can give up a wait."""

    def __init__(self, cluster: Cluster) -> None:
        self.rank, self.size = cluster.rank, cluster.size
        self._runtime = CollectiveRuntime([*map(str, cluster.addresses)], cluster.rank)
        self._keys: dict[int, dict[Hashable, list[Any]]] = {}
        self._collectives = _OpThread("mirrorflow-ring")
        self._scatters = _OpThread("mirrorflow-scatter")

    def gather(self, words: Array | tf.Tensor, patience: Patience) -> Any:
        return self._run(patience, self._rows, "CollectiveGatherV2", words, 1)

    def broadcast(self, words: Array, root: int, patience: Patience) -> Array:
        return self._run(patience, self._broadcast, words, root)

    def sum(self, values: Array | tf.Tensor, patience: Patience) -> Any:
        return self._run(patience, self._sum, values)

    def start_sum(self, values: Array) -> Finish:
        return functools.partial(self._result, self._collectives.start(self._sum, values))

    def reduce_scatter(self, values: Array | tf.Tensor, patience: Patience) -> Any:
        """TensorFlow's own op works only with NCCL. This sends as many bytes."""
        terms = self._run(patience, self._rows, "CollectiveAllToAllV2", values, self.size)
        with tf.device(_device_of(values)):
            dtype = tf.as_dtype(values.dtype)
            wide = tf.cast(terms, tf.float32) if dtype.size < tf.float32.size else terms
            total = tf.cast(tf.reduce_sum(wide, 0), dtype)
        return np.asarray(total) if isinstance(values, np.ndarray) else total

    def start_scatter(self, messages: Sequence[Array] | None, size: int) -> Finish:
        return functools.partial(self._result, self._scatters.start(self._scatter, messages, size))

    def _rows(self, op: str, values: Array | tf.Tensor, chunks: int) -> Any:
        """A row from each worker, by an op that only moves the `chunks` of their values."""
        device, dtype = _device_of(values), tf.as_dtype(values.dtype)
        # TensorFlow would tell NCCL that bfloat16 is float32.
        sent = tf.float16 if dtype == tf.bfloat16 else dtype
        group = self._group(_ALL_HOSTS if device == _HOST else _ALL_GPUS, op, *values.shape, sent)
        if isinstance(values, np.ndarray):
            inputs = [self._adopt(values.view(sent.as_numpy_dtype).reshape(chunks, -1)), *group]
            return np.asarray(self._execute(op, inputs, sent, Nordering_token=0)).view(values.dtype)
        with tf.device(device):
            inputs = [self._adopt(tf.reshape(tf.bitcast(values, sent), [chunks, -1])), *group]
            return tf.bitcast(self._execute(op, inputs, sent, device, Nordering_token=0), dtype)

    def _broadcast(self, words: Array, root: int, group_key: int = _ALL_HOSTS) -> Array:
        group = self._group(group_key, "broadcast", len(words), root)
        if root == self.rank:
            self._execute("CollectiveBcastSendV2", [self._adopt(words), *group], tf.int64)
            return words
        inputs = [*group, self._adopt(np.array(words.shape, np.int64))]
        return np.asarray(
            self._execute(
                "CollectiveBcastRecvV2", inputs, tf.int64, Tshape=tf.int64.as_datatype_enum
            )
        )

    def _scatter(self, messages: Sequence[Array] | None, size: int) -> Array:
        """TensorFlow has no such op, so each message is a broadcast in a group of two."""

        def words_for(count: int) -> Array:
            return np.zeros(rounded_up(count // 8 + 1), np.int64)

        if messages is None:
            return self._broadcast(words_for(size), 0, _ALL_GPUS + self.rank).view(np.uint8)[:size]
        for rank in range(1, self.size):
            words = words_for(len(messages[rank]))
            words.view(np.uint8)[: len(messages[rank])] = messages[rank]
            self._broadcast(words, 0, _ALL_GPUS + rank)
        return messages[0]

    def _sum(self, values: Array | tf.Tensor) -> Any:
        on_host = isinstance(values, np.ndarray)
        device = _device_of(values)
        dtype = tf.as_dtype(values.dtype)
        group = self._group(_ALL_HOSTS if on_host else _ALL_GPUS, "sum", *values.shape, dtype)
        total = self._execute(
            "CollectiveReduceV2",
            [self._adopt(values), *group],
            dtype,
            device,
            merge_op="Add",
            final_op="Id",
            Nordering_token=0,
        )
        return np.asarray(total) if on_host else total

    def _adopt(self, values: Any) -> Any:
        with tf.device(_HOST):
            return self._runtime.adopt(tf.convert_to_tensor(values))

    def _group(self, group_key: int, *shape_of_call: Hashable) -> list[Any]:
        """An instance key cannot change its shape, and is never freed. So like calls share one."""
        known = self._keys.setdefault(group_key, {})
        if shape_of_call not in known:
            numbers = self.size if group_key <= _ALL_GPUS else 2, group_key, len(known) + 1
            known[shape_of_call] = [self._adopt(np.int32(number)) for number in numbers]
        return known[shape_of_call]

    def _execute(
        self, op: str, inputs: list[Any], dtype: tf.DType, device: str = _HOST, **attributes: Any
    ) -> tf.Tensor:
        hint = "ring" if device == _HOST else "nccl"
        return self._runtime.execute(
            op, device, inputs, T=dtype.as_datatype_enum, communication_hint=hint, **attributes
        )

    def _run(self, patience: Patience, action: Callable[..., T], *arguments: Any) -> T:
        return cast(T, self._result(self._collectives.start(action, *arguments), patience))

    def _result(self, replies: queue.SimpleQueue[Any], patience: Patience) -> Any:
        try:
            reply = _await_reply(replies, patience)
        except BaseException:
            self._runtime.abort("A worker gave up waiting.")
            raise
        if isinstance(reply, tf.errors.OpError):
            raise WorkerError(
                f"Expected to reach all {self.size} workers, but a collective failed: "
                f"{reply.message.splitlines()[0]} The output of the other workers may say why."
            ) from reply
        if isinstance(reply, Exception):
            raise reply
        return reply


def _device_of(values: Array | tf.Tensor) -> str:
    return _HOST if isinstance(values, np.ndarray) else NCCL_DEVICE


def _await_reply(replies: queue.SimpleQueue[Any], patience: Patience) -> Any:
    while True:
        try:
            return replies.get(timeout=_PATIENCE_SECONDS)
        except queue.Empty:
            patience()
