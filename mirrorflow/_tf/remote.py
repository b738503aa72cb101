"""Connects the program's eager context to TensorFlow's servers, and runs functions on them."""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

import tensorflow as tf
from tensorflow.python import pywrap_tfe
from tensorflow.python.data.ops import dataset_ops
from tensorflow.python.eager import cancellation, context, core, executor
from tensorflow.python.framework import func_graph, ops

from mirrorflow._tf.data import IGNORE_EXTERNAL_STATE

Jobs: TypeAlias = Mapping[str, Mapping[int, str]]

#: The coordinator keeps this job's name, so its own devices keep theirs.
_OWN_JOB = "localhost"
OWN_CPU = f"/job:{_OWN_JOB}/replica:0/task:0/device:CPU:0"
# A gRPC server hangs up at the fourth ping since its last reply, as in a long step or save. So a
# request earns one ping, and the lease is renewed before gRPC adds one a minute.
_FEW_PINGS = "grpc.keepalive_time_ms=1000", "grpc.http2.max_pings_without_data=1"
_RENEWAL_SECONDS = 55
#: How long a task keeps the variables of a silent chief, which may only be suspended.
LEASE_SECONDS = 7 * 86_400
_this_thread = threading.local()


def _add_grpc_options(*options: str) -> None:
    """Before the runtime's first connection. The user's own come first."""
    given = os.environ.get("TF_GRPC_DEFAULT_OPTIONS", "")
    unset = [option for option in options if option.partition("=")[0] not in given]
    os.environ["TF_GRPC_DEFAULT_OPTIONS"] = ",".join(filter(None, [given, *unset]))


def prepare_connections() -> None:
    """Before a task's first call to another."""
    _add_grpc_options(
        "grpc.enable_http_proxy=0",  # Or the calls would go to the host in `https_proxy`.
        # Or a task that is back, perhaps at a new address, would stay lost for up to two minutes.
        "grpc.dns_min_time_between_resolutions_ms=200",
        "grpc.initial_reconnect_backoff_ms=100",
        "grpc.max_reconnect_backoff_ms=500",
    )


def limit_silence(seconds: float) -> None:
    """Has gRPC fail the calls to a task that does not answer.

    The runtime tells every task of each new function, and holds the GIL until all have replied.
    """
    names = "keepalive_timeout_ms", "http2.ping_timeout_ms", "min_reconnect_backoff_ms"
    _add_grpc_options(*_FEW_PINGS, *(f"grpc.{name}={round(1000 * seconds)}" for name in names))


def connect(own: str, jobs: Jobs, absent: Jobs) -> int:
    """Starts the chief's server, with no task yet, and returns the id of its context.

    The `absent` ones of the `jobs` will be left out of the first call of `set_tasks`.
    """
    # A stream's first error would fail every later call on it.
    os.environ["TF_ENABLE_EAGER_CLIENT_STREAMING_ENQUEUE"] = "false"
    # Or Keras and checkpoints would wait for every worker, lost ones too.
    os.environ["TF_PS_DISABLE_ASYNC_EXECUTOR_GLOBALLY"] = "True"
    prepare_connections()
    # A task that sees a returning worker's devices makes its connections anew, and the threads of
    # the old ones stay. A server needs only a worker's address, so it sees those that come late.
    late = [f"/job:worker/replica:0/task:{index}" for index in absent.get("worker", ())]
    filters = tf.config.experimental.ClusterDeviceFilters()
    for job, tasks in jobs.items():
        seen = ["/job:ps", f"/job:{_OWN_JOB}", *(late if job == "ps" else [])]
        for index in tasks:
            filters.set_device_filters(job, index, seen)
    server = _server_def(own, {})
    server.cluster_device_filters.CopyFrom(filters._as_cluster_device_filters())
    runtime = context.context()
    runtime.ensure_initialized()  # Or the lease would be the default one.
    # The runtime renews all leases at half of this one, however long later ones are.
    runtime.set_server_def(server, 2 * _RENEWAL_SECONDS)
    return int(pywrap_tfe.TFE_GetContextId(runtime._handle))


def set_tasks(own: str, jobs: Jobs) -> None:
    """Every task must be up. Those that were there before, and not restarted, keep their state."""
    runtime = context.context()
    runtime.clear_executor_errors()
    runtime.update_server_def(_server_def(own, jobs), LEASE_SECONDS)


def without_spinning() -> tf.compat.v1.ConfigProto:
    """Idle threads would spin after each of a step's many calls, whose replies come far later."""
    return tf.compat.v1.ConfigProto(experimental={"disable_thread_spinning": True})


def _server_def(own: str, jobs: Jobs) -> tf.train.ServerDef:
    config = context.context().config
    config.MergeFrom(without_spinning())
    return tf.train.ServerDef(
        cluster=tf.train.ClusterSpec({**jobs, _OWN_JOB: [own]}).as_cluster_def(),
        job_name=_OWN_JOB,
        protocol="grpc",
        default_session_config=config,
    )


def explain_errors(explain: Callable[[Exception], Exception]) -> None:
    """Eager ops and calls of functions raise what `explain` makes of the runtime's error."""
    original = core._status_to_exception
    core._status_to_exception = lambda status: explain(original(status))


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
        with tf.device(OWN_CPU):  # `tf.identity` would hold the GIL until the worker replies.
            return tf.raw_ops.Identity(input=leaf)

    return tf.nest.map_structure(fetch, value, expand_composites=True)


def result_spec(concrete: Any) -> Any:
    return func_graph.convert_structure_to_signature(concrete.structured_outputs)


def value_at_call_time(supply: Callable[[], Any], spec: tf.TensorSpec) -> tf.Tensor:
    """While tracing: a tensor whose value is asked for each time that the function runs."""
    return ops.get_default_graph().capture_call_time_value(supply, spec)


def serialized(dataset: tf.data.Dataset) -> bytes:
    """The `GraphDef` of an eager dataset."""
    graph = tf.raw_ops.DatasetToGraphV2(
        input_dataset=dataset._variant_tensor,
        external_state_policy=IGNORE_EXTERNAL_STATE,
        strip_device_assignment=True,
    )
    return bytes(graph.numpy())


def deserialized(graph: tf.Tensor, spec: Any) -> tf.data.Dataset:
    return dataset_ops._VariantDataset(tf.raw_ops.DatasetFromGraph(graph_def=graph), spec)
