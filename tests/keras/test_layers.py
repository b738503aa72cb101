"""Layers with state or randomness."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

from mirrorflow.errors import DifferenceWarning
from tests.keras.support import (
    assert_close,
    assert_copies_equal,
    build,
    network,
    regression,
    same_as_one_device,
    train,
    trains_like_one_device,
)
from tests.keras.test_losses import sequences, tagger
from tests.support import central, local, mirrored

pytestmark = pytest.mark.filterwarnings("ignore::mirrorflow.errors.DifferenceWarning")


@pytest.mark.sampled(0, gpus=1)
@pytest.mark.parametrize("strategy_of", [mirrored, central])
@pytest.mark.parametrize("renorm", [False, True])
def test_synchronized_batch_normalization(strategy_of, renorm):
    def make():
        return network(layers.BatchNormalization(momentum=0.5, synchronized=True, renorm=renorm))

    trains_like_one_device(regression(18), strategy_of(3), make=make)


@pytest.mark.sampled(0)
def test_synchronized_batch_normalization_under_a_mask():
    def make():
        return tagger(layers.BatchNormalization(momentum=0.5, synchronized=True))

    trains_like_one_device(sequences(), make=make)


@pytest.mark.sampled(1)
@pytest.mark.parametrize("strategy_of", [mirrored, central])
@pytest.mark.parametrize("steps_per_execution", [1, 2])
def test_moving_statistics_are_those_of_the_global_batch(strategy_of, steps_per_execution):
    """The first layer's input does not depend on how the rows are normalized."""

    def job(strategy):
        def make():
            first = layers.BatchNormalization(momentum=0.5)
            return keras.Sequential(
                [keras.Input((5,)), first, network(layers.BatchNormalization())]
            )

        model = build(strategy, make, steps_per_execution=steps_per_execution)
        result = train(model, *regression(17), batch_size=8, validation_data=regression(1))
        assert all(np.isfinite(value).all() for value in tf.nest.flatten(result))
        assert_copies_equal(model)
        return [weight.numpy() for weight in model.layers[0].non_trainable_weights]

    same_as_one_device(job, strategy_of(3))


@pytest.mark.sampled(1)
@pytest.mark.parametrize("strategy_of", [mirrored, central])
def test_seeded_layers_differ_by_replica_and_repeat_from_the_seed(strategy_of, mode):
    def draws():
        strategy = strategy_of(3)
        keras.utils.set_random_seed(1)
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


@pytest.mark.sampled(0)
@pytest.mark.parametrize("strategy_of", [mirrored, central])
def test_training_with_dropout_repeats(strategy_of):
    def job():
        recurrent = lambda: layers.GRU(2, dropout=0.3, recurrent_dropout=0.3, return_sequences=True)  # noqa: E731
        model = build(strategy_of(2), lambda: tagger(recurrent(), layers.Dropout(0.2)))
        result = train(model, *sequences(), batch_size=11)
        assert_copies_equal(model)
        return result

    assert_close(job(), job(), rtol=0, atol=0)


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
        (RunningMean, r"running' have drifted"),
    ],
)
def test_differences_by_nature_warn_once(layer, message):
    model = build(mirrored(), lambda: network(layer(), layer()))
    with pytest.warns(DifferenceWarning, match=message) as given:
        for _ in range(2):
            train(model, *regression(12), batch_size=8)
    texts = [str(w.message) for w in given if w.category is DifferenceWarning]
    assert len(texts) == len(set(texts))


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
