"""Programs whose workers get lost: `survivors.py FOLDER PROGRAM WIDTH`.

Each line `ATTEMPT RANK MOMENT STEP` of FOLDER/faults kills that worker there. Workers stand for
hosts with no shared disk: each has FOLDER/hostRANK, and loses it when it is killed.
"""

import os
import shutil
import signal
import sys
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import mirrorflow
from mirrorflow.checkpoint.saved_run import SavedRun
from mirrorflow.cluster import restarting
from tests import hardware
from tests.checkpoint.support import assert_identical
from tests.keras.support import assert_close, regression, scope

#: With these widths, all variables are held by reference, or the weights are not.
SMALL, LARGE = 8, 768
EPOCHS, STEPS = 2, 5


def batches():
    return tf.data.Dataset.from_tensor_slices(regression(38)).shuffle(38, seed=2).batch(8)


def network(width, *more):
    hidden = [keras.layers.Dense(width, "tanh"), *more, keras.layers.Dense(width, "tanh")]
    return keras.Sequential([keras.Input((5,)), *hidden, keras.layers.Dense(2)])


class Busy(keras.callbacks.Callback):
    """Each of its hooks changes something that later steps depend on."""

    def __init__(self, visit):
        super().__init__()
        self._visit, self.begun, self.losses, self.draws = visit, 0, [], np.zeros(3000)

    def on_train_batch_begin(self, batch, logs=None):
        self.begun += 1
        self.draws[self.begun] = np.random.random()
        rate = self.model.optimizer.learning_rate
        rate.assign(rate * (0.99 + self.draws[self.begun] / 100))
        self._visit("begin", self.begun)

    def on_train_batch_end(self, batch, logs=None):
        self._visit("end", self.begun)
        self.losses.append(logs["loss"])

    def on_test_batch_begin(self, batch, logs=None):
        self._visit("validation", self.begun)


class Logger(keras.callbacks.CSVLogger):
    """Only the chief has it."""

    epochs = 0

    def on_epoch_end(self, epoch, logs=None):
        self.epochs += 1
        super().on_epoch_end(epoch, logs | {"logged": self.epochs})


class Reshuffled(keras.utils.PyDataset):
    """Only the chief's is read, and so only that has the order of a later epoch."""

    num_batches = STEPS

    def __init__(self):
        super().__init__()
        self.arrays, self.order, self.rng = regression(38), np.arange(38), np.random.default_rng(0)

    def __getitem__(self, index):
        return tuple(array[self.order[8 * index :][:8]] for array in self.arrays)

    def on_epoch_end(self):
        self.rng.shuffle(self.order)


class Fit:
    def __init__(self, strategy, width, data=batches, **options):
        self._data = data
        with scope(strategy):
            keras.utils.set_random_seed(1)
            model = network(width, keras.layers.BatchNormalization(), keras.layers.Dropout(0.2))
            model.compile(keras.optimizers.SGD(0.002, 0.9, **options), "mse", metrics=["mae"])
            self.model = model
            model.optimizer.build(model.trainable_variables)
        self.variables = [*model.variables, *model.optimizer.variables]

    def __call__(self, directory, visit, log=os.devnull, **options):
        busy = Busy(visit)
        schedule = keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate * 0.9)
        resume = mirrorflow.keras.Resume(directory, **options)
        history = self.model.fit(
            self._data(),
            validation_data=held_out(),
            epochs=EPOCHS,
            shuffle=False,
            verbose=0,
            callbacks=[resume, schedule, Logger(log), busy],
        ).history
        gathered = tf.nest.flatten([busy.begun, busy.losses, busy.draws.sum(), history])
        return {"weights": self.model.get_weights(), "gathered": gathered}


def held_out():
    return tf.data.Dataset.from_tensor_slices(regression(16, seed=1)).batch(8)


class Loop:
    """With `turns=2` it is like a GAN: the second update uses the weights of the first."""

    def __init__(self, strategy, width, turns=1, has_metric=True, kind=keras.optimizers.Adam):
        with strategy.scope():
            keras.utils.set_random_seed(1)
            self.model, self.optimizer = network(width), kind(0.001)
            self.optimizer.build(self.model.trainable_variables)
            self.metric = keras.metrics.Sum()
        self._strategy = strategy
        self.variables = [*self.model.variables, *self.optimizer.variables]

        def step(x, y):
            for turn in range(turns):
                if turn:  # It comes once the first update has been made.
                    tf.numpy_function(self._between, [self.model.weights[2][0, 0]], [])
                with tf.GradientTape() as tape:
                    loss = tf.reduce_sum(tf.square(self.model(x) - y)) / 8
                if has_metric:  # Whole numbers, whose sum has no rounding.
                    self.metric.update_state(tf.round(loss * 100))
                weights = self.model.trainable_variables
                self.optimizer.apply(tape.gradient(loss, weights), weights)

        self._step = tf.function(lambda batch: strategy.run(step, batch))

    def _between(self, _):
        self._visit("between", self._resume.step + 1)

    def __call__(self, directory, visit, log=None, **options):
        objects = {"model": self.model, "optimizer": self.optimizer, "metric": self.metric}
        resume = mirrorflow.checkpoint.Resume(directory, **objects, **options)
        self._visit, self._resume = visit, resume
        data = self._strategy.experimental_distribute_dataset(batches())
        for _ in resume.epochs(EPOCHS):
            self.metric.reset_state()
            for batch in resume.batches(data):
                visit("begin", resume.step + 1)
                self._step(batch)
                visit("end", resume.step + 1)
            self.metric.result()
        return {"weights": self.model.get_weights(), "gathered": float(self.metric.result())}


class Uncompiled(keras.optimizers.AdamW):
    """It updates each weight apart, and its decay needs no gradient."""


PROGRAMS = {
    "uncompiled": lambda *given: Loop(*given, has_metric=False, kind=Uncompiled),
    "fit": Fit,
    "accumulating": lambda *given: Fit(*given, gradient_accumulation_steps=2),
    "python": lambda *given: Fit(*given, data=Reshuffled),
    "loop": Loop,
    "bare": lambda *given: Loop(*given, has_metric=False),
    "gan": lambda *given: Loop(*given, turns=2, has_metric=False),
}


def assert_undisturbed(got, wanted):
    """A restored metric is divided anew among the replicas, so its sum may round otherwise."""
    assert_identical(got["weights"], wanted["weights"])
    assert_close(np.array(got["gathered"]), np.array(wanted["gathered"]), rtol=1e-6)


def main(folder, program, width, every_steps=1000):
    hardware.avoid_simulated_xla()
    folder, strategy = Path(folder), mirrorflow.MultiWorkerMirroredStrategy()
    rank = strategy.cluster_resolver.task_id
    (host := folder / f"host{rank}").mkdir(exist_ok=True)
    if restarting.STATE_FOLDER in os.environ:
        os.environ[restarting.STATE_FOLDER] = str(host)
    faults = (folder / "faults").read_text().splitlines()
    attempt = os.environ.get("MIRRORFLOW_RESTART_COUNT", "0")

    def visit(moment, step):
        if f"{attempt} {rank} {moment} {step}" in faults:
            shutil.rmtree(host)
            os.kill(os.getpid(), signal.SIGKILL)

    train = PROGRAMS[program](strategy, int(width))
    if f"{attempt} {rank} restore 0" in faults:
        SavedRun.restore = lambda *_: visit("restore", 0)
    result = train(host / "run", visit, every_steps=int(every_steps))
    np.savez(folder / f"result{rank}", *result["weights"], gathered=result["gathered"])


def result_in(path):
    arrays = dict(np.load(path))
    return {"gathered": arrays.pop("gathered"), "weights": [*arrays.values()]}


if __name__ == "__main__":
    main(*sys.argv[1:])
