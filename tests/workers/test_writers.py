"""The chief alone runs the callbacks that write, and every worker gets their logs and state."""

import importlib
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import mirrorflow
from mirrorflow import errors
from tests.keras.support import regression, scope
from tests.workers.support import like_one_device, on, on_two, worker

X, Y = regression(16)
either_keras = pytest.mark.parametrize("package", ["keras", "tf_keras"])


@pytest.fixture(autouse=True)
def needs_its_keras(package):
    pytest.importorskip(package)


def set_up(package, strategy, tmp_path):
    """Keras, a model, and a folder that is this worker's alone."""
    keras = importlib.import_module(package)
    with scope(strategy):
        dense = keras.layers.Dense(2, kernel_initializer="ones")
        model = keras.Sequential([keras.Input((5,)), dense])
        model.compile(keras.optimizers.SGD(0.05), "mse")
    folder = tmp_path / str(strategy and worker(strategy))
    folder.mkdir(exist_ok=True)
    return keras, model, folder


def fit(model, callbacks, **options):
    options = {"batch_size": 8, "epochs": 2, "shuffle": False, "verbose": 0, **options}
    return model.fit(X, Y, callbacks=callbacks, **options).history


def logger_of(keras, folder):
    class Logger(keras.callbacks.CSVLogger):
        def on_train_begin(self, logs=None):
            super().on_train_begin(logs)
            self.kernels = []

        def on_epoch_end(self, epoch, logs=None):
            self.kernels.append(self.model.get_weights()[0])
            logs["norm"] = np.linalg.norm(self.kernels[-1])
            logs.pop("val_loss", None)
            Path(self.filename).with_name("own.txt").touch()
            super().on_epoch_end(epoch, logs)

    return Logger(str(folder / "log.csv"))


def assert_only_the_chief_wrote(tmp_path):
    assert [*(tmp_path / "0").iterdir()]
    assert not [*tmp_path.glob("[1-9]/*")]


@pytest.mark.sampled(1)
@on("2x1-mpi", "3x1-mpi", "2x2-mpi")
@either_keras
def test_later_callbacks_and_the_program_get_logs_and_state(job, package, tmp_path):
    def work(strategy):
        keras, model, folder = set_up(package, strategy, tmp_path)
        saver = keras.callbacks.ModelCheckpoint(str(folder / "best.keras"), save_best_only=True)
        logger, seen = logger_of(keras, folder), []

        def look(epoch, logs):  # With a collective of its own, between two writers.
            seen.append([saver.best, "norm" in logs, model.evaluate(X, Y, verbose=0)])

        callbacks = [
            saver,
            keras.callbacks.LambdaCallback(on_epoch_end=look),
            logger,
            keras.callbacks.LambdaCallback(on_epoch_end=lambda _, logs: seen.append(logs["norm"])),
        ]
        history = fit(model, callbacks, validation_data=(X, -Y))
        return history, saver.best, logger.kernels, seen

    like_one_device(job, work)
    assert_only_the_chief_wrote(tmp_path)


@pytest.mark.sampled(1)
@on_two
@either_keras
def test_workers_may_list_different_callbacks(job, package, tmp_path):
    def work(strategy):
        keras, model, folder = set_up(package, strategy, tmp_path)

        class Scores(keras.callbacks.Callback):
            def on_epoch_end(self, epoch, logs=None):
                logs["score"] = logs["norm"] + self.model.evaluate(X, Y, verbose=0)

        if strategy and worker(strategy):
            return fit(model, [keras.callbacks.TerminateOnNaN(), Scores()])
        note = keras.callbacks.LambdaCallback(on_epoch_end=lambda e, logs: logs.update(number=e))
        return fit(model, [logger_of(keras, folder), Scores(), note], verbose=2)

    like_one_device(job, work)


@pytest.mark.sampled(1)
@on_two
@either_keras
def test_what_a_writer_does_in_a_step_is_seen_in_that_step(job, package, tmp_path):
    def work(strategy):
        keras, model, folder = set_up(package, strategy, tmp_path)

        class Saver(keras.callbacks.ModelCheckpoint):
            def on_train_batch_end(self, batch, logs=None):
                super().on_train_batch_end(batch, logs)
                logs["double"] = 2 * logs["loss"]
                self.loss, self.long = logs["loss"], [batch] * 200

            def on_test_end(self, logs=None):
                self.tested = float(logs["loss"])

        saver = Saver(str(folder / "a.keras"), save_freq=2)
        seen = []
        look = keras.callbacks.LambdaCallback(
            on_batch_end=lambda _, logs: seen.append([logs["double"], saver.loss]),
            on_epoch_end=lambda *_: seen.append(list(saver.long)),
        )
        fit(model, [saver, look])
        model.evaluate(X, Y, verbose=0, callbacks=[saver])
        return seen, saver.tested

    like_one_device(job, work)
    assert_only_the_chief_wrote(tmp_path)


@pytest.mark.sampled(1)
@on_two
@either_keras
def test_stock_writers_add_no_exchange_to_a_step(job, package, tmp_path):
    def work(strategy):
        keras, model, folder = set_up(package, strategy, tmp_path)
        link, counts = strategy._team.workers._link, []
        with mock.patch.object(link, "share", wraps=link.share) as share:
            count = keras.callbacks.LambdaCallback(
                on_batch_end=lambda _, logs: counts.append(share.call_count)
            )
            writers = [
                keras.callbacks.ModelCheckpoint(str(folder / "a.keras")),
                keras.callbacks.CSVLogger(str(folder / "log.csv")),
            ]
            for callbacks in [count], [*writers, count]:
                fit(model, callbacks, epochs=1, batch_size=4)
        return np.diff(counts[:4]).tolist(), np.diff(counts[4:]).tolist()

    for without, beside_writers in job(work):
        assert without == beside_writers


@pytest.mark.sampled(1)
@on_two
@either_keras
def test_a_subclass_of_the_backup_writes_on_the_chief_alone(job, package, tmp_path):
    def work(strategy):
        keras, model, folder = set_up(package, strategy, tmp_path)

        class Backup(keras.callbacks.BackupAndRestore):
            def on_epoch_end(self, epoch, logs=None):
                super().on_epoch_end(epoch, logs)
                self.saved = epoch
                (folder / "own.txt").touch()

        backup = Backup(str(folder / "backup"))
        return fit(model, [backup]), backup.saved

    like_one_device(job, work)
    assert_only_the_chief_wrote(tmp_path)


@on_two
@pytest.mark.parametrize("package", ["keras"])
def test_a_collective_in_a_writer_is_refused_with_the_remedy(job, package, tmp_path):
    def work(strategy):
        keras, model, folder = set_up(package, strategy, tmp_path)

        class Logger(keras.callbacks.CSVLogger):
            def on_epoch_end(self, epoch, logs=None):
                strategy.reduce("SUM", 1.0)

        with pytest.raises(errors.ReplicaMismatchError, match="run on the chief alone"):
            fit(model, [Logger(folder / "log.csv")])

    job(work)


@pytest.mark.sampled(0)
@on_two
@pytest.mark.parametrize("package", ["keras"])
def test_a_resumed_best_reaches_every_worker(job, package, tmp_path):
    def work(strategy):
        bests = []
        for _ in range(2):  # The second finds a finished run, and trains no more.
            keras, model, folder = set_up(package, strategy, tmp_path)
            saver = keras.callbacks.ModelCheckpoint(folder / "a.keras", "loss", save_best_only=True)
            fit(model, [saver, mirrorflow.keras.Resume(folder / "run")])
            bests.append(saver.best)
        return bests

    like_one_device(job, work)


@pytest.mark.sampled(0)
@pytest.mark.parametrize("package", ["tf_keras"])
@on_two
def test_a_library_leaves_a_shared_file_to_the_chief(job, package, tmp_path):
    """KerasTuner has a copy of this module."""

    def work(strategy):
        files = importlib.import_module(f"{package}.src.distribute.distributed_file_utils")
        return Path(files.write_dirpath(str(tmp_path), strategy))

    assert job(work) == [tmp_path, tmp_path / "workertemp_1"]
