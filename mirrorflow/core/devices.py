"""Device names: one canonical spelling, and the checks on a user's list."""

import contextlib
import functools
import os
import re
from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from mirrorflow._tf import collective_runtime, graphs
from mirrorflow.errors import DeviceError

_LOCAL_HOST = tf.DeviceSpec(job="localhost", replica=0, task=0, device_type="CPU", device_index=0)


def canonical(name: str) -> str:
    """Fills in a partial name: `gpu:1` gives `/job:localhost/replica:0/task:0/device:GPU:1`.

    Where NCCL between workers has changed the task, it is left out, so the name suits sessions too.
    """
    return _canonical(name, collective_runtime.has_renamed_devices())


@functools.lru_cache(maxsize=1024)
def _canonical(name: str, is_renamed: bool) -> str:
    spelled = re.sub(r"(?i)(^|/)(device:)?(cpu|gpu)(:|$)", _standard_type, name.replace(" ", ""))
    spec = _LOCAL_HOST.make_merged_spec(tf.DeviceSpec.from_string(spelled))
    is_open = is_renamed and spec.job == _LOCAL_HOST.job
    return str((spec.replace(task=None) if is_open else spec).to_string())


def _standard_type(match: re.Match[str]) -> str:
    return f"/device:{match[3].upper()}{match[4] or ':0'}"


def current() -> str:
    return canonical(graphs.current_device())


def of(value: Any) -> str:
    """Where a tensor or variable is; empty if that is still open.

    An eager tensor's `device` is that of its op, which for a function's results is the caller's.
    """
    tensor = value.values if isinstance(value, tf.IndexedSlices) else value
    # A GPU's int32 tensors are all in host memory, so there only the op tells them apart.
    held = (
        getattr(tensor, "backing_device", "") if getattr(tensor, "dtype", None) != tf.int32 else ""
    )
    return str(held or getattr(tensor, "device", None) or "")


def type_of(device: str) -> str:
    return str(tf.DeviceSpec.from_string(device).device_type)


def host_of(device: str) -> str:
    spec = tf.DeviceSpec.from_string(device)
    return str(spec.replace(device_type="CPU", device_index=0).to_string())


def local(device_type: str | None = None) -> tuple[str, ...]:
    return tuple(canonical(device.name) for device in tf.config.list_logical_devices(device_type))


def are_separate_cards(gpus: Iterable[str]) -> bool:
    """Whether no two of these logical GPUs are parts of one physical GPU."""
    cards = [
        card
        for card in tf.config.get_visible_devices("GPU")
        for _ in tf.config.get_logical_device_configuration(card) or [card]
    ]
    # A session may have GPUs that are not known here.
    indexes = [tf.DeviceSpec.from_string(gpu).device_index for gpu in gpus]
    return len({cards[i] if i < len(cards) else i for i in indexes}) == len(indexes)


def resolve(devices: Any, argument: str, *, distinct: bool = True) -> tuple[str, ...]:
    """Checks a user's device, or list of devices, and returns canonical names.

    Args:
      devices: names or `tf.config.LogicalDevice` objects; one string may hold several names.
      argument: the name of the user's argument, for errors.
      distinct: whether to refuse a device that is listed twice.
    """
    if isinstance(devices, str):
        devices = devices.split(",")
    elif isinstance(devices, tf.config.LogicalDevice | tf.config.PhysicalDevice):
        devices = [devices]
    given = list(devices) if isinstance(devices, Iterable) else [devices]
    if not given:
        raise DeviceError(
            f"Expected at least one device in `{argument}`, received none. Name a device, "
            "such as 'CPU:0', or leave the argument out to use the default."
        )
    names = tuple(resolve_one(device, argument) for device in given)
    for index, name in enumerate(names):
        if distinct and name in names[:index]:
            raise DeviceError(
                f"Expected distinct devices in `{argument}`, received duplicates: "
                f"{given[names.index(name)]!r} and {given[index]!r} are both {name}. List each "
                "once; mirrorflow.testing.logical_cpus(n) splits the CPU into several."
            )
    return names


def resolve_one(device: Any, argument: str) -> str:
    text = device.to_string() if isinstance(device, tf.DeviceSpec) else device
    text = getattr(text, "name", text)
    name = None
    if isinstance(text, str) and text.strip():
        try:
            name = canonical(text.replace("physical_device:", "device:"))
        except ValueError:
            name = None
    # A session brings its own devices, which are not known yet.
    if name is not None and (graphs.uses_sessions() or name in local()):
        return name
    known = ", ".join(known.rpartition("/device:")[2] for known in local())
    raise DeviceError(
        f"Expected a device of this process in `{argument}` ({known}), received unknown device "
        f"{device!r}. Name one of those; for more CPU devices, call "
        "mirrorflow.testing.logical_cpus(n) before TensorFlow runs its first op."
    )


def share_cores() -> None:
    """Gives each logical CPU's ops their part of the cores, as the launcher does for workers.

    Replicas run side by side, so ops that each spread over all cores only wait for each other.
    It does nothing once the runtime has started, with GPUs, or if the user has set the number.
    """
    threading = tf.config.threading
    if threading.get_intra_op_parallelism_threads() or os.environ.get("TF_NUM_INTRAOP_THREADS"):
        return
    cpu = tf.config.list_physical_devices("CPU")[0]
    parts = len(tf.config.get_logical_device_configuration(cpu) or [cpu])
    if parts > 1 and not tf.config.get_visible_devices("GPU"):
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        with contextlib.suppress(RuntimeError):
            threading.set_intra_op_parallelism_threads(max((cores or 1) // parts, 1))
            # Otherwise all would share one pool of that size.
            os.environ.setdefault("TF_OVERRIDE_GLOBAL_THREADPOOL", "true")
