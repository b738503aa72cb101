import pytest
import tensorflow as tf

import mirrorflow
from mirrorflow.errors import DeviceError
from tests.support import run_script

FULL = "/job:localhost/replica:0/task:0/device:CPU:{}"


@pytest.mark.parametrize(
    "devices",
    [
        ["CPU:0", "CPU:1"],
        ("/cpu:0", "/device:cpu:1"),
        ["cpu", " Cpu:1 "],
        "cpu:0, cpu:1",
        [FULL.format(0), tf.DeviceSpec(device_type="CPU", device_index=1)],
        tf.config.list_logical_devices("CPU")[:2],
        [tf.config.list_physical_devices("CPU")[0], "CPU:1"],
    ],
)
def test_spellings(devices):
    strategy = mirrorflow.MirroredStrategy(devices)
    assert strategy.extended.worker_devices == (FULL.format(0), FULL.format(1))


def test_defaults():
    gpus = len(tf.config.list_logical_devices("GPU"))
    assert mirrorflow.MirroredStrategy().num_replicas_in_sync == (gpus or 4)
    assert mirrorflow.experimental.CentralStorageStrategy().num_replicas_in_sync == (gpus or 1)


@pytest.mark.parametrize(
    ("devices", "message"),
    [
        ([], "at least one device"),
        (["CPU:0", "/cpu:0"], "distinct devices.*'CPU:0' and '/cpu:0'"),
        (["CPU:9"], "CPU:0, CPU:1.*'CPU:9'.*logical_cpus"),
        (["GPU:99"], "unknown device 'GPU:99'"),
        (["nonsense"], "unknown device"),
        (["CPU:x"], "unknown device"),
        ([""], "unknown device"),
        (2, "unknown device 2"),
    ],
)
def test_bad_devices(devices, message):
    for make in (mirrorflow.MirroredStrategy, mirrorflow.experimental.CentralStorageStrategy):
        with pytest.raises(DeviceError, match=message):
            make(devices)


def test_one_device_strategy_checks_its_device():
    with pytest.raises(DeviceError, match="`device`"):
        mirrorflow.OneDeviceStrategy("CPU:9")


@pytest.mark.parametrize(("chosen", "threads"), [(3, 3), (0, 1)])
@pytest.mark.sampled(0)
def test_replicas_share_the_cores_unless_the_user_has_chosen(chosen, threads):
    output = run_script(f"""
        import os, tensorflow as tf, mirrorflow
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
        tf.config.threading.set_intra_op_parallelism_threads({chosen})
        cpu = tf.config.list_physical_devices("CPU")[0]
        halves = [tf.config.LogicalDeviceConfiguration()] * 2
        tf.config.set_logical_device_configuration(cpu, halves)
        mirrorflow.MirroredStrategy()
        print(tf.config.threading.get_intra_op_parallelism_threads())
    """)
    assert int(output) == threads
