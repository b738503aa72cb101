"""What must hold on every Keras release, where the releases differ."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import mirrorflow
from mirrorflow.errors import CheckpointError
from mirrorflow.keras import releases
from tests import environments
from tests.checkpoint.support import Interrupt, interrupted
from tests.keras.support import build, regression, same_as_one_device, scope, train

pytestmark = pytest.mark.cpus_only
X, Y = regression(16)


@pytest.mark.sampled(1)
@pytest.mark.parametrize("shuffle", [False, True])
def test_arrays_that_another_release_shuffled(tmp_path, monkeypatch, shuffle):
    def steps(stop=0, **options):
        model, resume = build(None), mirrorflow.keras.Resume(tmp_path, 2, **options)
        with interrupted(stop):
            train(model, X, Y, batch_size=4, shuffle=shuffle, callbacks=[resume, Interrupt(stop)])
        return int(model.optimizer.iterations)

    steps(stop=3)
    own = releases.way_to_shuffle
    monkeypatch.setattr(releases, "way_to_shuffle", lambda adapter: 1 - own(adapter))
    if shuffle:
        with pytest.raises(CheckpointError, match=r"Keras release shuffles.*data_may_change"):
            steps()
    assert steps(data_may_change=shuffle) == (2 + 4 if shuffle else 4)


@pytest.mark.sampled(1)
@pytest.mark.parametrize("workers", [1, 2])
def test_resume_keeps_the_order_that_keras_gives_a_python_dataset(tmp_path, workers):
    class Numbered(keras.utils.PyDataset):
        num_batches = 6

        def __getitem__(self, index):
            return np.full((1, 1), index, "float32")

    class Noting(keras.Model):
        def train_step(self, data):
            seen.append(int(tf.nest.flatten(data)[0][0, 0]))
            return {"loss": 0.0}

    def order(*callbacks, stop=0):
        seen.clear()
        model = build(None, Noting, run_eagerly=True)
        with interrupted(stop):
            callbacks = [*callbacks, Interrupt(stop)]
            train(model, Numbered(workers), epochs=3, shuffle=True, callbacks=callbacks)
        return [*seen]

    seen = []
    wanted = order()
    assert wanted[:6] != wanted[6:12]
    assert order(mirrorflow.keras.Resume(tmp_path, 2), stop=9) == wanted[:9]
    # Its first step only warms the resumed run up.
    assert order(mirrorflow.keras.Resume(tmp_path, 2))[1:] == wanted[8:]


def test_weights_are_excluded_from_decay_as_on_one_device(monkeypatch):
    """Releases match the patterns against different names."""
    monkeypatch.setenv("MIRRORFLOW_SHARD_OPTIMIZER", "on")

    def job(strategy):
        with scope(strategy):
            weights = [keras.Variable(np.ones(6, "float32"), name=name) for name in "abc"]
            optimizer = keras.optimizers.AdamW(0.1, weight_decay=0.5)
            optimizer.exclude_from_weight_decay(var_names=["^b$", "^c"])
            optimizer.build(weights)
        step = lambda: optimizer.apply([tf.zeros(6)] * 3, weights)  # noqa: E731
        (strategy or tf.distribute.get_strategy()).run(step)
        return [weight.numpy() for weight in weights]

    same_as_one_device(job)


def test_the_matrix_takes_its_packages_from_the_metadata():
    listed = [
        "keras<3.17,>=3.12",
        "numpy>=1.26",
        'mpich>=5.0; sys_platform == "linux"',
        'pytest; extra == "test"',
        'jax; extra == "bench"',
    ]
    oldest, newest = ([*environments.requirements(listed, oldest=end)] for end in (True, False))
    assert oldest == ["numpy==1.26", 'mpich==5.0; sys_platform == "linux"', "pytest"]
    assert newest == [*listed[1:3], "pytest"]
    with pytest.raises(SystemExit, match="lower bound on tqdm"):
        [*environments.requirements(["tqdm"], oldest=True)]
