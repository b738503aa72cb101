"""Keras under each strategy, with batches that divide evenly."""

import keras
import pytest

import mirrorflow
from tests.keras.support import assert_close, assert_copies_equal, build, regression, train
from tests.support import central, device, mirrored

STRATEGIES = {
    "default": mirrorflow.get_strategy,
    "one_device": lambda: mirrorflow.OneDeviceStrategy(device(2)),
    **{f"mirrored_{n}": lambda n=n: mirrored(n) for n in (1, 2, 4)},
    **{f"central_{n}": lambda n=n: central(n) for n in (1, 2, 4)},
    "to_one_device": lambda: mirrored(4, cross_device_ops=mirrorflow.ReductionToOneDevice()),
    "hierarchical": lambda: mirrored(4, cross_device_ops=mirrorflow.HierarchicalCopyAllReduce()),
}


def session(strategy):
    x, y = regression(48)
    model = build(strategy, optimizer=lambda: keras.optimizers.Adam(0.01), metrics=lambda: ["mae"])
    result = train(model, x, y, batch_size=8, epochs=2, validation_data=regression(16, seed=1))
    assert_copies_equal(model)
    return result, model.evaluate(x, y, batch_size=16, verbose=0), model.predict(x, verbose=0)


@pytest.fixture(scope="module")
def one_device():
    return session(None)


@pytest.mark.sampled(0, gpus=1)
@pytest.mark.parametrize("name", STRATEGIES)
def test_fit_evaluate_and_predict(name, one_device):
    assert_close(session(STRATEGIES[name]()), one_device, rtol=0, atol=1e-5)
