"""TensorFlow's gRPC server and collective ops, in the program's eager context or one of their own.

Only in the program's context can its graphs hold those ops. But the server makes the devices
anew, with this worker's task in their names, which breaks any variable or dataset made before.
Tensors pass between two contexts without a copy, as DLPack.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python import pywrap_tfe
from tensorflow.python.eager import context, core
from tensorflow.python.eager.polymorphic_function import atomic_function

from mirrorflow._tf import graphs, op_errors

#: The program's devices keep it, so `/job:localhost` goes on meaning this process.
_JOB = "localhost"


def has_renamed_devices() -> bool:
    """Whether the program's devices have another task than 0, which those of a session keep."""
    server = context.context()._collective_ops_server_def
    return server is not None and server.job_name == _JOB and server.task_index != 0


def can_serve_graphs() -> bool:
    """Whether the program runs eagerly, and has neither started TensorFlow nor a server."""
    program = context.context()
    is_taken = program._context_handle or program._server_def or program._collective_leader
    return not (is_taken or graphs.uses_sessions())


class CollectiveRuntime:
    def __init__(self, addresses: Sequence[str], rank: int, *, serves_graphs: bool) -> None:
        self.serves_graphs, self._task = serves_graphs, _task_name(rank)
        self._context = context.context() if serves_graphs else _own_context()
        self._context.configure_collective_ops(_task_name(0), (), device_filters=(self._task,))
        server = tf.train.ServerDef(
            cluster=tf.train.ClusterSpec({_JOB: list(addresses)}).as_cluster_def(),
            default_session_config=self._context.config,
            job_name=_JOB,
            task_index=rank,
            protocol="grpc",
        )
        self._context.enable_collective_ops(server)
        self._context.ensure_initialized()
        if serves_graphs:  # TensorFlow counts none under this job's name.
            self._context._num_gpus = len(self._context.list_logical_devices("GPU"))

    def adopt(self, tensor: tf.Tensor) -> Any:
        """An eager tensor of the program, as an input for `execute`."""
        if self.serves_graphs:
            return tensor
        capsule = pywrap_tfe.TFE_ToDlpackCapsule(tensor)
        return pywrap_tfe.TFE_FromDlpackCapsule(capsule, self._context._handle)

    def execute(self, op: str, device: str, inputs: Sequence[Any], **attributes: Any) -> tf.Tensor:
        """Runs an op with one output, and returns that as a tensor of the program."""
        flat = tuple(item for pair in attributes.items() for item in pair)
        try:
            (result,) = pywrap_tfe.TFE_Py_Execute(
                self._context._handle, f"{self._task}/device:{device}", op, list(inputs), flat, 1
            )
        except core._NotOkStatusException as error:
            raise core._status_to_exception(error) from None
        if self.serves_graphs:
            return result
        return tf.experimental.dlpack.from_dlpack(pywrap_tfe.TFE_ToDlpackCapsule(result))

    def abort(self, reason: str) -> None:
        """Ends the op that is waiting, and fails all later ones."""
        self._context.abort_collective_ops(tf.errors.ABORTED, reason)


def _own_context() -> Any:
    config = tf.compat.v1.ConfigProto(inter_op_parallelism_threads=2)
    # It must open the program's GPUs and no others, under the same numbers.
    program = context.context().config
    config.gpu_options.CopyFrom(program.gpu_options)
    config.device_count["GPU"] = program.device_count["GPU"]
    return context.Context(config=config)


def _task_name(rank: int) -> str:
    return f"/job:{_JOB}/replica:0/task:{rank}"


@functools.cache
def on_failed_call(op_name: str, handle: Callable[[Any], Exception | None]) -> None:
    """`handle` gets the error of each function with such an op, and may return one of ours."""
    op_errors.install()
    original = atomic_function.InterpolateRuntimeError.__exit__

    @functools.wraps(original)
    def on_exit(self: Any, kind: Any, raised: Any, traceback: Any) -> Any:
        is_concerned = isinstance(raised, tf.errors.OpError) and _holds(self._func, op_name)
        if is_concerned and (error := handle(raised)) is not None:
            raise op_errors.also_op_error(type(error), *error.args, **vars(error)) from None
        return original(self, kind, raised, traceback)

    atomic_function.InterpolateRuntimeError.__exit__ = on_exit


def _holds(function: Any, op_name: str) -> bool:
    is_own = any(op_name in node.name for node in function.definition.node_def)
    return is_own or any(_holds(child, op_name) for child in function.children)
