"""`mirrorflow.keras.Resume` in one process. The oracle is a run without it."""

import importlib
import random
import signal

import keras
import numpy as np
import pytest
import tensorflow as tf

from mirrorflow.errors import CheckpointError
from mirrorflow.keras import Resume, releases
from mirrorflow.keras.internals import ArrayDataAdapter
from tests.checkpoint.support import (
    Interrupt,
    assert_identical,
    checkpoints_in,
    ended_by,
    interrupted,
    with_dropout,
)
from tests.keras.support import assert_close, build, network, regression, sgd, train
from tests.support import central, mirrored, run_script

pytestmark = pytest.mark.filterwarnings("ignore::mirrorflow.errors.DifferenceWarning")
X, Y = regression(38)


def rows():
    return tf.data.Dataset.from_tensor_slices((X, Y))


class Shuffling(keras.utils.PyDataset):
    num_batches = 5

    def __init__(self, **options):
        super().__init__(**options)
        self.order, self.rng = np.arange(38), np.random.default_rng(0)

    def __getitem__(self, index):
        chosen = self.order[8 * index : 8 * index + 8]
        return X[chosen], Y[chosen]

    def on_epoch_end(self):
        self.rng.shuffle(self.order)


class Drawing(Shuffling):
    def on_epoch_begin(self):
        self.order = np.random.permutation(38)

    def on_epoch_end(self):
        pass


def endless():
    rng = np.random.default_rng(0)
    while True:
        chosen = rng.choice(38, 8)
        yield X[chosen], Y[chosen]


#: Each makes the arguments of `fit`, for epochs of about 5 steps.
INPUTS = {
    "arrays": lambda: {"x": X, "y": Y, "batch_size": 8, "shuffle": True, "validation_split": 0.1},
    "shuffled": lambda: {"x": rows().shuffle(38, seed=3).batch(8).prefetch(2)},
    "unknown length": lambda: {"x": rows().shuffle(9, 3).filter(lambda x, y: x[0] < 2).batch(8)},
    "endless": lambda: {"x": rows().shuffle(38, 3).repeat().batch(8), "steps_per_epoch": 4},
    "several epochs in a pass": lambda: {"x": rows().shuffle(38, 3).batch(4), "steps_per_epoch": 5},
    "PyDataset": lambda: {"x": Shuffling(), "shuffle": True},
    "PyDataset with workers": lambda: {"x": Drawing(workers=2)},
    "generator": lambda: {"x": endless(), "steps_per_epoch": 5},
}
STRATEGIES = {"mirrored": mirrored, "none": lambda: None}


def adam():
    return keras.optimizers.Adam(0.02)


@pytest.mark.sampled(0, gpus=1)
@pytest.mark.parametrize("per_call", [2, 1])
@pytest.mark.parametrize("strategy_of", STRATEGIES.values(), ids=STRATEGIES)
@pytest.mark.parametrize("data", INPUTS.values(), ids=INPUTS)
def test_interrupted_runs_end_bit_for_bit_like_one(tmp_path, data, strategy_of, per_call):
    def run(calls=0, resume=True, folder="disturbed"):
        model = build(
            strategy_of(), with_dropout, adam, metrics=lambda: ["mae"], steps_per_execution=per_call
        )
        callbacks = [Resume(tmp_path / folder, every_steps=1)] * resume + [Interrupt(calls)]
        with interrupted(calls):
            return train(model, epochs=4, callbacks=callbacks, **data())

    # Before 3.16, Keras shuffles arrays with a stateful op, which `Resume` gives another order.
    is_reordered = data is INPUTS["arrays"] and releases.way_to_shuffle(ArrayDataAdapter.get())
    wanted = run(resume=bool(is_reordered), folder="undisturbed")
    run(6 // per_call + (per_call > 1))  # The last save is at the end of an epoch,
    run(8 // per_call)  # and now within one.
    got = run()
    assert_identical(got["weights"], wanted["weights"])
    assert_close(got, wanted)


@pytest.mark.sampled(1)
@pytest.mark.parametrize("seed", [None, 5])
def test_another_replica_count_sees_each_example_once(tmp_path, seed):
    class Tally(keras.Model):
        def __init__(self):
            super().__init__()
            self.seen = self.add_weight((39,), "zeros", trainable=False, aggregation="sum")

        def train_step(self, ids):
            self.seen.value.assign_add(tf.reduce_sum(tf.one_hot(ids, 39), 0))
            return {"rows": tf.size(ids)}  # Before 3.16, Keras needs a log on one device.

    for strategy, calls in (mirrored(2), 8), (None, 4), (central(3), 0):
        model = build(strategy, Tally)
        data = tf.data.Dataset.range(39).shuffle(39, seed).batch(6)
        with interrupted(calls):
            train(model, data, epochs=2, callbacks=[Resume(tmp_path, 3), Interrupt(calls)])
    assert model.seen.numpy().tolist() == [2] * 39


@pytest.mark.sampled(0)
def test_callbacks_random_state_and_a_sharded_optimizer_carry_on(tmp_path, monkeypatch):
    monkeypatch.setenv("MIRRORFLOW_SHARD_OPTIMIZER", "on")

    class Noise(keras.callbacks.Callback):
        def __init__(self, draws):
            super().__init__()
            self.draws = draws

        def on_train_batch_begin(self, batch, logs=None):
            self.draws.append((random.random(), np.random.rand(), float(keras.random.normal([]))))

    def run(name, calls=0):
        model, draws = build(mirrored(), optimizer=adam), []
        callbacks = [
            Resume(tmp_path / name, 2),
            keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate * 0.9),
            keras.callbacks.ReduceLROnPlateau("loss", 0.5, patience=2, min_delta=10),
            keras.callbacks.EarlyStopping("loss", 10, patience=3, restore_best_weights=True),
            keras.callbacks.CSVLogger(tmp_path / f"{name}.csv"),
            Noise(draws),
            Interrupt(calls),
        ]
        with interrupted(calls):
            result = train(model, X, Y, batch_size=8, epochs=9, callbacks=callbacks)
            return result, draws, (tmp_path / f"{name}.csv").read_text().count("\n")

    wanted = run("undisturbed")
    assert len(wanted[0]["loss"]) == 4
    run("disturbed", 13)
    for _ in range(2):  # A finished run stays finished.
        got = run("disturbed")
        assert_identical(got[0]["weights"], wanted[0]["weights"])
        assert_close(got, wanted)


@pytest.mark.sampled(0)
@pytest.mark.parametrize("moment", ["on_train_batch_end", "on_test_batch_begin", "stop_training"])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.usefixtures("usual_ctrl_c")
def test_a_signal_or_a_stop_saves_at_once(tmp_path, moment, number, caplog):
    def run(*callbacks):
        model = build(None, with_dropout, adam)
        options = {"batch_size": 8, "epochs": 2, "validation_data": (X, Y)}
        return train(model, X, Y, callbacks=list(callbacks), **options)

    def act(batch, logs=None):
        if batch == 2 and moment == "stop_training":
            trigger.model.stop_training = True
        elif batch == 2:
            signal.raise_signal(number)
            if moment == "on_train_batch_end":  # This is not the end of the epoch.
                trigger.model._get_metrics_result_or_logs({})

    trigger = keras.callbacks.Callback()
    setattr(trigger, moment if moment.startswith("on_") else "on_train_batch_end", act)
    before = signal.getsignal(number)
    if moment == "stop_training":
        run(Resume(tmp_path, 1000), trigger)
    else:
        with ended_by(number):
            run(Resume(tmp_path, 1000), trigger)
    assert signal.getsignal(number) == before
    got, wanted = run(Resume(tmp_path, 1000)), run()
    assert f"after {5 if 'test' in moment else 3} steps" in caplog.text
    assert_identical(got["weights"], wanted["weights"])
    assert_close(got, wanted)


def test_the_tensors_are_an_ordinary_checkpoint_and_more_epochs_go_on(tmp_path):
    def run(epochs, *callbacks):
        halving = keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2)
        model = build(None)
        return train(model, X, Y, epochs=epochs, callbacks=[*callbacks, halving])

    saved = run(3, Resume(tmp_path))
    assert checkpoints_in(tmp_path) == ["resume-00000002", "resume-00000003"]
    other = build(None)
    tf.train.Checkpoint(model=other).read(tmp_path / "resume-00000003/tensors").expect_partial()
    assert_identical(other.get_weights(), saved["weights"])
    assert_close(run(5, Resume(tmp_path)), run(5))


@pytest.mark.sampled(0)
def test_a_stop_at_an_epochs_end_saves_the_weights_and_not_their_average(tmp_path):
    def run(*callbacks):
        model = build(None, optimizer=lambda: sgd(use_ema=True))
        return train(model, X, Y, initial_epoch=1, epochs=4, callbacks=list(callbacks))["weights"]

    stop = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda epoch, logs: setattr(stop.model, "stop_training", True)
    )
    with interrupted(1):
        run(Resume(tmp_path), Interrupt(1))
    assert not checkpoints_in(tmp_path)
    run(Resume(tmp_path), stop)
    assert_identical(run(Resume(tmp_path)), run())


@pytest.mark.sampled(0)
def test_resume_written_inline_in_a_new_process_that_forks(tmp_path):
    source = """
        import multiprocessing, signal, sys, time
        import keras, numpy as np, mirrorflow

        def fork(epoch, logs):
            child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[60])
            child.start(), time.sleep(0.3), child.terminate(), child.join()
            print(child.exitcode)

        model = keras.Sequential([keras.layers.Dense(1)])
        model.compile("sgd", "mse", jit_compile=False)
        forking = keras.callbacks.LambdaCallback(on_epoch_end=fork)
        x = np.ones((4, 1))
        model.fit(x, x, verbose=0, callbacks=[mirrorflow.keras.Resume(sys.argv[1]), forking])
        print(signal.getsignal(signal.SIGTERM).name)
    """
    assert run_script(source, tmp_path).split() == ["-15", "SIG_DFL"]
    assert checkpoints_in(tmp_path)


def test_another_model_is_noticed(tmp_path):
    def run(make=network, x=X, calls=0):
        with interrupted(calls):
            train(
                build(None, make),
                x,
                Y,
                batch_size=8,
                callbacks=[Resume(tmp_path, 1), Interrupt(calls)],
            )

    run(calls=3)
    before = checkpoints_in(tmp_path)
    with pytest.raises(CheckpointError, match=r"of this model.* shape \[4, 2\] for '.*kernel'"):
        run(lambda: network(keras.layers.Dense(3)))
    assert checkpoints_in(tmp_path) == before


def doubles():
    layers = [keras.layers.Dense(size, dtype="float64") for size in (3, 2)]
    return keras.Sequential([keras.Input(X.shape[1:]), *layers])


def singles():
    return keras.Sequential([keras.Input(X.shape[1:]), *map(keras.layers.Dense, (3, 2))])


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    ("make", "optimizer", "message"),
    [
        (doubles, adam, "dtype float32 for '.*kernel', whose dtype is float64"),
        (singles, keras.optimizers.AdamW, "optimizer AdamW in .* received one of Adam[.]"),
        (singles, keras.optimizers.RMSprop, "optimizer RMSprop in .* received one of Adam[.]"),
    ],
)
def test_another_dtype_or_optimizer_is_named(tmp_path, make, optimizer, message):
    train(build(mirrored(), singles, adam), X, Y, callbacks=[Resume(tmp_path)])
    before = sorted(tmp_path.rglob("*"))
    with pytest.raises(CheckpointError, match=message):
        train(build(mirrored(), make, optimizer), X, Y, callbacks=[Resume(tmp_path)])
    assert sorted(tmp_path.rglob("*")) == before


def points_in(folder):
    events = (
        (path.parent.name, event)
        for path in folder.rglob("*tfevents*")
        for event in tf.compat.v1.train.summary_iterator(str(path))
    )
    return sorted((part, v.tag, event.step) for part, event in events for v in event.summary.value)


@pytest.mark.sampled(0)
@pytest.mark.parametrize("append", [True, False])
def test_logs_show_no_step_twice_and_keep_those_of_other_runs(tmp_path, monkeypatch, append):
    # `scalar` is in the `tensorboard` package, which TensorFlow does not install.
    for summary in tf.summary, importlib.import_module("tensorflow.summary"):
        monkeypatch.setattr(summary, "scalar", tf.summary.write)

    def run(name, calls=0, resume=True, epochs=5):
        callbacks = [
            keras.callbacks.TensorBoard(tmp_path / name, update_freq=1, write_graph=False),
            keras.callbacks.CSVLogger(tmp_path / f"{name}.csv", ";", append),
            *[Resume(tmp_path / f"{name}-run", 7)] * resume,
            Interrupt(calls),
        ]
        options = {"batch_size": 13, "epochs": epochs, "validation_data": (X, Y)}
        with interrupted(calls):
            train(build(None), X, Y, callbacks=callbacks, **options)
        return points_in(tmp_path / name), (tmp_path / f"{name}.csv").read_text()

    for name in "calm", "rough":
        run(name, resume=False, epochs=1)
    run("rough", 13)  # Two epochs have ended since the save.
    run("rough", 4)  # It ends before it saves.
    assert run("rough") == run("calm", resume=False)


@pytest.mark.parametrize("seconds", [0, -1, "10m", True, float("nan")])
def test_bad_times(seconds):
    with pytest.raises(ValueError, match=r"Expected a number of seconds.*received.*Write it like"):
        Resume("x", every_seconds=seconds)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [([""], "a path"), ([3], "a path"), (["x", 0], "every_steps"), (["x", "9"], "every_steps")],
)
def test_bad_arguments(arguments, message):
    with pytest.raises((TypeError, ValueError), match=f"Expected .*{message}.*, received"):
        Resume(*arguments)


def test_two_restorers_are_refused(tmp_path):
    callbacks = [Resume(tmp_path, 1e3), keras.callbacks.BackupAndRestore(tmp_path / "backup")]
    with pytest.raises(ValueError, match="Expected one callback that restores"):
        train(build(None), X, Y, callbacks=callbacks)
