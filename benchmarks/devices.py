"""Which devices a benchmark runs on: real GPUs if it asks and there are enough, or else CPUs."""

import importlib.metadata
import importlib.util
import math
import os
import sys

from mirrorflow.cluster import gpus

#: The chosen GPUs, which the processes of the rivals inherit.
_CHOSEN = "BENCHMARK_GPUS"
_SIMULATED = "SIMULATED_GPUS"


def real_gpus() -> list[str]:
    """The simulated ones have no speed to measure."""
    return gpus.usable() if gpus.listed() and _SIMULATED not in os.environ else []


def choose(replicas: int, up_to: int = 0) -> float:
    """For the tables that follow. Returns how many replicas a rival may have."""
    found = real_gpus()[: max(replicas, up_to)]
    os.environ[_CHOSEN] = ",".join(found) if len(found) >= replicas else ""
    return len(found) if on_gpus() else math.inf


def on_gpus() -> bool:
    return bool(os.environ.get(_CHOSEN))


def environment() -> dict[str, str]:
    """For a rival's processes. All rivals are alive at once, so none may take a GPU's memory."""
    if not on_gpus():
        return {gpus.VISIBLE: "", "JAX_PLATFORMS": "cpu"}
    growth = {"TF_FORCE_GPU_ALLOW_GROWTH": "true", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    return {gpus.VISIBLE: os.environ[_CHOSEN], **growth}


def description() -> str:
    if not on_gpus():
        return f"On CPUs: {os.cpu_count()} cores."
    kinds = {line.partition(": ")[2].partition(" (UUID")[0] for line in gpus.listed()}
    return f"On GPUs {os.environ[_CHOSEN]} of this host's {', '.join(sorted(kinds))}."


def can_run(peer: str) -> bool:
    """Whether "torch" or "jax" is installed, in a build for the chosen devices."""
    is_installed = importlib.util.find_spec(peer) is not None
    if not (is_installed and on_gpus()):
        return is_installed
    if peer == "jax":
        return importlib.util.find_spec("jax_plugins") is not None
    return not importlib.metadata.version(peer).endswith("+cpu")


def for_tensorflow(replicas: int) -> list[str]:
    """Before TensorFlow starts. Without GPUs, it splits the CPU."""
    import tensorflow as tf

    if not on_gpus():
        parts = [tf.config.LogicalDeviceConfiguration()] * replicas
        tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], parts)
    return [f"{'GPU' if on_gpus() else 'CPU'}:{index}" for index in range(replicas)]


def for_jax(replicas: int) -> list[str]:
    """By Keras's names, before JAX has used a device."""
    import jax

    if not on_gpus():
        jax.config.update("jax_num_cpu_devices", replicas)
    return [f"{'gpu' if on_gpus() else 'cpu'}:{index}" for index in range(replicas)]


def for_torch() -> str:
    """The launcher shows each worker one GPU."""
    return "cuda" if on_gpus() else "cpu"


def wait() -> None:
    """Before the clock is read: a call returns once its GPU has been given the work."""
    if not on_gpus():
        return
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        torch.cuda.synchronize()
        return
    import tensorflow as tf

    # `sync_devices` would try the other workers' devices, which tf.distribute lists too.
    for index in range(len(tf.config.get_visible_devices("GPU"))):
        with tf.device(f"GPU:{index}"):
            tf.raw_ops.SyncDevice()
