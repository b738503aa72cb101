"""The contract between the adapter and the installed Keras."""

import keras
import pytest

from mirrorflow.errors import CompatibilityError
from mirrorflow.keras import adapter, features
from mirrorflow.keras.fit import legacy
from mirrorflow.keras.hooks import Hook
from mirrorflow.keras.servers import tapes
from tests.support import ROOT, local, run_script

HOOKS = (*adapter.HOOKS, *legacy.HOOKS, *tapes.HOOKS)


def test_the_installed_keras_has_all_that_is_needed(pair):
    with pair.scope():
        assert not features.refused
    # Before Keras 3.16, nothing turns `jit_compile` off for several replicas.
    assert {hook.path for hook in HOOKS if not hook.exists()} <= {
        "_uses_multi_replica_tf_distribute"
    }
    needed = set().union(*adapter.NEEDS.values(), *legacy.NEEDS.values())
    assert {*HOOKS} - needed == {*adapter.OPTIONAL, *tapes.HOOKS}


@pytest.mark.parametrize("hook", [*filter(Hook.exists, HOOKS)], ids=lambda hook: hook.path)
def test_hook_is_set_and_documented(hook, pair):
    with pair.scope():
        owner, name = hook.locate()
    assert getattr(owner, name).__code__.co_name == "hooked"
    assert getattr(owner, name).__wrapped__.__code__.co_name != "hooked"
    assert f"`{hook.path}`" in (ROOT / "docs/architecture.md").read_text()


@pytest.mark.parametrize(
    ("module", "path", "received"),
    [
        ("gone", "Loss.call", "no such name"),
        ("losses.loss", "Loss.gone", "no such name"),
        ("losses.loss", "Loss.call", "parameters"),
    ],
)
def test_a_hook_that_does_not_fit_is_named(module, path, received):
    with pytest.raises(CompatibilityError, match=f"{path}.*received {received}.*Keras 3"):
        Hook(module, path, lambda original, self, renamed: None).locate()


def test_replicas_see_the_callers_keras_settings(pair):
    keras.config.set_dtype_policy("mixed_bfloat16")
    try:
        seen = pair.run(lambda: keras.config.dtype_policy().name)
    finally:
        keras.config.set_dtype_policy("float32")
    assert set(local(pair, seen)) == {"mixed_bfloat16"}


@pytest.mark.needs_xla
@pytest.mark.sampled(0)
def test_other_models_behave_as_without_mirrorflow():
    output = run_script("""
        import tensorflow as tf, keras, numpy as np, mirrorflow
        from tests.keras.support import *
        devices = mirrorflow.testing.logical_cpus(2)

        def results(strategy):
            hidden = lambda: (keras.layers.BatchNormalization(), keras.layers.Dropout(0.5))
            model = build(strategy, lambda: network(*hidden()), lambda: sgd(clipnorm=0.1),
                          metrics=lambda: [keras.metrics.RootMeanSquaredError()])
            x, y = regression(22)
            return tf.nest.flatten([
                train(model, x, y, batch_size=8), model.train_on_batch(x, y),
                model.predict_on_batch(x),
            ])

        stock = tf.distribute.MirroredStrategy(devices, tf.distribute.ReductionToOneDevice())
        before = results(None), results(stock)
        results(mirrorflow.MirroredStrategy(devices))
        after = results(None), results(stock)
        for old, new in zip(before, after):
            print([i for i, pair in enumerate(zip(old, new)) if not np.array_equal(*pair)])
    """)
    assert output.split() == ["[]", "[]"]
