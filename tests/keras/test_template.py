"""One trace of the forward pass serves all replicas where that is safe, with the same results."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import mirrorflow
from tests.keras.support import assert_close, build, network, regression, train
from tests.support import mirrored

pytestmark = pytest.mark.filterwarnings("ignore::mirrorflow.errors.DifferenceWarning")
X, Y = regression(13)


class Probe(layers.Layer):
    """Counts its traces in a step, and may do something that only one replica can."""

    def __init__(self, action=lambda layer, x: x):
        super().__init__()
        self.action, self.traces, self.supports_masking = action, 0, True

    def compute_output_shape(self, shape):
        return shape

    def call(self, x):
        self.traces += 1
        return self.action(self, x)


def both_ways(monkeypatch, make, data=(X[:12], Y[:12]), **options):
    """Returns how often the shared run traced the model's `Probe`."""
    results = []
    for setting in ("off", "on"):
        monkeypatch.setenv("MIRRORFLOW_TRACE_ONCE", setting)
        model = build(mirrored(3), make, **options)
        results.append([train(model, *data, batch_size=6), [v.numpy() for v in model.variables]])
    assert_close(*results)
    return next(layer.traces for layer in model.layers if isinstance(layer, Probe))


@pytest.mark.sampled(0)
def test_dropout_and_batch_statistics_stay_each_replicas_own(monkeypatch):
    def make():
        return network(Probe(), layers.BatchNormalization(), layers.Dropout(0.5))

    # The last batch has one row, so its shares have two sizes or none that is static.
    assert both_ways(monkeypatch, make, (X, Y)) <= 3


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.sampled(1)
def test_masks_loops_and_sparse_gradients(masked, monkeypatch):
    def make():
        last = layers.Dense(2) if masked else layers.SimpleRNN(2, return_sequences=True)
        stack = [layers.Embedding(12, 3, mask_zero=masked), last]
        return keras.Sequential([keras.Input((5,), dtype="int32"), *stack, Probe()])

    ids = np.abs(X[:12] * 3).astype("int32")
    targets = np.tile(Y[:12, None], (1, 5, 1))
    # Adagrad tells a sparse gradient from a dense one: it squares repeated rows one by one.
    assert both_ways(monkeypatch, make, (ids, targets), optimizer=keras.optimizers.Adagrad) == 1


def replica():
    return mirrorflow.get_replica_context()


def keep(layer, x):
    layer.kept = x
    return x


OUTSIDE = tf.Variable(2.0)
UNSAFE = {
    "variable": lambda layer, x: x * OUTSIDE,
    "attribute": keep,
    "collective": lambda layer, x: replica().all_reduce("MEAN", x),
    "stateful_random": lambda layer, x: x + 0 * tf.random.normal([]),
    "added_loss": lambda layer, x: (layer.add_loss(tf.reduce_mean(x * x)), x)[1],
    "replica_id": lambda layer, x: x + tf.cast(replica().replica_id_in_sync_group, x.dtype),
}


@pytest.mark.parametrize("name", UNSAFE)
@pytest.mark.sampled(1)
def test_anything_else_is_traced_by_each_replica(name, monkeypatch):
    assert both_ways(monkeypatch, lambda: network(Probe(UNSAFE[name]))) == 1 + 3


def test_a_layer_that_writes_its_kernel_is_traced_by_each_replica(monkeypatch):
    make = lambda: network(Probe(), layers.SpectralNormalization(layers.Dense(3)))  # noqa: E731
    assert both_ways(monkeypatch, make) == 1 + 3


def backward(model, x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = model(x)
    return tape.gradient(y, x)


def forward(model, x):
    with tf.autodiff.ForwardAccumulator(x, tf.ones_like(x)) as accumulator:
        y = model(x)
    return accumulator.jvp(y)


@pytest.mark.parametrize("slope", [backward, forward])
def test_gradients_of_gradients(slope, monkeypatch):
    monkeypatch.setenv("MIRRORFLOW_TRACE_ONCE", "on")
    strategy = mirrored(2)
    model = build(strategy)

    def gradients():
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(slope(model, tf.constant(X)) ** 2)
        return tape.gradient(loss, model.trainable_weights)

    *got, last = strategy.experimental_local_results(
        tf.function(lambda: strategy.run(gradients))()
    )[1]
    *wanted, last_wanted = gradients()
    assert_close(got, wanted)
    assert (last is None) == (last_wanted is None)


@pytest.mark.parametrize(("last", "traces"), [(layers.Identity, 1), (Probe, 4)])
def test_by_default_only_stock_layers_are_shared(last, traces):
    calls = []

    def activation(x):
        calls.append(None)
        return x

    def make():
        return network(*(layers.ReLU() for _ in range(10)), last(), activation=activation)

    model = build(mirrored(4), make)
    calls.clear()
    model.predict_on_batch(X[:8])
    assert len(calls) == traces
