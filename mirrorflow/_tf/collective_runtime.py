"""TensorFlow's gRPC server and collective ops, in an eager context of their own.

Starting the server in the program's context would rename its devices, and break any variable or
dataset that was made before. Tensors pass between the two contexts without a copy, as DLPack.
"""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python import pywrap_tfe
from tensorflow.python.eager import context, core

_JOB = "worker"


class CollectiveRuntime:
    def __init__(self, addresses: Sequence[str], rank: int) -> None:
        self._task = _task_name(rank)
        config = tf.compat.v1.ConfigProto(inter_op_parallelism_threads=2)
        # It must open the program's GPUs and no others, under the same numbers.
        program = context.context().config
        config.gpu_options.CopyFrom(program.gpu_options)
        config.device_count["GPU"] = program.device_count["GPU"]
        self._context = context.Context(config=config)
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

    def adopt(self, tensor: tf.Tensor) -> Any:
        """An eager tensor of the program, as an input for `execute`."""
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
        return tf.experimental.dlpack.from_dlpack(pywrap_tfe.TFE_ToDlpackCapsule(result))

    def abort(self, reason: str) -> None:
        """Ends the op that is waiting, and fails all later ones."""
        self._context.abort_collective_ops(tf.errors.ABORTED, reason)


def _task_name(rank: int) -> str:
    return f"/job:{_JOB}/replica:0/task:{rank}"
