"""Layers with state or randomness."""

import inspect

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

from mirrorflow.errors import DifferenceWarning
from tests.keras.support import (
    build,
    dataset,
    network,
    regression,
    same_as_one_device,
    scope,
    set_seed,
    train,
    trains_like_one_device,
)
from tests.keras.test_losses import sequences, tagger
from tests.support import central, local, mirrored, per_replica, replica

pytestmark = pytest.mark.filterwarnings("ignore::mirrorflow.errors.DifferenceWarning")
HAS_RENORM = "renorm" in inspect.signature(layers.BatchNormalization).parameters


@pytest.mark.sampled(0, gpus=1)
@pytest.mark.parametrize("strategy_of", [mirrored, central])
@pytest.mark.parametrize("options", [{}, *[{"renorm": True}] * HAS_RENORM], ids=str)
def test_synchronized_batch_normalization(strategy_of, options):
    def make():
        return network(layers.BatchNormalization(momentum=0.5, synchronized=True, **options))

    trains_like_one_device(regression(18), strategy_of(3), make=make)


@pytest.mark.sampled(0)
def test_synchronized_batch_normalization_under_a_mask():
    def make():
        return tagger(layers.BatchNormalization(momentum=0.5, synchronized=True))

    trains_like_one_device(sequences(), make=make)


@pytest.mark.sampled(1)
@pytest.mark.parametrize("strategy_of", [mirrored, central])
def test_seeded_layers_differ_by_replica_and_repeat_from_the_seed(strategy_of, mode):
    def draws():
        strategy = strategy_of(3)
        set_seed(1)
        with strategy.scope():
            seeded = [layers.Dropout(0.5), layers.GaussianNoise(1, seed=1)]
            seeded.append(layers.GaussianNoise(1, seed=2))

        def step():
            ones = tf.ones((1, 64))
            return [layer(ones, training=True) for layer in seeded] + [keras.random.normal((1, 64))]

        return np.array([local(strategy, mode(lambda: strategy.run(step))) for _ in range(2)])

    first = draws()
    assert len(np.unique(first.reshape(-1, 64), axis=0)) == 2 * 3 * 4
    np.testing.assert_array_equal(draws(), first)


class RunningMean(layers.Layer):
    def build(self, shape):
        self.mean = self.add_weight(shape=(), initializer="zeros", trainable=False, name="running")

    def call(self, x):
        self.mean.assign(ops.mean(x))
        return x


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (lambda: layers.Dropout(0.1), "own random numbers"),
        (layers.BatchNormalization, "synchronized=True"),
    ],
)
def test_differences_inside_run_warn_once(layer, message, pair):
    model = build(pair, lambda: network(layer(), layer()))
    with pytest.warns(DifferenceWarning, match=message) as given:
        for _ in range(2):
            pair.run(model, (regression(4)[0],), {"training": True})
    assert len([w for w in given if w.category is DifferenceWarning]) == 1


@pytest.mark.sampled(2)
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("synchronized", [False, True])
def test_moving_statistics_inside_run_are_those_of_the_global_batch(synchronized, masked):
    x = regression(21)[0].reshape(7, 3, 5)

    def job(strategy):
        with scope(strategy):
            layer = layers.BatchNormalization(momentum=0.5, synchronized=synchronized)
            layer.build(x.shape)
        strategy = strategy or tf.distribute.get_strategy()
        (shares,) = strategy.experimental_distribute_dataset(dataset(x, 7))
        step = lambda x: layer(x, training=True, mask=x[..., 0] > -1 if masked else None)  # noqa: E731
        outputs = strategy.gather(tf.function(lambda: strategy.run(step, (shares,)))(), 0)
        return layer.get_weights(), outputs.numpy() * synchronized

    same_as_one_device(job, atol=1e-5)


def test_inside_run_each_replica_keeps_what_it_leaves_on_a_layer(pair):
    class Keeping(layers.Layer):
        def call(self, x):
            self.seen = x
            self.add_loss(2 * x)
            return replica().all_reduce("SUM", x)

    def step(x):
        return layer(x), layer.seen, *layer.losses

    layer = Keeping()
    assert local(pair, pair.run(step, (per_replica(pair, 1.0, 3.0),))) == [(4, 1, 2), (4, 3, 6)]


def test_a_layer_that_writes_a_weight_from_its_rows():
    trains_like_one_device(regression(12), make=lambda: network(RunningMean()))


@pytest.mark.sampled(1)
@pytest.mark.filterwarnings("error::mirrorflow.errors.DifferenceWarning")
@pytest.mark.parametrize("options", [{}, {"steps_per_execution": 2}, {"run_eagerly": True}])
def test_layers_that_cannot_take_an_empty_batch(options):
    def make():
        inputs = keras.Input((5,))
        x = layers.Conv2D(4, 2, padding="same")(layers.Reshape((-1, 1, 1))(inputs))
        x = layers.Reshape((-1, 4))(layers.MaxPooling2D((2, 1))(x))
        x = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 2)(x, x))
        return keras.Model(inputs, layers.Dense(2)(layers.GlobalMaxPooling1D()(x)))

    def job(strategy):
        model, (x, y) = build(strategy, make, **options), regression(5)
        return train(model, x, y, batch_size=4), model.predict(x, batch_size=4, verbose=0)

    same_as_one_device(job, mirrored(2))


def test_a_central_weight_that_a_layer_rewrites_from_weights():
    def make():
        return network(layers.SpectralNormalization(layers.Dense(3)))

    trains_like_one_device(regression(9), central(3), make=make)
