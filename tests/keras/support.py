"""Small models and data, and the comparison with one device."""

import contextlib

import keras
import numpy as np
import tensorflow as tf
from keras import layers
from keras.src.backend.common import global_state

from mirrorflow.keras.fit import inputs, steps
from mirrorflow.variables.spread import SpreadVariable
from tests import simulated_gpu
from tests.support import mirrored

#: For MIRRORFLOW_COMPILE_UPDATE, wherever there is XLA.
COMPILED = "off" if simulated_gpu.is_loaded() else "on"
#: Until its rewrite in Keras 3.13, `Muon` fails under TensorFlow on one device too.
HAS_MUON = hasattr(keras.optimizers.Muon, "lr_adjust")


def scope(strategy):
    return contextlib.nullcontext() if strategy is None else strategy.scope()


def set_seed(seed):
    """Keras 3.12 would keep its global generator as it stands."""
    keras.utils.set_random_seed(seed)
    global_state.set_global_attribute("global_seed_generator", None)


def regression(rows, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, 5)).astype("float32")
    return x, np.sin(x[:, :2]) + x[:, 2:3] * x[:, 3:]


def dataset(arrays, batch_size):
    return tf.data.Dataset.from_tensor_slices(arrays).batch(batch_size)


def network(*hidden, outputs=2, activation=None, **options):
    first = layers.Dense(4, "tanh", **options)
    return keras.Sequential([keras.Input((5,)), first, *hidden, layers.Dense(outputs, activation)])


def sgd(**options):
    return keras.optimizers.SGD(0.05, **options)


def build(strategy, make=network, optimizer=sgd, loss="mse", metrics=list, **options):
    with scope(strategy):
        set_seed(7)
        model = make()
        model.compile(optimizer(), loss, metrics=metrics() or None, **options)
    return model


def train(model, *data, **options):
    """The weights and logs that `fit` leaves."""
    history = model.fit(*data, **{"shuffle": False, "verbose": 0, **options}).history
    return {"weights": model.get_weights(), **history}


def assert_close(got, want, rtol=1e-4, atol=1e-6):
    tf.nest.assert_same_structure(got, want)
    for (path, wanted), value in zip(
        keras.tree.flatten_with_path(want), keras.tree.flatten(got), strict=True
    ):
        assert np.isfinite(wanted).all(), path
        assert np.shape(value) == np.shape(wanted), path
        np.testing.assert_allclose(value, wanted, rtol, atol, err_msg=str(path))


def assert_copies_equal(model):
    for weight in [*model.weights, *(model.optimizer.variables if model.compiled else [])]:
        if isinstance(weight.value, SpreadVariable):
            continue
        first, *copies = model.distribute_strategy.experimental_local_results(weight.value)
        for copy in copies:
            np.testing.assert_array_equal(copy, first, err_msg=weight.path)


def same_as_one_device(job, strategy=None, **tolerance):
    """`job(strategy)` must give on `strategy`, by default 3 replicas, what `job(None)` gives."""
    assert_close(job(strategy or mirrored(3)), job(None), **tolerance)


def trains_like_one_device(data, strategy=None, fit=None, **options):
    def job(strategy):
        model = build(strategy, **options)
        result = train(model, *data, **{"batch_size": 8, **(fit or {})})
        assert_copies_equal(model)
        return result

    same_as_one_device(job, strategy)


def program_of(model, batch, is_open=False):
    """The plan of the training step. With `is_open`, for a batch of any size."""
    shares = inputs.split(batch, model.distribute_strategy)

    def spec(array):
        return tf.TensorSpec([None, *array.shape[1:]], array.dtype)

    step = steps.Step(model, model.train_step, "fit", autograph=not isinstance(model, keras.Model))
    return step.partitioned.program(shares, tf.nest.map_structure(spec, batch) if is_open else None)
