"""Steps and layers that mix rows, read their gradients, or draw random numbers."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import mirrorflow
from mirrorflow.errors import FallbackWarning, ReplicaMismatchError
from mirrorflow.keras import adapter, hooks
from mirrorflow.keras.servers import tapes
from mirrorflow.variables.spread import SpreadVariable
from tests.keras.support import (
    assert_close,
    assert_copies_equal,
    build,
    dataset,
    network,
    regression,
    same_as_one_device,
    train,
)
from tests.keras.test_division import Gan, Vae
from tests.support import central, mirrored
from tests.workers.support import like_one_device, on

X, Y = regression(19)
IDS = (1 + np.abs(X * 2).astype("int32")) * (np.arange(5) < np.arange(19)[:, None] % 5 + 1)


class Contrastive(keras.Sequential):
    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        z = tf.math.l2_normalize(tf.concat([y_pred, self(x + 0.1)], 0), 1)
        rows = tf.shape(x)[0]
        logits = tf.matmul(z, z, transpose_b=True) - 1e4 * tf.eye(2 * rows)
        partners = tf.roll(tf.range(2 * rows), rows, 0)
        return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(partners, logits))


class SharpnessAware(keras.Sequential):
    def gradients(self, x, y):
        with tf.GradientTape() as tape:
            loss = self.compute_loss(x, y, self(x, training=True))
        return tape.gradient(loss, self.trainable_weights)

    def train_step(self, data):
        nudges, _ = tf.clip_by_global_norm(self.gradients(*data), 0.05)
        for weight, nudge in zip(self.trainable_weights, nudges, strict=True):
            weight.assign_add(nudge)
        gradients = self.gradients(*data)
        for weight, nudge in zip(self.trainable_weights, nudges, strict=True):
            weight.assign_sub(nudge)
        self.optimizer.apply(gradients, self.trainable_weights)
        return {"norm": tf.linalg.global_norm(gradients)}


class Penalized(keras.Sequential):
    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        with tf.GradientTape() as tape:
            tape.watch(x)
            scores = self(x)
        slopes = tf.norm(tape.gradient(scores, x), axis=1)
        return super().compute_loss(x, y, y_pred) + tf.reduce_mean((slopes - 1) ** 2)


class Queue(layers.Layer):
    """It keeps the last rows that it saw."""

    def build(self, shape):
        self.rows = self.add_weight((6, shape[1]), "zeros", trainable=False)

    def call(self, x):
        mixed = x + ops.mean(self.rows, 0)
        self.rows.assign(ops.concatenate([self.rows, x])[-6:])
        return mixed


def embedded(*middle):
    first = [keras.Input((5,), dtype="int32"), layers.Embedding(12, 4, mask_zero=True)]
    return keras.Sequential([*first, *middle, layers.Dense(2)])


def stateful():
    first = [keras.Input((5,), batch_size=6), layers.Reshape((5, 1))]
    return keras.Sequential(
        [*first, layers.GRU(3, stateful=True, use_cudnn=False), layers.Dense(2)]
    )


def text():
    words = layers.TextVectorization(vocabulary=["a", "b", "c"])
    first = [keras.Input((), dtype="string"), words, layers.Embedding(5, 3)]
    return keras.Sequential([*first, layers.GlobalAveragePooling1D(), layers.Dense(2)])


def noisy():
    random = layers.Dropout(0.3), layers.GaussianNoise(0.2), layers.Dropout(0.2, noise_shape=(1, 4))
    return network(*random, layers.BatchNormalization(momentum=0.5))


WORDS = tf.constant([" ".join("abc"[: 1 + i % 3] * (1 + i // 6)) for i in range(19)])
WIDE = np.tile(X, 13)[:, :64]
#: The model, its data, and its batch size.
CASES = {
    "stateful": (stateful, (X[:18], Y[:18]), 6),
    "text": (text, (WORDS, Y), 8),
    "queue": (lambda: network(Queue()), (X, Y), 8),
    "penalized": (lambda: Penalized([network()]), (X, Y), 8),
    "contrastive": (lambda: Contrastive([network()]), (X, Y), 8),
    "vae": (Vae, WIDE, 8),
    "gan": (Gan, WIDE, 8),
    "recurrent": (
        lambda: embedded(layers.LSTM(3, dropout=0.2, recurrent_dropout=0.2)),
        (IDS, Y),
        8,
    ),
    "sparse": (lambda: embedded(layers.GlobalAveragePooling1D()), (IDS, Y), 8),
    "sharpness": (lambda: SharpnessAware([network(layers.BatchNormalization())]), (X, Y), 8),
    "noisy": (noisy, (X, Y), 8),
}


def session(strategy, name, **options):
    make, data, size = CASES[name]
    model = build(strategy, make, lambda: keras.optimizers.Adam(0.01, epsilon=1e-3), **options)
    result = train(model, dataset(data, size), epochs=2)
    assert_copies_equal(model)
    if isinstance(data, tuple):
        result["rows"] = model.predict(dataset(data[0], size), verbose=0)
    return result


@pytest.mark.sampled(1, gpus=1)
@pytest.mark.parametrize("strategy_of", [central, mirrored])
@pytest.mark.parametrize("name", CASES)
def test_in_one_process(name, strategy_of):
    same_as_one_device(lambda strategy: session(strategy, name), strategy_of(3), atol=1e-5)


@pytest.mark.sampled(1)
@on("2x2-mpi", "2x1-mpi")
@pytest.mark.parametrize("name", CASES)
def test_on_workers(job, name):
    like_one_device(job, lambda strategy: session(strategy, name), atol=1e-5)


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    "options",
    [
        pytest.param({"jit_compile": True}, marks=pytest.mark.needs_xla),
        {"steps_per_execution": 2},
        {"run_eagerly": True},
    ],
    ids=str,
)
def test_random_layers_however_the_step_is_compiled(options):
    same_as_one_device(lambda strategy: session(strategy, "noisy", **options), atol=1e-5)


def test_eager_steps_say_once_that_nothing_is_divided(pair):
    with pytest.warns(FallbackWarning, match="run_eagerly") as caught:
        train(build(pair, run_eagerly=True), X, Y, batch_size=8)
    assert [one.category for one in caught].count(FallbackWarning) == 1


@pytest.mark.sampled(0)
def test_a_run_that_resumes_on_another_replica_count_is_the_same_run(tmp_path):
    def run(strategy, epochs, folder):
        model = build(strategy, noisy, keras.optimizers.Adam)
        resume = mirrorflow.keras.Resume(tmp_path / folder)
        return train(model, X, Y, batch_size=8, epochs=epochs, callbacks=[resume])["weights"]

    run(mirrored(2), 1, "moved")
    assert_close(run(mirrored(3), 2, "moved"), run(None, 2, "stayed"), atol=1e-5)


@pytest.mark.cpus_only
def test_fit_needs_no_hook_on_a_loss_metric_layer_or_step_of_an_optimizer(monkeypatch):
    monkeypatch.setenv("MIRRORFLOW_SHARD_OPTIMIZER", "on")
    strategy = mirrored(3)
    with strategy.scope():
        needed = adapter.FOR_FIT
    assert not [h.path for h in needed if h.module.startswith(("losses", "metrics", "layers"))]
    for owner, name in map(hooks.Hook.locate, {*adapter.HOOKS, *tapes.HOOKS} - {*needed}):
        monkeypatch.setattr(owner, name, vars(owner)[name].__wrapped__)
    same_as_one_device(lambda strategy: session(strategy, "noisy"), strategy, atol=1e-5)
    model = build(strategy, optimizer=keras.optimizers.Adam)
    train(model, X, Y)
    assert isinstance(model.optimizer.variables[-1].value, SpreadVariable)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("masks", [False, True])
def test_shares_that_were_padded_apart(masks, pair):
    def make():
        first = [keras.Input((None,), dtype="int32"), layers.Embedding(12, 4, mask_zero=masks)]
        return keras.Sequential([*first, layers.GlobalAveragePooling1D(), layers.Dense(2)])

    def padded(size):
        rows = tf.data.Dataset.range(8).map(lambda i: (tf.range(1, i + 2), tf.gather(Y, i)))
        return rows.padded_batch(size)

    shares = pair.distribute_datasets_from_function(lambda _: padded(2))
    if masks:
        assert_close(train(build(pair, make), shares), train(build(None, make), padded(4)))
    else:
        with pytest.raises(ReplicaMismatchError, match=r"shapes \(2, 2\), \(2, 4\). Pad them"):
            train(build(pair, make), shares)


def test_a_batch_whose_arrays_have_different_rows():
    class Unpaired(keras.Sequential):
        def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
            return ops.sum(ops.square(ops.mean(y_pred, 0) - ops.mean(y, 0)))

    def job(strategy):
        model = build(strategy, lambda: Unpaired([network()]))
        return model.train_on_batch(X[:7], Y[:4]), model.get_weights()

    same_as_one_device(job)


@pytest.mark.cpus_only
def test_a_dataset_in_the_step_reads_variables_in_the_programs_order():
    """TensorFlow Recommenders ranks its candidates so, in the step that updates them."""

    class Counter(keras.Model):
        def __init__(self):
            super().__init__()
            count = self.count = self.add_weight(shape=(), initializer="zeros")
            readings = tf.data.Dataset.range(100).map(lambda _: count + 0.0)
            self.total = lambda: readings.reduce(0.0, tf.add)
            self.built = True

        def train_step(self, data):
            before = self.total()
            self.count.assign_add(1.0)
            return {"before": before, "after": self.total()}

    with mirrored(2).scope():
        model = Counter()
        model.compile()
    logs = [model.train_on_batch(*regression(4), return_dict=True) for _ in range(3)]
    assert logs == [{"before": 100 * step, "after": 100 * (step + 1)} for step in range(3)]
