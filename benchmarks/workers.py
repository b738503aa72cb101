"""The rivals on several workers, and how each joins the job that `mirrorflow run` starts."""

import importlib.util
import json
import os
from typing import Any

TORCH = "pytorch"
OURS = ("mirrorflow ring", "mirrorflow mpi")


def libraries() -> list[str]:
    return ["tf.distribute", *([TORCH] if importlib.util.find_spec("torch") else []), *OURS]


def strategy_for(library: str) -> Any:
    import tensorflow as tf

    import mirrorflow

    if library == "tf.distribute":
        return tf.distribute.MultiWorkerMirroredStrategy()
    if library.endswith("sharded"):
        os.environ["MIRRORFLOW_SHARD_OPTIMIZER"] = "on"
    os.environ["MIRRORFLOW_TRANSPORT"] = library.split()[1]
    return mirrorflow.MultiWorkerMirroredStrategy()


def join_torch() -> None:
    from torch import distributed

    config = json.loads(os.environ["TF_CONFIG"])
    addresses = config["cluster"]["worker"]
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    distributed.init_process_group(
        "gloo", f"tcp://{addresses[0]}", world_size=len(addresses), rank=config["task"]["index"]
    )
