"""`jit_compile=True` compiles the stretches between collectives."""

import warnings

import pytest
import tensorflow as tf
from keras import layers
from tensorflow.tsl.profiler.protobuf import xplane_pb2

from tests.keras.support import build, network, regression, same_as_one_device, train
from tests.support import central, mirrored

X, Y = regression(32)

pytestmark = pytest.mark.needs_xla


def synchronized():
    return network(layers.BatchNormalization(synchronized=True))


@pytest.mark.parametrize("strategy_of", [central, mirrored])
@pytest.mark.sampled(1)
def test_same_numbers_with_collectives_inside(strategy_of):
    def job(strategy):
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*jit_compile")
            model = build(strategy, synchronized, jit_compile=strategy is not None)
        results = train(model, X, Y, batch_size=8), model.predict(X, batch_size=8, verbose=0)
        assert model.jit_compile is (strategy is not None)
        return results

    same_as_one_device(job, strategy_of(2))


@pytest.mark.sampled(1)
@pytest.mark.parametrize("wanted", [False, True])
def test_xla_runs_only_when_asked(pair, wanted, tmp_path):
    model = build(pair, jit_compile=wanted)
    train(model, X, Y, batch_size=8)
    with tf.profiler.experimental.Profile(
        str(tmp_path), tf.profiler.experimental.ProfilerOptions(3)
    ):
        train(model, X, Y, batch_size=8)
    (file,) = tmp_path.rglob("*.xplane.pb")
    planes = xplane_pb2.XSpace.FromString(file.read_bytes()).planes
    ran = {event.name.rpartition(":")[2] for p in planes for event in p.event_metadata.values()}
    assert ("_XlaRun" in ran) is wanted
    assert ("TanhGrad" in ran or "_MklTanhGrad" in ran) is not wanted
