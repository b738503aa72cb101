"""Helpers shared by the tests."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import tensorflow as tf

import mirrorflow
from tests.hardware import KIND, cards

ROOT = Path(__file__).parent.parent
#: For the processes that tests start.
PYTHONPATH = os.pathsep.join([str(ROOT), str(ROOT / "tests/startup")])


def device(index):
    return f"{KIND}:{index}"


def devices(count):
    return [*map(device, range(count))]


def mirrored(count=2, **options):
    return mirrorflow.MirroredStrategy(devices(count), **options)


def central(count=2):
    return mirrorflow.experimental.CentralStorageStrategy(devices(count))


STRATEGIES = {
    "default": mirrorflow.get_strategy,
    "one_device": lambda: mirrorflow.OneDeviceStrategy(device(1)),
    "mirrored_1": lambda: mirrored(1),
    "mirrored_3": lambda: mirrored(3),
    "central_2": central,
}


def replica():
    return mirrorflow.get_replica_context()


def replica_id():
    return tf.convert_to_tensor(replica().replica_id_in_sync_group)


def rank():
    """The replica's id as a Python number, also while tracing."""
    return int(tf.get_static_value(replica_id()))


def as_lists(structure):
    return tf.nest.map_structure(lambda value: np.asarray(value).tolist(), structure)


def local(strategy, value):
    return as_lists(list(strategy.experimental_local_results(value)))


def per_replica(strategy, *values):
    return strategy.experimental_distribute_values_from_function(
        lambda context: tf.constant(values[context.replica_id_in_sync_group])
    )


def device_index(value):
    return tf.DeviceSpec.from_string(value.device).device_index


def python(*arguments, timeout=600, gpus=2):
    """Runs a fresh interpreter, and returns what it printed."""
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=timeout,
        env={**os.environ, **cards(gpus), "PYTHONPATH": PYTHONPATH},
        check=False,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def run_script(source, *arguments):
    return python("-c", textwrap.dedent(source), *arguments)
