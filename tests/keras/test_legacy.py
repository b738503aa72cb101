"""`tf_keras` gets no adapter: it sees only the strategy and variable protocols."""

import functools

import numpy as np
import pytest
import tensorflow as tf

import mirrorflow
from tests.keras.support import assert_close, regression, scope
from tests.support import central, device, mirrored, run_script

keras = pytest.importorskip("tf_keras")
layers, optimizers = keras.layers, keras.optimizers

X, Y = DATA = regression(16)
QUIET = {"batch_size": 8, "verbose": 0}


def one_device():
    return mirrorflow.OneDeviceStrategy(device(1))


def build(strategy, hidden=list, optimizer=optimizers.SGD, loss="mse", policy=None, **options):
    with scope(strategy):
        keras.utils.set_random_seed(7)
        first = layers.Dense(4, "tanh", kernel_regularizer="l2", dtype=policy)
        model = keras.Sequential([keras.Input((5,)), first, *hidden(), layers.Dense(2)])
        model.compile(optimizer(), loss, [keras.metrics.RootMeanSquaredError()], **options)
    return model


def train(model, data=DATA, callbacks=(), **options):
    """The weights that `fit` leaves, and its logs for each batch and epoch."""
    batches = []
    record = keras.callbacks.LambdaCallback(on_batch_end=lambda _, logs: batches.append(logs))
    fitted = model.fit(*data, shuffle=False, callbacks=[record, *callbacks], **QUIET, **options)
    for weight in model.trainable_weights:
        first, *copies = model.distribute_strategy.experimental_local_results(weight)
        for copy in copies:
            np.testing.assert_array_equal(copy, first)
    return {"weights": model.get_weights(), "batches": batches, **fitted.history}


def same_as_one_device(job, strategies=(one_device, mirrored, central), **tolerance):
    want = job(None)
    for make in strategies:
        assert_close(job(make()), want, **tolerance)


def test_fit_evaluate_and_predict():
    def job(strategy):
        model = build(strategy)
        return [
            train(model, epochs=2, validation_data=regression(8, seed=1)),
            model.evaluate(X, Y, **QUIET),
            model.predict(X[:9], **QUIET),
        ]

    same_as_one_device(job)


def test_single_batches():
    def job(strategy):
        model = build(strategy, run_eagerly=True)
        return model.train_on_batch(X, Y), model.test_on_batch(X, Y), model.predict_on_batch(X[:3])

    same_as_one_device(job)


def synchronized():
    return [layers.BatchNormalization(synchronized=True)]


def with_everything():
    return optimizers.AdamW(
        weight_decay=0.5, global_clipnorm=0.1, use_ema=True, ema_overwrite_frequency=2
    )


@pytest.mark.sampled(0, gpus=1)
@pytest.mark.parametrize(
    "options",
    [
        {"optimizer": with_everything},
        {"optimizer": lambda: optimizers.legacy.Adam(clipnorm=0.1), "steps_per_execution": 2},
        {"hidden": synchronized, "run_eagerly": True},
    ],
    ids=["new_optimizer", "legacy_optimizer", "synchronized_statistics"],
)
def test_training(options):
    same_as_one_device(lambda strategy: train(build(strategy, **options)))


def test_sparse_gradients_class_weights_and_compile_outside_the_scope():
    tokens, labels = np.arange(16) % 7, np.arange(16) % 3 % 2

    def job(strategy):
        with scope(strategy):
            keras.utils.set_random_seed(7)
            model = keras.Sequential([layers.Embedding(7, 2)])
        model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(True), ["accuracy"])
        return train(model, (tokens, labels), class_weight={0: 1.0, 1: 3.0})

    same_as_one_device(job, [mirrored, central])


def test_mixed_bfloat16():
    def job(strategy):
        model = build(strategy, policy="mixed_bfloat16", optimizer=optimizers.legacy.SGD)
        assert model.layers[0](X).dtype == tf.bfloat16
        start = model.get_weights()
        return [w - s for w, s in zip(train(model)["weights"], start, strict=True)]

    # Each replica rounds its own gradient to 8 bits, and a step here is at most 0.01.
    same_as_one_device(job, atol=0.01 * 2**-7)


def test_callbacks_and_checkpoints(tmp_path):
    def job(strategy):
        path = str(tmp_path / str(id(strategy)))
        callbacks = [
            keras.callbacks.ModelCheckpoint(path, save_weights_only=True),
            keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2),
            keras.callbacks.EarlyStopping("loss", min_delta=9.0, restore_best_weights=True),
        ]
        result = train(build(strategy, run_eagerly=True), callbacks=callbacks, epochs=9)
        assert len(result["loss"]) == 2
        plain = build(None)
        plain.load_weights(path).expect_partial()
        return result, plain.get_weights()

    same_as_one_device(job)


@pytest.mark.sampled(1)
@pytest.mark.filterwarnings("ignore:You are saving your model as an HDF5")
@pytest.mark.parametrize(
    ("name", "make"), [("m.keras", mirrored), ("m.h5", central), ("saved_model", mirrored)]
)
def test_saving_and_resuming(name, make, tmp_path):
    def job(strategy):
        path = str(tmp_path / f"{id(strategy)}{name}")
        momentum = functools.partial(optimizers.legacy.SGD, momentum=0.9)
        optimizer = optimizers.Adam if name == "m.keras" else momentum
        model = build(strategy, optimizer=optimizer, run_eagerly=True)
        train(model)
        model.save(path)
        assert_close(keras.models.load_model(path).get_weights(), model.get_weights())
        with scope(strategy):
            loaded = keras.models.load_model(path)
        return train(loaded)

    same_as_one_device(job, [make])


@pytest.mark.sampled(0)
def test_as_tf_keras():
    output = run_script("""
        import os
        os.environ["TF_USE_LEGACY_KERAS"] = "1"
        import tensorflow as tf, mirrorflow

        with mirrorflow.MirroredStrategy(mirrorflow.testing.logical_cpus(2)).scope():
            dense = tf.keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
            model = tf.keras.Sequential([dense])
            model.compile(tf.keras.optimizers.SGD(0.25), "mse")
        loss = model.train_on_batch(tf.ones((4, 1)), tf.ones((4, 1)))
        print(type(model).__module__.split(".")[0], loss, model.get_weights()[0].item())
    """)
    assert output.split() == ["tf_keras", "1.0", "0.5"]


# The rest pins what docs/keras.md lists as different or refused.


def test_uneven_shares_weigh_rows_unequally_unless_the_loss_is_a_sum():
    def weights(strategy, reduction):
        loss = keras.losses.MeanSquaredError(reduction)
        return train(build(strategy, loss=loss, run_eagerly=True), regression(9))["weights"]

    same_as_one_device(lambda strategy: weights(strategy, "sum"), [mirrored])
    got, want = weights(mirrored(), "auto"), weights(None, "auto")
    assert np.isfinite(got[0]).all()
    assert not np.allclose(got[0], want[0], atol=1e-4)


def test_unsynchronized_statistics_are_averaged_over_replicas():
    with mirrored().scope():
        model = keras.Sequential([layers.BatchNormalization(momentum=0.0)])
        model.compile("sgd", "mse")
    model.train_on_batch(X, X)
    assert_close(model.get_weights()[2:], [X.mean(0), (X[:8].var(0) + X[8:].var(0)) / 2])


@pytest.mark.parametrize("make", [one_device, mirrored, central])
def test_tf_keras_refuses_strategies_that_it_does_not_list(make, tmp_path):
    with pytest.raises(ValueError, match="Mixed precision is not supported"):
        build(make(), policy="mixed_float16")
    with make().scope(), pytest.raises(ValueError, match="Loss scaling is not supported"):
        keras.mixed_precision.LossScaleOptimizer(optimizers.SGD())
    with pytest.raises(NotImplementedError, match="BackupAndRestore"):
        train(build(make()), callbacks=[keras.callbacks.BackupAndRestore(str(tmp_path))])


@pytest.mark.sampled(1)
@pytest.mark.parametrize("feature", ["schedule", "constraint"])
def test_central_storage_needs_a_legacy_optimizer_for(feature):
    def job(strategy, kind=optimizers.legacy.SGD):
        rate = optimizers.schedules.ExponentialDecay(0.1, 1, 0.5) if feature == "schedule" else 0.1
        constraint = "unit_norm" if feature == "constraint" else None

        def hidden():
            return [layers.Dense(3, kernel_constraint=constraint)]

        return train(build(strategy, hidden, lambda: kind(rate), run_eagerly=True))

    same_as_one_device(job, [central])
    with pytest.raises(ValueError, match="Expected an `aggregation`"):
        job(central(), optimizers.SGD)
