"""Keras on several workers gives, on each of them, what it gives on one device."""

import contextlib
import csv
import io

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from mirrorflow.errors import DifferenceWarning
from tests import manual
from tests.keras.support import assert_close, build, dataset, network, regression, scope, sgd, train
from tests.workers.support import everywhere, like_one_device, on, on_each_shape, on_two, worker
from tests.workers.test_input import Policy, with_policy


def rich_model(strategy, **options):
    """Sparse gradients, a mask, shared statistics, a penalty, clipping and a non-linear metric."""

    def make():
        ids = keras.Input((3,), dtype="int32")
        x = layers.Embedding(9, 4, mask_zero=True)(ids)
        x = layers.BatchNormalization(synchronized=True)(x)
        return keras.Model(ids, layers.Dense(2, kernel_regularizer="l2")(x))

    def metrics():
        return [keras.metrics.RootMeanSquaredError()]

    return build(
        strategy, make, lambda: sgd(momentum=0.9, clipnorm=0.5), metrics=metrics, **options
    )


def sequences(rows):
    rng = np.random.default_rng(0)
    ids = rng.integers(9, size=(rows, 3), dtype="int32")
    ids[:, 0] += ids[:, 0] == 0
    return ids, rng.normal(size=(rows, 3, 2)).astype("float32")


@pytest.mark.sampled(1)
@everywhere
def test_fit_evaluate_and_predict(job):
    """The last batch has one row, so some workers have none."""

    def work(strategy):
        x, y = sequences(25)
        model = rich_model(strategy)
        trained = train(model, x, y, batch_size=12, epochs=2, shuffle=True)
        logs = model.evaluate(x, y, batch_size=5, verbose=0, return_dict=True)
        return trained, logs, model.predict(x, batch_size=12, verbose=0)

    chiefs, *others = like_one_device(job, work)
    for other in others:
        assert_close(other, chiefs, rtol=0, atol=0)


@pytest.mark.sampled(1)
@on_each_shape
def test_custom_loop(job):
    def work(strategy):
        model = build(strategy, optimizer=keras.optimizers.Adam)
        with scope(strategy):
            metric = keras.metrics.MeanAbsoluteError()
        strategy = strategy or tf.distribute.get_strategy()

        def step(x, y):
            with tf.GradientTape() as tape:
                predicted = model(x)
                errors = keras.losses.mean_squared_error(y, predicted)
                loss = tf.nn.compute_average_loss(errors, global_batch_size=7)
            weights = model.trainable_weights
            model.optimizer.apply(tape.gradient(loss, weights), weights)
            metric.update_state(y, predicted)
            return loss

        run = tf.function(lambda batch: strategy.reduce("SUM", strategy.run(step, batch), None))
        batches = strategy.experimental_distribute_dataset(dataset(regression(19), 7))
        return [*map(float, map(run, batches))], float(metric.result()), model.get_weights()

    like_one_device(job, work)


def two_heads():
    inputs = keras.Input((5,))
    hidden = layers.Dense(4, "tanh", activity_regularizer="l2")(inputs)
    return keras.Model(inputs, [layers.Dense(2, "sigmoid", name=name)(hidden) for name in "ab"])


@on("2x1-mpi", "2x2-mpi")
@pytest.mark.sampled(0)
def test_losses_that_look_across_the_batch(job):
    def work(strategy):
        x, y = regression(17)
        y = (y > 0).astype("float32")
        model = build(strategy, two_heads, loss=["dice", "mse"], metrics=lambda: [["auc"], []])
        return train(model, x, [y, 1 - y], batch_size=8, validation_data=(x[:1], [y[:1]] * 2))

    like_one_device(job, work)


class HandWritten(keras.Sequential):
    def train_step(self, data):
        x, y = data
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(self(x) - y))
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        return {"mean": loss, "sum": tf.reduce_sum(y)}


class StaticBatch(layers.Layer):
    def call(self, x):
        return tf.reshape(x, [x.shape[0], -1])

    def compute_output_shape(self, shape):
        return shape


def convolution():
    return network(
        layers.Reshape((2, 2, 1)), layers.Conv2D(2, 1), layers.MaxPool2D(), layers.Flatten()
    )


VARIANTS = {
    "eager": {"run_eagerly": True},
    "accumulation": {"optimizer": lambda: sgd(gradient_accumulation_steps=2)},
    "own step": {"make": lambda: HandWritten([keras.Input((5,)), layers.Dense(2)])},
    "built late": {"make": lambda: keras.Sequential([layers.Dense(3), layers.Dense(2)])},
    "convolution": {"make": convolution},
    "steps_per_execution": {"steps_per_execution": 2},
}


@pytest.mark.sampled(0)
@on_two
@pytest.mark.parametrize("variant", VARIANTS)
def test_ways_to_compile(job, variant):
    def work(strategy):
        model = build(strategy, **VARIANTS[variant])
        batches = dataset(regression(15), 7)
        return train(model, batches, epochs=2), model.predict(batches, verbose=0)

    like_one_device(job, work)


@on("2x1-mpi", "2x2-mpi")
@pytest.mark.parametrize("rows", [3, 5])
@pytest.mark.sampled(0)
def test_a_share_of_one_row_is_traced_like_the_others(job, rows):
    def work(strategy):
        model = build(strategy, lambda: network(activity_regularizer="l2"))
        return train(model, *regression(rows), batch_size=rows)

    like_one_device(job, work)


@on_two
def test_the_chief_may_build_a_model_of_its_own(job):
    def work(strategy):
        if strategy is not None and not worker(strategy):
            network()
        model = build(strategy, optimizer=lambda: sgd(momentum=0.5))
        return train(model, *regression(4), batch_size=4)

    like_one_device(job, work)


@pytest.mark.sampled(0, gpus=1)
@on_two
def test_a_static_batch_size_is_kept(job):
    def work(strategy):
        model = build(strategy, lambda: network(StaticBatch()))
        x, y = regression(16)
        return train(model, x, y, batch_size=8), model.predict(x, batch_size=8, verbose=0)

    like_one_device(job, work)


@pytest.mark.sampled(0)
@on("3x1-mpi")
def test_single_batches(job):
    def work(strategy):
        model = build(strategy)
        x, y = regression(5)
        logs = [model.train_on_batch(x, y), model.train_on_batch(x[:2], y[:2])]
        return logs, model.test_on_batch(x, y), model.predict_on_batch(x[:4])

    like_one_device(job, work)


class Batches(keras.utils.PyDataset):
    def __len__(self):
        return 3

    def __getitem__(self, index):
        return regression(3 + index, seed=index)


@pytest.mark.sampled(0)
@on_two
def test_python_input(job):
    def work(strategy):
        model = build(strategy)
        trained = train(model, Batches(), epochs=2, shuffle=True)
        return trained, model.evaluate((Batches()[index] for index in range(3)), verbose=0)

    like_one_device(job, work)


@on("2x1-mpi", "2x2-ring")
@pytest.mark.sampled(0)
def test_workers_with_unequal_data_finish_together(job):
    x, y = regression(11)
    devices = job.devices

    def work(strategy):
        model = build(strategy, metrics=lambda: ["mae"])
        if strategy is None:
            return model.evaluate(x, y, verbose=0), model.evaluate(x, y, verbose=0)
        own = slice(2, None) if worker(strategy) else slice(2)
        from_function = strategy.distribute_datasets_from_function(
            lambda _: dataset((x[own], y[own]), 2)
        )
        unsharded = with_policy(dataset((x[own], y[own]), 4), Policy.OFF)
        logs = model.evaluate(from_function, verbose=0), model.evaluate(unsharded, verbose=0)
        model.fit(from_function, epochs=2, verbose=0, shuffle=False)
        assert int(model.optimizer.iterations) == 2 * -(-5 // devices)
        return logs

    like_one_device(job, work)


@on_two
def test_stock_callbacks(job, tmp_path):
    def work(strategy):
        folder = tmp_path / str(worker(strategy))
        folder.mkdir()
        model = build(strategy, optimizer=lambda: sgd(momentum=0.5))
        callbacks = [
            keras.callbacks.ModelCheckpoint(folder / "{epoch}.keras"),
            keras.callbacks.CSVLogger(folder / "log.csv"),
            keras.callbacks.EarlyStopping("loss", min_delta=10, patience=2),
            keras.callbacks.ReduceLROnPlateau("loss", min_delta=10, patience=1),
        ]
        with contextlib.redirect_stdout(io.StringIO()) as shown:
            history = model.fit(
                *regression(16), batch_size=8, epochs=9, callbacks=callbacks
            ).history
        if not worker(strategy):
            model.save(tmp_path / "chief.keras")
            model.export(tmp_path / "export", verbose=False)
            tf.train.Checkpoint(model=model).write(str(tmp_path / "checkpoint"))
        strategy.reduce("SUM", 0)
        return shown.getvalue(), history, model.get_weights()

    (shown, history, weights), other = job(work)
    assert "Epoch 3/9" in shown
    assert other[:2] == ("", history)
    assert history["learning_rate"] == pytest.approx([0.05, 0.05, 0.005])
    assert not [*(tmp_path / "1").iterdir()]
    assert len([*csv.DictReader((tmp_path / "0/log.csv").read_text().splitlines())]) == 3
    for saved in "chief.keras", "0/3.keras":
        assert_close(keras.saving.load_model(tmp_path / saved).get_weights(), weights, rtol=0)


@on("3x1-mpi")
def test_a_stop_on_one_worker_stops_all_on_that_step(job):
    def work(strategy):
        model = build(strategy)
        steps = []

        def stop(number, logs):
            model.stop_training = number == 1 and worker(strategy) == 2

        for moment in "on_train_batch_end", "on_epoch_end":
            callback = keras.callbacks.LambdaCallback(**{moment: stop})
            train(model, *regression(18), batch_size=6, epochs=5, callbacks=[callback])
            steps.append(int(model.optimizer.iterations))
        return steps

    assert job(work) == [[2, 8]] * 3


@pytest.mark.sampled(0)
@on_two
def test_backup_and_restore_needs_no_shared_disk(job, tmp_path):
    def interrupt(epoch, logs):
        if epoch == 1:
            raise InterruptedError

    def work(strategy):
        folder = tmp_path / (str(worker(strategy)) if strategy else "one")

        def attempt(*more):
            model = build(strategy, optimizer=lambda: sgd(momentum=0.5))
            callbacks = [keras.callbacks.BackupAndRestore(folder), *more]
            return train(model, *regression(8), batch_size=4, epochs=3, callbacks=callbacks)

        with pytest.raises(InterruptedError):
            attempt(keras.callbacks.LambdaCallback(on_epoch_begin=interrupt))
        return attempt()

    assert len(like_one_device(job, work)[1]["loss"]) == 2


class Remembering(layers.Layer):
    def build(self, shape):
        self.last = self.add_weight((), "zeros", trainable=False, name="last")

    def call(self, x):
        self.last.assign(tf.reduce_sum(x))
        return x


@on_two
def test_a_layer_that_writes_a_weight_from_its_rows(job):
    def work(strategy):
        model = build(strategy, lambda: network(layers.Dropout(0.5), Remembering()))
        return train(model, *regression(8), batch_size=8)

    like_one_device(job, work)


@on_two
def test_in_run_each_worker_draws_its_own_numbers(job):
    def work(strategy):
        with strategy.scope():
            dropout = layers.Dropout(0.5)
        with pytest.warns(DifferenceWarning, match="own random numbers"):
            return strategy.run(lambda: dropout(tf.ones([1, 64]), training=True)).numpy().tolist()

    masks, other_masks = job(work)
    assert masks != other_masks


@pytest.mark.sampled(0)
@on("3x1-mpi")
@pytest.mark.parametrize("seed", range(3))
def test_random_models_rows_and_batches(job, seed):
    def work(strategy):
        rng = np.random.default_rng(seed)
        rows, size = map(int, rng.integers([2, 1], [20, 9]))
        loss = keras.losses.Huber(reduction=rng.choice(["sum", "mean_with_sample_weight"]))
        optimizer = [keras.optimizers.RMSprop, sgd][seed % 2]
        model = build(
            strategy, optimizer=optimizer, loss=loss, metrics=lambda: ["r2_score"][: seed % 2]
        )
        weights = rng.random(rows, "float32")
        return train(model, *regression(rows, seed), sample_weight=weights, batch_size=size)

    like_one_device(job, work, atol=1e-5)


@on_two
def test_the_manuals_page(job):
    page = "several-machines.md"
    first, second = job(lambda _: manual.run(page)["model"].history.history["loss"])
    assert first == second
