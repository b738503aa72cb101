"""Connects the program's eager context to TensorFlow's servers, and runs functions on them."""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import tensorflow as tf
from tensorflow.python.data.ops import dataset_ops
from tensorflow.python.eager import cancellation, context, executor
from tensorflow.python.framework import func_graph, ops

from mirrorflow._tf.data import IGNORE_EXTERNAL_STATE

#: The coordinator keeps this job's name, so its own devices keep theirs.
_OWN_JOB = "localhost"
# A gRPC server hangs up at the fourth ping since its last reply, as in a long step or save. So a
# request earns one ping, and the lease is renewed, at half-time, before gRPC adds one a minute.
_FEW_PINGS = "grpc.keepalive_time_ms=1000", "grpc.http2.max_pings_without_data=1"
_LEASE_SECONDS = 110
_this_thread = threading.local()


def limit_silence(seconds: float) -> None:
    """Before the first connection: has gRPC fail the calls to a task that does not answer.

    The runtime tells every task of each new function, and holds the GIL until all have replied.
    """
    limit = round(1000 * seconds)
    names = "keepalive_timeout_ms", "http2.ping_timeout_ms", "min_reconnect_backoff_ms"
    ours = [*_FEW_PINGS, *(f"grpc.{name}={limit}" for name in names)]
    given = os.environ.get("TF_GRPC_DEFAULT_OPTIONS", "")
    unset = [option for option in ours if option.partition("=")[0] not in given]
    os.environ["TF_GRPC_DEFAULT_OPTIONS"] = ",".join(filter(None, [given, *unset]))


def connect(own: str, jobs: Mapping[str, Mapping[int, str]], *, again: bool = False) -> None:
    """Every task must be up. With `again`, those that were not restarted keep their state."""
    # A stream's first error would fail every later call on it.
    os.environ["TF_ENABLE_EAGER_CLIENT_STREAMING_ENQUEUE"] = "false"
    # Or Keras and checkpoints would wait for every worker, lost ones too.
    os.environ["TF_PS_DISABLE_ASYNC_EXECUTOR_GLOBALLY"] = "True"
    filters = tf.config.experimental.ClusterDeviceFilters()
    for job, tasks in jobs.items():
        # Workers never talk to each other, so the loss of one concerns no other.
        seen = ["/job:ps", f"/job:{_OWN_JOB}", *(["/job:worker"] if job == "ps" else [])]
        for index in tasks:
            filters.set_device_filters(job, index, seen)
    runtime = context.context()
    server = tf.train.ServerDef(
        cluster=tf.train.ClusterSpec({**jobs, _OWN_JOB: [own]}).as_cluster_def(),
        job_name=_OWN_JOB,
        protocol="grpc",
        default_session_config=runtime.config,
        cluster_device_filters=filters._as_cluster_device_filters(),
    )
    if again:
        runtime.clear_executor_errors()
        runtime.update_server_def(server, _LEASE_SECONDS)
    else:
        runtime.ensure_initialized()  # Or the lease would be the default one.
        runtime.set_server_def(server, _LEASE_SECONDS)


@functools.cache
def _cancel_by_thread() -> None:
    """Before 2.22, TensorFlow has one active cancellation manager for all threads."""
    shared = cancellation.context
    cancellation.context = lambda: getattr(_this_thread, "manager", None) or shared()


class Caller:
    """Runs functions on one remote device, from one thread, until it is cancelled."""

    def __init__(self, device: str) -> None:
        self._device = device
        self._executor = executor.new_executor(enable_async=False, enable_streaming_enqueue=False)
        self._cancellation = cancellation.CancellationManager()

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        _cancel_by_thread()
        _this_thread.manager = self._cancellation
        with context.executor_scope(self._executor):
            yield
        self._executor.clear_error()  # Or its destructor would print that of a lost worker.

    def call(self, fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with tf.device(self._device):
            return fn(*args, **kwargs)

    def cancel(self) -> None:
        self._cancellation.start_cancel()


def fetched(value: Any) -> Any:
    """A structure whose tensors are in this process."""

    def fetch(leaf: Any) -> Any:
        is_data = isinstance(leaf, ops.EagerTensor) and leaf.dtype != tf.resource
        if not is_data or leaf.device.startswith(f"/job:{_OWN_JOB}/"):
            return leaf
        return leaf._copy_nograd(device_name=f"/job:{_OWN_JOB}/replica:0/task:0/device:CPU:0")

    return tf.nest.map_structure(fetch, value, expand_composites=True)


def result_spec(concrete: Any) -> Any:
    return func_graph.convert_structure_to_signature(concrete.structured_outputs)


def value_at_call_time(supply: Callable[[], Any], spec: tf.TensorSpec) -> tf.Tensor:
    """While tracing: a tensor whose value is asked for each time that the function runs."""
    return ops.get_default_graph().capture_call_time_value(supply, spec)


def portable(dataset: tf.data.Dataset) -> Callable[[], tf.data.Dataset]:
    """A function that makes the eager dataset again, wherever it runs."""
    graph = tf.raw_ops.DatasetToGraphV2(
        input_dataset=dataset._variant_tensor,
        external_state_policy=IGNORE_EXTERNAL_STATE,
        strip_device_assignment=True,
    )
    return lambda: dataset_ops._VariantDataset(
        tf.raw_ops.DatasetFromGraph(graph_def=graph), dataset.element_spec
    )
