import pytest
import tensorflow as tf

from mirrorflow.errors import ReplicaMismatchError
from mirrorflow.testing import assert_in_sync
from tests.keras.support import build, regression, sgd
from tests.support import mirrored


def test_a_drifted_weight_or_slot_is_named(monkeypatch):
    model = build(mirrored(3), optimizer=lambda: sgd(momentum=0.9))
    monkeypatch.setenv("MIRRORFLOW_STRICT", "true")
    model.fit(*regression(8), verbose=0)
    assert_in_sync(model)
    slot = model.optimizer.momentums[1]
    slot.value.values[2].assign_add(tf.ones(4))
    with pytest.raises(AssertionError, match=f"'{slot.path}', but those of replicas 0 and 2 diff"):
        assert_in_sync(model)
    with pytest.raises(ReplicaMismatchError, match="as do those of 1 more"):
        model.fit(*regression(8), verbose=0)


def test_what_is_not_mirrored_passes(strategy):
    with strategy.scope():
        own = tf.Variable(0.0, synchronization=tf.VariableSynchronization.ON_READ)
        others = [tf.Variable(float("nan")), tf.Variable("text"), tf.Variable([])]
    strategy.run(lambda: own.assign(tf.random.normal([])))
    assert assert_in_sync([own, *others]) is None
    with pytest.raises(TypeError, match="Expected a model or a list of variables, received str"):
        assert_in_sync("model")
