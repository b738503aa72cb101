import itertools
import random

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from keras import layers
from keras.src.utils import rng_utils

import mirrorflow
from mirrorflow.testing import assert_matches_single_device as check
from tests.keras.support import dataset, network, regression, set_seed
from tests.support import mirrored, run_script

pytestmark = pytest.mark.filterwarnings("ignore::mirrorflow.errors.DifferenceWarning")

X, Y = DATA = regression(11)


def compiled(model=None, optimizer="sgd", **options):
    model = model or network()
    model.compile(optimizer, "mse", **options)
    return model


def replicas():
    return mirrorflow.get_strategy().num_replicas_in_sync


@pytest.mark.sampled(0)
def test_unbuilt_model_with_unseeded_weights_and_generated_log_names():
    seen = []

    def build_model():
        seen.append(replicas())
        start = keras.initializers.RandomNormal(seed=len(seen))
        model = keras.Sequential([layers.Dense(2, kernel_initializer=start)])
        return compiled(model, weighted_metrics=["mae"])

    check(build_model, (X, Y, np.arange(11.0)), 3, batch_size=5, epochs=2)
    assert seen == [1, 3]


@pytest.mark.sampled(0)
def test_outputs_and_metrics_that_keras_numbers():
    def build_model():
        x = keras.Input((5,))
        model = keras.Model(x, [layers.Dense(1, "sigmoid")(x), layers.Dense(2)(x)])
        model.compile("adam", ["bce", "mse"], metrics=[[keras.metrics.AUC()], []])
        return model

    check(build_model, (pd.DataFrame(X), [Y[:, :1] > 0, Y]))


def endless():
    for seed in itertools.count():
        yield regression(5, seed)


class Unrepeatable(keras.utils.PyDataset):
    num_batches = None

    def __init__(self):
        super().__init__()
        self.source = endless()

    def __getitem__(self, index):
        return next(self.source)


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    "make",
    [
        lambda: tf.data.Dataset.from_tensor_slices(DATA).shuffle(11).repeat().batch(5),
        endless,
        Unrepeatable,
    ],
    ids=["shuffled", "generator", "PyDataset"],
)
def test_both_runs_get_the_same_batches(make):
    check(compiled, make(), epochs=2, max_batches=3)


def test_reads_no_more_than_max_batches():
    source = endless()
    check(lambda: compiled(run_eagerly=True), source, max_batches=2)
    np.testing.assert_array_equal(next(source)[0], regression(5, 2)[0])


def test_model_without_call():
    class Trainer(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense = layers.Dense(2)

        def train_step(self, data):
            with tf.GradientTape() as tape:
                loss = keras.losses.MeanSquaredError()(data[1], self.dense(data[0]))
            weights = self.dense.trainable_weights
            self.optimizer.apply(tape.gradient(loss, weights), weights)
            return {"error": loss}

    check(lambda: compiled(Trainer()), [DATA])


def failure(build_model, data=DATA, **options):
    with pytest.raises(AssertionError) as caught:
        check(build_model, data, **options)
    return str(caught.value)


def test_names_the_first_weight_with_both_values_and_obeys_the_tolerance():
    def build_model():
        dense = layers.Dense(1, use_bias=False, kernel_initializer="zeros", name="only")
        model = keras.Sequential([dense], name="net")
        return compiled(model, keras.optimizers.SGD(0.25 * replicas()))

    data = np.array([[0.0, 1.0]] * 2), np.ones((2, 1))
    assert failure(build_model, data).splitlines() == [
        "The weight 'net/only/kernel' differs in fit, after step 1 of epoch 1, in 1 of 2 values, "
        "first at [1, 0] (rtol=0.0001, atol=1e-05).",
        "  one device: 0.5",
        "  2 replicas: 1.0",
    ]
    check(build_model, data, atol=0.5)


def test_names_a_later_step():
    def build_model():
        schedule = keras.optimizers.schedules.PiecewiseConstantDecay([2], [0.1, 0.1 * replicas()])
        return compiled(optimizer=keras.optimizers.SGD(schedule))

    assert "after step 2 of epoch 2" in failure(build_model, batch_size=6, epochs=2)


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    ("method", "change", "message"),
    [
        ("test_step", lambda logs, n: {**logs, "n": 1.0 * n}, "log 'n' differs in evaluate"),
        ("train_step", lambda logs, n: {f"n{n}": 0.0}, "one device: log 'n1' in fit"),
        ("predict_step", lambda y, n: y / (2.0 - n) * 0, "2 replicas: nan"),
        ("predict_step", lambda y, n: y[:n], "output differs in predict, in shape"),
    ],
)
def test_each_phase_is_checked(method, change, message):
    def build_model():
        count = replicas()

        def step(self, data):
            return change(getattr(keras.Sequential, method)(self, data), count)

        return compiled(type("Changed", (keras.Sequential,), {method: step})([layers.Dense(2)]))

    assert message in failure(build_model)


def test_dropout_and_batch_statistics_match():
    check(lambda: compiled(network(layers.Dropout(0.5), layers.BatchNormalization())), DATA)


def test_hint_for_rounding_errors_that_adam_magnifies():
    def build_model():
        keras.utils.set_random_seed(0)
        stack = [layers.Dense(16), layers.BatchNormalization(), layers.Dense(2)]
        return compiled(keras.Sequential(stack), "adam")

    message = failure(build_model, atol=1e-7)
    assert "/bias' differs" in message
    assert "Check with SGD" in message


def test_global_random_state_is_kept_also_on_failure():
    def draws():
        from_keras = float(keras.random.uniform(())), rng_utils.get_random_seed()
        return random.random(), np.random.rand(), float(tf.random.uniform(())), from_keras

    def build_model():
        keras.random.uniform(())
        keras.utils.set_random_seed(2)
        return compiled(network(layers.Dropout(0.5)), keras.optimizers.SGD(0.1 * replicas()))

    set_seed(1)
    expected = draws(), draws()
    set_seed(1)
    first = draws()
    failure(build_model)
    assert (first, draws()) == expected


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"replicas": 0}, ValueError, "`replicas`"),
        ({"replicas": 5}, RuntimeError, r"logical_cpus\(5\).*started with 4"),
        ({"epochs": 0}, ValueError, "`epochs`"),
        ({"batch_size": 0}, ValueError, "`batch_size`"),
        ({"max_batches": 0}, ValueError, "`max_batches`"),
        ({"rtol": float("nan")}, ValueError, "`rtol`"),
        ({"data": []}, ValueError, "at least one batch"),
        ({"data": (X[:0], Y[:0])}, ValueError, "at least one batch"),
        ({"data": [X, Y]}, TypeError, "a tuple as each batch"),
        ({"data": (X, Y, Y, Y)}, TypeError, "one to three arrays"),
        ({"data": None}, TypeError, "arrays or batches"),
        ({"data": [DATA], "batch_size": 2}, ValueError, "no `batch_size`"),
        ({"data": (X * np.nan, Y)}, ValueError, "NaN in weight"),
        ({"build_model": network}, ValueError, "compiled model"),
        ({"build_model": lambda: None}, TypeError, "Keras 3 model"),
        ({"build_model": lambda: compiled(network(layers.Dense(replicas())))}, ValueError, "same"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        check(**{"build_model": compiled, "data": DATA, **arguments})


def test_needs_a_new_model_plain_data_and_no_scope():
    model = compiled()
    with pytest.raises(TypeError, match="a function"):
        check(model, DATA)
    with pytest.raises(ValueError, match="a new model"):
        check(lambda: model, DATA)
    with pytest.raises(TypeError, match="received DistributedDataset"):
        check(compiled, mirrored().experimental_distribute_dataset(dataset(DATA, 4)))
    with mirrored().scope(), pytest.raises(RuntimeError, match="outside the scope"):
        check(compiled, DATA)


@pytest.mark.sampled(0)
def test_splits_the_cpu_in_a_fresh_process():
    output = run_script("""
        import keras, numpy as np, tensorflow as tf, mirrorflow

        def build_model():
            model = keras.Sequential([keras.layers.Dense(1)])
            model.compile("sgd", "mse")
            return model

        mirrorflow.testing.assert_matches_single_device(build_model, (np.eye(4), np.ones(4)), 3)
        print(len(tf.config.list_logical_devices("CPU")))
    """)
    assert output.split() == ["3"]
