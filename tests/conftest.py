import contextlib
import threading

import pytest
import tensorflow as tf

from tests.jobs import Starter
from tests.support import STRATEGIES, mirrored


@pytest.fixture(params=list(STRATEGIES))
def strategy(request):
    return STRATEGIES[request.param]()


@pytest.fixture
def pair():
    return mirrored(2)


@pytest.fixture(params=["eager", "traced"])
def mode(request):
    """Calls a function eagerly, or through `tf.function`."""
    return lambda fn, *args: (fn if request.param == "eager" else tf.function(fn))(*args)


@pytest.fixture
def start(tmp_path):
    with contextlib.closing(Starter(tmp_path)) as starter:
        yield starter


@pytest.fixture(autouse=True)
def leaves_no_trace():
    yield
    tf.random.set_seed(None)
    assert not tf.distribute.has_strategy()
    assert not [t.name for t in threading.enumerate() if t.name.startswith("mirrorflow-replica")]
