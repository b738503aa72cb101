"""The rivals on several workers, and how each joins the job that `mirrorflow run` starts."""

import json
import os
from typing import Any

from benchmarks import devices

TORCH = "pytorch"
#: As under Ray or Kubeflow.
PLAIN = "mirrorflow mpi under a plain TF_CONFIG"
OURS = ("mirrorflow ring", "mirrorflow mpi")
NCCL = "mirrorflow nccl"


def ours() -> list[str]:
    return [*OURS, NCCL] if devices.on_gpus() else [*OURS]


def libraries() -> list[str]:
    return ["tf.distribute", *([TORCH] if devices.can_run("torch") else []), *ours()]


def strategy_for(library: str) -> Any:
    import tensorflow as tf

    import mirrorflow

    if library == "tf.distribute":
        implementation = "NCCL" if devices.on_gpus() else "AUTO"
        options = tf.distribute.experimental.CommunicationOptions(implementation=implementation)
        return tf.distribute.MultiWorkerMirroredStrategy(communication_options=options)
    if library == PLAIN:
        _forget_launcher()
    if library.endswith("sharded"):
        os.environ["MIRRORFLOW_SHARD_OPTIMIZER"] = "on"
    os.environ["MIRRORFLOW_TRANSPORT"] = library.split()[1]
    return mirrorflow.MultiWorkerMirroredStrategy()


def _forget_launcher() -> None:
    """Undoes all that it has set up but TF_CONFIG."""
    prefixes = "PMI_", "MPI_LOCAL", "UCX_", "FI_", "OMP_NUM_THREADS", "TF_NUM_"
    for name in [name for name in os.environ if name.startswith(prefixes)]:
        del os.environ[name]
    os.sched_setaffinity(0, os.sched_getaffinity(os.getppid()))


def join_torch() -> None:
    from torch import distributed

    config = json.loads(os.environ["TF_CONFIG"])
    addresses = config["cluster"]["worker"]
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    backend = "nccl" if devices.on_gpus() else "gloo"
    distributed.init_process_group(
        backend, f"tcp://{addresses[0]}", world_size=len(addresses), rank=config["task"]["index"]
    )
