"""What TensorFlow and Keras need to cross between a caller and its workers."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import mirrorflow

pytestmark = pytest.mark.sampled(0)
X = np.random.default_rng(0).random((12, 128), "float32")


class Scale(keras.layers.Layer):
    def call(self, x):
        return 2 * x


def quartic(y, prediction):
    return keras.ops.mean((y - prediction) ** 4)


def trained(strategy):
    class Shift(keras.layers.Layer):
        def call(self, x):
            return x + 1

    keras.utils.set_random_seed(0)
    with strategy.scope():
        model = keras.Sequential([keras.Input((128,)), keras.layers.Dense(128), Scale(), Shift()])
        model.compile(keras.optimizers.SGD(1e-3, 0.9), quartic, metrics=["mae"])
    history = model.fit(X, X, batch_size=5, epochs=2, shuffle=False, verbose=0)
    return model, history, model.weights


@pytest.mark.parametrize("shard_weights", [False, True])
def test_a_model_its_history_and_weights_come_back_as_one_devices(shard_weights):
    model, history, weights = mirrorflow.spawn(
        lambda: trained(mirrorflow.MultiWorkerMirroredStrategy(shard_weights=shard_weights))
    )
    expected, expected_history, _ = trained(mirrorflow.get_strategy())
    assert history.model is model
    assert type(model.layers[1]) is Scale
    assert history.history["loss"] == pytest.approx(expected_history.history["loss"], rel=1e-4)
    before = expected.get_weights()
    for one in model, expected:  # The optimizer's state has come too.
        one.train_on_batch(X, X)
    for found, wanted in [
        *zip(weights, before, strict=True),
        *zip(model.get_weights(), expected.get_weights(), strict=True),
    ]:
        np.testing.assert_allclose(np.asarray(found), wanted, rtol=1e-4, atol=1e-6)


class Unloadable(keras.Model):
    def __init__(self, units):
        super().__init__()
        self.dense = keras.layers.Dense(units)

    def call(self, x):
        return self.dense(x)

    def get_config(self):
        return {}


class Unsavable(Unloadable):
    def get_config(self):
        raise NotImplementedError


@pytest.mark.parametrize("kind", [Unloadable, Unsavable])
def test_the_weights_of_a_model_that_keras_cannot_rebuild_are_kept(kind):
    def work():
        with mirrorflow.MultiWorkerMirroredStrategy().scope():
            model = kind(3)
            return model, model(X).numpy()

    with pytest.warns(UserWarning, match="load_weights"):
        path, expected = mirrorflow.spawn(work)
    (model := kind(3))(X)
    model.load_weights(path)
    path.unlink()
    np.testing.assert_allclose(model(X), expected, rtol=1e-4, atol=1e-6)


class Uncalled(keras.Model):
    """Like a GAN or a VAE, it trains its parts, and so Keras never counts it as built."""

    def __init__(self):
        super().__init__()
        self.part = keras.Sequential([keras.Input((128,)), keras.layers.Dense(3)])

    def train_step(self, x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(self.part(x) ** 2)
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        return {"loss": loss}

    def get_config(self):
        raise NotImplementedError


def test_the_weights_of_a_model_with_no_call_are_kept():
    def work():
        with mirrorflow.MultiWorkerMirroredStrategy().scope():
            (model := Uncalled()).compile("sgd")
        model.fit(X, verbose=0)
        return model, model.part(X).numpy()

    with pytest.warns(UserWarning, match=r"`model.built = True`.*load_weights"):
        path, expected = mirrorflow.spawn(work)
    (model := Uncalled()).built = True
    model.load_weights(path)
    path.unlink()
    np.testing.assert_allclose(model.part(X), expected, rtol=1e-4, atol=1e-6)


def test_a_model_and_traced_functions_can_be_sent():
    model = keras.Sequential([keras.Input((128,)), keras.layers.Dense(2), Scale()])

    class Doubler(tf.Module):
        @tf.function(input_signature=[tf.TensorSpec([], tf.float32)])
        def __call__(self, x):
            return 2 * x

    @tf.function(input_signature=[tf.TensorSpec([], tf.float32)])
    def half(x):
        return x / 2

    def work():
        return model(X).numpy(), float(half(3)), float(Doubler()(3))

    expected = work()
    outputs, *numbers = mirrorflow.spawn(work, 1)
    np.testing.assert_allclose(outputs, expected[0], rtol=1e-4, atol=1e-6)
    assert numbers == [1.5, 6]


def test_a_dataset_of_the_caller_is_refused_by_name():
    dataset = tf.data.Dataset.range(3)
    with pytest.raises(TypeError, match=r"`dataset` cannot be .* inside the function"):
        mirrorflow.spawn(lambda: [*dataset])


def test_an_ops_error_keeps_its_type_and_traceback_while_the_chief_waits(capsys):
    def work():
        strategy = mirrorflow.MultiWorkerMirroredStrategy()
        tf.function(tf.gather)(tf.ones(2), tf.constant(5 * strategy.cluster_resolver.task_id))
        strategy.barrier()

    with pytest.raises(tf.errors.InvalidArgumentError, match=r"(?s)Raised on worker 1.*in work"):
        mirrorflow.spawn(work)
    assert "Traceback" not in capsys.readouterr().err
