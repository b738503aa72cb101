import pytest
import tensorflow as tf

from tests.v1.support import config, v1


@pytest.fixture
def graph():
    with tf.Graph().as_default() as default:
        yield default


@pytest.fixture
def session(graph):
    with tf.compat.v1.Session(config=config()) as opened:
        yield opened


@pytest.fixture(params=["functional", "v1"])
def control_flow(request):
    if request.param == "v1":
        v1.disable_control_flow_v2()
    yield
    v1.enable_control_flow_v2()
