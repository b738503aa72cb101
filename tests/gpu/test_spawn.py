import pytest

CALLER = """
import warnings, keras, numpy as np

def train():
    strategy = mirrorflow.MultiWorkerMirroredStrategy()
    with strategy.scope():
        model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
        model.compile("sgd", "mse")
    model.fit(np.ones((4, 2)), np.ones(4), verbose=0)
    assert "GPU" in strategy.extended.worker_devices[0]
    return model

{first}
with warnings.catch_warnings(record=True) as given:
    warnings.simplefilter("always")
    model = mirrorflow.spawn(train)
    assert mirrorflow.spawn(os.getenv, args=("TF_FORCE_GPU_ALLOW_GROWTH",)) is None
print("warned", sum("Expected free GPUs" in str(one.message) for one in given))
print("steps", int(model.optimizer.iterations.numpy()))
"""


@pytest.mark.sampled(gpus=0)
@pytest.mark.parametrize(
    ("first", "warnings"),
    [("", 0), ("tf.ones(1)", 2), ("tf.config.set_visible_devices([], 'GPU'); tf.ones(1)", 0)],
)
def test_a_caller_that_holds_the_gpus_memory_is_warned(start, monkeypatch, first, warnings):
    monkeypatch.delenv("TF_FORCE_GPU_ALLOW_GROWTH")
    code, output = start(CALLER.format(first=first))()
    assert code == 0, output
    assert f"warned {warnings}\nsteps 1\n" in output
