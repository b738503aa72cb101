"""Collectives through TensorFlow's own ops: a ring over gRPC, or NCCL between GPUs."""

import contextlib
import functools
import queue
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeVar, cast

import numpy as np
import tensorflow as tf

from mirrorflow._tf.collective_runtime import CollectiveRuntime
from mirrorflow.cluster.description import Cluster
from mirrorflow.errors import WorkerError
from mirrorflow.transports.protocol import NCCL_DEVICE, Array, Finish, Patience, rounded_up

T = TypeVar("T")

#: TensorFlow's own reduce-scatter works only with NCCL. An all-to-all sends as many bytes.
SUM, GATHER, ALL_TO_ALL = "CollectiveReduceV2", "CollectiveGatherV2", "CollectiveAllToAllV2"

_ATTRIBUTES = {SUM: {"merge_op": "Add", "final_op": "Id"}, GATHER: {}, ALL_TO_ALL: {}}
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

    def __init__(self, cluster: Cluster, *, serves_graphs: bool) -> None:
        self.rank, self.size = cluster.rank, cluster.size
        #: Whether `in_graph` works.
        self.serves_graphs = serves_graphs
        addresses = [*map(str, cluster.addresses)]
        self._runtime = CollectiveRuntime(addresses, cluster.rank, serves_graphs=serves_graphs)
        self._keys: dict[int, dict[Hashable, int]] = {}
        self._number = functools.cache(lambda number: self._adopt(np.int32(number)))
        self._collectives = _OpThread("mirrorflow-ring")
        self._scatters = _OpThread("mirrorflow-scatter")

    def gather(self, words: Array, patience: Patience) -> Array:
        return self._run(patience, self._on_host, GATHER, words.reshape(1, -1))

    def broadcast(self, words: Array, root: int, patience: Patience) -> Array:
        return self._run(patience, self._broadcast, words, root)

    def sum(self, values: Array, patience: Patience) -> Array:
        return self._run(patience, self._on_host, SUM, values)

    def start_sum(self, values: Array) -> Finish:
        return functools.partial(self._result, self._collectives.start(self._on_host, SUM, values))

    def reduce_scatter(self, values: Array, patience: Patience) -> Array:
        terms = self._run(patience, self._on_host, ALL_TO_ALL, values.reshape(self.size, -1))
        with tf.device(_HOST):
            dtype = tf.as_dtype(values.dtype)
            wide = tf.cast(terms, tf.float32) if dtype.size < tf.float32.size else terms
            return np.asarray(tf.cast(tf.reduce_sum(wide, 0), dtype))

    def start_scatter(self, messages: Sequence[Array] | None, size: int) -> Finish:
        return functools.partial(self._result, self._scatters.start(self._scatter, messages, size))

    def on_gpu(self, op: str, operand: tf.Tensor, patience: Patience) -> tf.Tensor:
        """Gives NCCL an eager tensor that is on `NCCL_DEVICE`."""
        return self._run(patience, self._collective, op, operand, NCCL_DEVICE)

    def in_graph(self, op: str, operand: tf.Tensor, key: tf.Tensor, name: str) -> tf.Tensor:
        """Adds the op that `on_gpu` would run. `key` is the `nccl_key`, asked for as it runs."""
        with tf.device(NCCL_DEVICE):
            return getattr(tf.raw_ops, op)(
                input=operand,
                group_size=self.size,
                group_key=_ALL_GPUS,
                instance_key=tf.reshape(key, []),
                ordering_token=[],
                communication_hint="nccl",
                name=name,
                **_ATTRIBUTES[op],
            )

    def nccl_key(self, op: str, dtype: tf.DType, shape: Sequence[int]) -> int:
        return self._key(_ALL_GPUS, op, dtype, *shape)

    def beside_graph(self, action: Callable[..., None], *arguments: Any) -> queue.SimpleQueue[Any]:
        """Runs `action` while a graph makes the collective. The queue gets None or its error."""
        return self._collectives.start(action, *arguments)

    @contextlib.contextmanager
    def aborting(self) -> Iterator[None]:
        """An error ends the op that is waiting, and fails all later ones."""
        try:
            yield
        except BaseException:
            self._runtime.abort("A worker gave up waiting.")
            raise

    def unreachable(self, failure: tf.errors.OpError) -> WorkerError:
        return WorkerError(
            f"Expected to reach all {self.size} workers, but a collective failed: "
            f"{failure.message.strip().splitlines()[0]} The output of the other workers may say "
            "why."
        )

    def _on_host(self, op: str, values: Array) -> Array:
        # The ops that only move values take no bfloat16.
        is_disguised = op != SUM and tf.as_dtype(values.dtype) == tf.bfloat16
        sent = values.view(np.float16) if is_disguised else values
        return np.asarray(self._collective(op, sent, _HOST)).view(values.dtype)

    def _collective(self, op: str, values: Array | tf.Tensor, device: str) -> tf.Tensor:
        dtype = tf.as_dtype(values.dtype)
        group = self._group(_ALL_HOSTS if device == _HOST else _ALL_GPUS, op, dtype, *values.shape)
        inputs = [self._adopt(values), *group]
        return self._execute(op, inputs, dtype, device, Nordering_token=0, **_ATTRIBUTES[op])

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

    def _adopt(self, values: Any) -> Any:
        with tf.device(_HOST):
            return self._runtime.adopt(tf.convert_to_tensor(values))

    def _key(self, group_key: int, *shape_of_call: Hashable) -> int:
        """An instance key cannot change its shape, and is never freed. So like calls share one."""
        known = self._keys.setdefault(group_key, {})
        return known.setdefault(shape_of_call, len(known) + 1)

    def _group(self, group_key: int, *shape_of_call: Hashable) -> list[Any]:
        size = self.size if group_key <= _ALL_GPUS else 2
        return [*map(self._number, (size, group_key, self._key(group_key, *shape_of_call)))]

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
        with self.aborting():
            reply = _await_reply(replies, patience)
        if isinstance(reply, tf.errors.OpError):
            raise self.unreachable(reply) from reply
        if isinstance(reply, Exception):
            raise reply
        return reply


def _await_reply(replies: queue.SimpleQueue[Any], patience: Patience) -> Any:
    while True:
        try:
            return replies.get(timeout=_PATIENCE_SECONDS)
        except queue.Empty:
            patience()
