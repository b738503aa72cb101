"""Collectives through TensorFlow's own ops: a ring over gRPC, or NCCL between GPUs."""

import queue
import threading
from collections.abc import Callable, Hashable
from typing import Any, TypeVar, cast

import numpy as np
import tensorflow as tf

from mirrorflow._tf.collective_runtime import CollectiveRuntime
from mirrorflow.cluster.description import Cluster
from mirrorflow.errors import WorkerError
from mirrorflow.transports.protocol import NCCL_DEVICE, Array, Patience

T = TypeVar("T")

_HOST = "CPU:0"
_PATIENCE_SECONDS = 0.05


class RingTransport:
    """Implements `Transport`. Ops run on a thread, so that the caller can give up a wait."""

    def __init__(self, cluster: Cluster) -> None:
        self.rank, self.size = cluster.rank, cluster.size
        self._runtime = CollectiveRuntime([*map(str, cluster.addresses)], cluster.rank)
        self._keys: dict[Hashable, list[Any]] = {}
        self._requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._replies: queue.SimpleQueue[Any] = queue.SimpleQueue()
        threading.Thread(target=self._serve, name="mirrorflow-ring", daemon=True).start()

    def gather(self, words: Array, patience: Patience) -> Array:
        return self._run(patience, self._gather, words).reshape(self.size, -1)

    def broadcast(self, words: Array, root: int, patience: Patience) -> Array:
        return self._run(patience, self._broadcast, words, root)

    def sum(self, values: Array | tf.Tensor, patience: Patience) -> Any:
        return self._run(patience, self._sum, values)

    def _gather(self, words: Array) -> Array:
        inputs = [self._adopt(words), *self._group("gather", len(words))]
        return np.asarray(self._execute("CollectiveGatherV2", inputs, tf.int64, Nordering_token=0))

    def _broadcast(self, words: Array, root: int) -> Array:
        group = self._group("broadcast", len(words), root)
        if root == self.rank:
            self._execute("CollectiveBcastSendV2", [self._adopt(words), *group], tf.int64)
            return words
        inputs = [*group, self._adopt(np.array(words.shape, np.int64))]
        return np.asarray(
            self._execute(
                "CollectiveBcastRecvV2", inputs, tf.int64, Tshape=tf.int64.as_datatype_enum
            )
        )

    def _sum(self, values: Array | tf.Tensor) -> Any:
        on_host = isinstance(values, np.ndarray)
        device = _HOST if on_host else NCCL_DEVICE
        dtype = tf.as_dtype(values.dtype)
        total = self._execute(
            "CollectiveReduceV2",
            [self._adopt(values), *self._group("sum", *values.shape, dtype, device=device)],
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

    def _group(self, *shape_of_call: Hashable, device: str = _HOST) -> list[Any]:
        """An instance key cannot change its shape, and is never freed. So like calls share one."""
        on_host = device == _HOST
        if (shape_of_call, on_host) not in self._keys:
            numbers = self.size, 1 if on_host else 2, len(self._keys) + 1
            self._keys[shape_of_call, on_host] = [self._adopt(np.int32(n)) for n in numbers]
        return self._keys[shape_of_call, on_host]

    def _execute(
        self, op: str, inputs: list[Any], dtype: tf.DType, device: str = _HOST, **attributes: Any
    ) -> tf.Tensor:
        hint = "ring" if device == _HOST else "nccl"
        return self._runtime.execute(
            op, device, inputs, T=dtype.as_datatype_enum, communication_hint=hint, **attributes
        )

    def _serve(self) -> None:
        while True:
            action, arguments = self._requests.get()
            try:
                self._replies.put(action(*arguments))
            except Exception as error:
                self._replies.put(error)
            del arguments

    def _run(self, patience: Patience, action: Callable[..., T], *arguments: Any) -> T:
        self._requests.put((action, arguments))
        try:
            reply = self._await_reply(patience)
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
        return cast(T, reply)

    def _await_reply(self, patience: Patience) -> Any:
        while True:
            try:
                return self._replies.get(timeout=_PATIENCE_SECONDS)
            except queue.Empty:
                patience()
