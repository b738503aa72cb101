"""A pytest plugin, which loads only where it is named.

Put `pytest_plugins = ["mirrorflow.testing.fixtures"]` in the top `conftest.py`.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import pytest
import tensorflow as tf

from mirrorflow.errors import ContextError
from mirrorflow.strategy.current import get_strategy
from mirrorflow.strategy.mirrored import MirroredStrategy
from mirrorflow.strategy.one_device import OneDeviceStrategy
from mirrorflow.testing.devices import some_cpus

__all__ = ["strategy"]

_REPLICAS = 2
_STRATEGIES: dict[str, Callable[[], Any]] = {
    "default": get_strategy,
    "one_device": lambda: OneDeviceStrategy("CPU:0"),
    "mirrored": lambda: MirroredStrategy(some_cpus(_REPLICAS)),
}
if tf.config.get_visible_devices("GPU"):
    _STRATEGIES["mirrored_gpus"] = MirroredStrategy


def pytest_configure() -> None:
    """Before a test module can start TensorFlow. If it is too late, the mirrored cases say so."""
    with contextlib.suppress(ContextError):
        some_cpus(_REPLICAS)


@pytest.fixture(params=list(_STRATEGIES))
def strategy(request: pytest.FixtureRequest) -> Iterator[Any]:
    """Runs a test in the scope of the default, a one-device and a 2-replica mirrored strategy.

    On a machine with GPUs it runs once more, mirrored on all of them.
    """
    chosen = _STRATEGIES[request.param]()
    with chosen.scope():
        yield chosen
