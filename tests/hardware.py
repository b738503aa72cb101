"""Chooses the devices of a test run, before TensorFlow is imported.

The replicas are logical CPUs, or with TEST_ON_GPUS=1 the machine's GPUs, or else simulated ones.
"""

import os

import pytest

from mirrorflow.cluster import gpus
from tests import simulated_gpu

ON_GPUS = os.environ.get("TEST_ON_GPUS") == "1"
KIND = "GPU" if ON_GPUS else "CPU"
#: How many devices of that kind a test process has.
DEVICES = 4


def prepare():
    """Sets the environment, which the processes that tests start inherit."""
    if not ON_GPUS:
        os.environ[gpus.VISIBLE] = ""
        return
    if not (simulated_gpu.is_loaded() or gpus.listed()):
        os.environ.update(simulated_gpu.environment(DEVICES))
        os.environ[gpus.VISIBLE] = ",".join(map(str, range(DEVICES)))
    # Several processes use each GPU, and their numbers are compared at float32's precision.
    os.environ.update(TF_FORCE_GPU_ALLOW_GROWTH="true", NVIDIA_TF32_OVERRIDE="0")
    # On Intel hosts, TensorFlow fuses a layer normalization into an op that GPUs lack.
    os.environ["TF_ENABLE_ONEDNN_OPTS"] = "0"


def make_devices():
    """With too few GPUs, the last one is split."""
    import tensorflow as tf

    import mirrorflow

    *whole, last = tf.config.list_physical_devices("GPU") or [None]
    if ON_GPUS and len(whole) + 1 < DEVICES:
        part = tf.config.LogicalDeviceConfiguration(memory_limit=1024)
        for card in *whole, last:
            parts = DEVICES - len(whole) if card == last else 1
            tf.config.set_logical_device_configuration(card, [part] * parts)
    mirrorflow.testing.logical_cpus(DEVICES)
    avoid_simulated_xla()


def avoid_simulated_xla():
    """With a GPU and no strategy, Keras compiles with XLA, which the simulated GPU lacks."""
    if simulated_gpu.is_loaded():
        from mirrorflow.keras.internals import Internal

        resolve = Internal("trainers.trainer", "BaseTrainer._resolve_auto_jit_compile")
        setattr(*resolve.locate(), lambda self: False)


def cards(count, first=0):
    """The environment of a job that needs `count` GPUs, if the tests run on GPUs."""
    if not ON_GPUS:
        return {}
    if len(usable := gpus.usable()) < first + count:
        pytest.skip(f"needs {first + count} GPUs")
    return {gpus.VISIBLE: ",".join(usable[first : first + count])}
