"""Custom loops, and what the directory does when things go wrong."""

import collections
import json
import resource
import shutil
import signal
import threading
import time
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import mirrorflow
from mirrorflow._tf import checkpoints
from mirrorflow.checkpoint import Resume, plain
from mirrorflow.checkpoint.loop import root_of
from mirrorflow.errors import CheckpointError, ContextError
from mirrorflow.experimental import PreemptionCheckpointHandler, TerminationConfig
from tests.checkpoint.support import assert_identical, checkpoints_in, count, with_dropout
from tests.keras.support import assert_close, build, regression, train
from tests.support import mirrored

SAMPLES = Path(__file__).with_name("samples")


@pytest.mark.filterwarnings("ignore::mirrorflow.errors.DifferenceWarning")
def test_a_custom_loop_resumes_bit_for_bit(tmp_path):
    def run(name, stop=None):
        strategy = mirrored()
        with strategy.scope():
            keras.utils.set_random_seed(0)
            model, optimizer, mean = with_dropout(), keras.optimizers.Adam(), keras.metrics.Mean()

        @tf.function
        def step(x, y):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum((model(x, training=True) - y) ** 2)
            optimizer.apply(tape.gradient(loss, model.weights), model.weights)
            mean.update_state(loss)

        rows = tf.data.Dataset.from_tensor_slices(regression(30))
        dataset = strategy.experimental_distribute_dataset(rows.shuffle(30, 1).batch(8))
        resume = Resume(tmp_path / name, 3, model=model, optimizer=optimizer, mean=mean)
        for _ in resume.epochs(3):
            mean.reset_state()
            for batch in resume.batches(dataset):
                if resume.step == stop:
                    return None
                strategy.run(step, batch)
        return model.get_weights(), float(mean.result())

    run("disturbed", stop=10)
    got, wanted = run("disturbed"), run("undisturbed")
    assert_identical(got[0], wanted[0])
    assert got[1] == pytest.approx(wanted[1])


@pytest.mark.sampled(4)
@pytest.mark.parametrize("damage", ["truncate", "flip", "delete"])
@pytest.mark.parametrize("name", ["resume.json", "tensors.index", "tensors.data-00000-of-00001"])
def test_a_damaged_checkpoint_gives_way_to_the_last_good_one(tmp_path, caplog, name, damage):
    count(tmp_path, stop=7)
    path = tmp_path / "resume-00000003" / name
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content if damage == "flip" else content[:20])
    if damage == "delete":
        path.unlink()
    assert count(tmp_path) == (45, [4, 5, 6, 7, 8, 9])
    assert f"Passing over {path.parent}" in caplog.text
    assert len(list(tmp_path.iterdir())) == 2


def test_with_no_good_checkpoint_or_a_newer_one_nothing_is_touched(tmp_path):
    count(tmp_path, stop=3)
    manifest = tmp_path / "resume-00000001/resume.json"
    for text, message in ("[", "only damaged"), ('{"version": 3}', "received version 3. Resume it"):
        manifest.write_text(text)
        with pytest.raises(CheckpointError, match=message):
            count(tmp_path)
        assert len(list(manifest.parent.iterdir())) == 3
    with pytest.raises(CheckpointError, match="Expected a directory to save in"):
        count(manifest)


def test_a_full_disk_is_raised_and_loses_no_checkpoint(tmp_path):
    count(tmp_path, stop=5, size=1 << 20)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4 << 20, limits[1]))
    try:
        with pytest.raises(CheckpointError, match=r"Expected to save step .*File too large"):
            count(tmp_path, size=1 << 20)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert sorted(path.name for path in tmp_path.iterdir()) == [
        "resume-00000001",
        "resume-00000002",
    ]
    assert count(tmp_path, size=1 << 20) == (45, [4, 5, 6, 7, 8, 9])


def test_files_that_are_not_ours_stay(tmp_path):
    count(tmp_path, stop=3)
    names = ["notes.txt", "resume-00000001/best.keras", "resume-1/resume.json", "resume-00000007"]
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("mine")
    count(tmp_path)
    assert [(tmp_path / name).read_text() for name in names] == ["mine"] * 4
    assert len(list((tmp_path / "resume-00000001").iterdir())) == 1


def test_training_goes_on_during_a_save_which_keeps_its_own_values(tmp_path, monkeypatch):
    release, write = threading.Event(), checkpoints.write
    monkeypatch.setattr(checkpoints, "write", lambda *a, **k: release.wait(30) and write(*a, **k))
    total = tf.Variable([0, 0], dtype=tf.int64)
    for number in Resume(tmp_path, 3, total=total).batches(tf.data.Dataset.range(9)):
        total.scatter_add(tf.IndexedSlices([number], [0]))
        if number == 4:
            assert not checkpoints_in(tmp_path)
            release.set()
            break
    prefix = str(tmp_path / "resume-00000001/tensors")
    assert tf.train.load_variable(prefix, "total/.ATTRIBUTES/VARIABLE_VALUE").tolist() == [3, 0]


@pytest.mark.sampled(1)
@pytest.mark.parametrize("replicas", [2, 3])
def test_large_values_are_saved_as_they_were_while_steps_go_on(tmp_path, monkeypatch, replicas):
    monkeypatch.setenv("MIRRORFLOW_SHARD_OPTIMIZER", "on")
    write, wanted, written = checkpoints.write, [], []

    def late(prefix, entries):
        time.sleep(0.1)
        written.append(prefix)
        return write(prefix, entries)

    def wide():
        layers = [keras.layers.Dense(size) for size in (300, 1001, 2)]
        return keras.Sequential([keras.Input((5,)), *layers])

    monkeypatch.setattr(checkpoints, "write", late)
    model = build(mirrored(replicas), wide, keras.optimizers.Adam)
    kinds = tf.bfloat16, tf.int8, tf.complex64, tf.bool
    others = [tf.Variable(tf.zeros([1 << 10, 1 << 10], dtype)) for dtype in kinds]
    resume = Resume(tmp_path, 1, keep=9, model=model, others=others)
    for step in resume.batches(tf.data.Dataset.range(3)):
        train(model, *regression(6))
        for other in others:
            other[1, int(step)].assign(tf.ones([], other.dtype))
        variables = [*model.variables, *model.optimizer.variables, *others]
        wanted.append([one.numpy() for one in variables])
    for prefix, values in zip(written, wanted, strict=False):
        root_of({"model": model, "others": others}).read(prefix).expect_partial()
        assert_identical([one.numpy() for one in variables], values)


def test_format_version_1_opens(tmp_path):
    shutil.copytree(SAMPLES / "resume-v1", tmp_path / "run")
    history = keras.callbacks.History()

    def run(*callbacks):
        model = build(None, with_dropout, keras.optimizers.Adam)
        return train(model, *regression(16), batch_size=4, epochs=2, callbacks=list(callbacks))

    got = run(mirrorflow.keras.Resume(tmp_path / "run"), history)
    assert history.epoch == [0, 1]
    for one, wanted in zip(got["weights"], run()["weights"], strict=True):
        np.testing.assert_allclose(one, wanted, rtol=1e-4, atol=1e-6)


class Ledger(keras.callbacks.Callback):
    def __init__(self):
        super().__init__()
        self.recent, self.by_kind = collections.deque(maxlen=7), collections.defaultdict(list)
        self.total, self.marks = tf.Variable(0), np.zeros(4)

    def on_train_batch_end(self, batch, logs=None):
        self.recent.append(batch)
        self.by_kind[batch % 2].append(np.float32(batch))
        self.total.assign_add(batch)
        self.marks[batch] += 1


def run_of_the_second_sample(*callbacks):
    """The sample is its directory with `Resume(..., 6)` and `Interrupt(7)`."""
    model, ledger = build(None, with_dropout, keras.optimizers.Adam), Ledger()
    data = tf.data.Dataset.from_tensor_slices(regression(16)).shuffle(16, seed=1).batch(4)
    result = train(model, data, epochs=2, callbacks=[ledger, *callbacks])
    return result, repr([ledger.recent, ledger.by_kind, int(ledger.total), ledger.marks])


@pytest.mark.parametrize("sample", ["resume-v2", "resume-v2-keras-3.12"])
def test_format_version_2_opens(tmp_path, caplog, sample):
    """The first was saved under Keras 3.16."""
    shutil.copytree(SAMPLES / sample, tmp_path / "run")
    got = run_of_the_second_sample(mirrorflow.keras.Resume(tmp_path / "run"))
    wanted = run_of_the_second_sample()
    assert "after 6 steps, 2 of them in epoch 2" in caplog.text
    assert_close(got[0], wanted[0])
    assert got[1] == wanted[1]


def test_format_version_1_tells_its_optimizer(tmp_path):
    shutil.copytree(SAMPLES / "resume-v1", tmp_path / "run")
    model = build(None, with_dropout, keras.optimizers.AdamW)
    with pytest.raises(CheckpointError, match=r"optimizer adam_?w in .* received one of adam[.]"):
        train(
            model,
            *regression(16),
            batch_size=4,
            callbacks=[mirrorflow.keras.Resume(tmp_path / "run")],
        )


def test_misuse(tmp_path):
    resume, numbers = Resume(tmp_path, total=tf.Variable(0)), tf.data.Dataset.range(2)
    with pytest.raises(ContextError, match="one call of `batches` in each epoch"):
        [[*resume.batches(numbers), *resume.batches(numbers)] for _ in resume.epochs(1)]
    with pytest.raises(TypeError, match=r"Expected a `tf.data.Dataset`.*received list"):
        next(Resume(tmp_path, total=tf.Variable(0)).batches([1]))
    with pytest.raises(TypeError, match="Expected the objects to save"):
        Resume(tmp_path)


def test_plain_data_survives_json():
    arrays = []
    value = {(1, "a"): [None, {2.5}, np.float32(1), np.arange(2), float("inf")], "dict": {}}
    text = json.dumps(plain.encode(value, lambda array: arrays.append(array) or len(arrays) - 1))
    assert repr(plain.decode(json.loads(text), arrays.__getitem__)) == repr(value)


@pytest.mark.parametrize("how", ["run", "after each step", "watcher", "grace period"])
def test_preemption_handler_saves_exits_and_resumes(tmp_path, how):
    def run(interrupts):
        with mirrored().scope():
            total = tf.Variable(0)
        notice = threading.Event()
        config = {
            "watcher": TerminationConfig(lambda: notice.wait(30)),
            "grace period": TerminationConfig(grace_period=1e6),
        }.get(how)
        checkpoint = tf.train.Checkpoint(total=total)
        handler = PreemptionCheckpointHandler(None, checkpoint, tmp_path, config)
        first = handler.total_run_calls
        assert int(total) == first
        while interrupts:
            if handler.total_run_calls == 3:
                notice.set() if how == "watcher" else signal.raise_signal(signal.SIGTERM)
            if handler.total_run_calls == 6 and how == "grace period":
                assert tf.train.latest_checkpoint(tmp_path)
                config.grace_period = 0
            if how == "after each step":
                total.assign_add(1)
                handler.save_checkpoint_if_preempted()
            else:
                handler.run(total.assign_add, 1)
        notice.set()
        return first

    with pytest.raises(SystemExit, match="42"):
        run(interrupts=True)
    resumed = run(interrupts=False)
    assert (
        resumed >= 3 if how == "watcher" else resumed == {"run": 3, "grace period": 6}.get(how, 4)
    )


def test_a_handler_of_several_workers_needs_their_strategy(tmp_path):
    spec = tf.train.ClusterSpec({"worker": ["localhost:1", "localhost:2"]})
    resolver = mirrorflow.cluster_resolver.SimpleClusterResolver(spec, "", "worker", 1)
    with pytest.raises(mirrorflow.errors.ContextError, match="of several workers"):
        mirrorflow.experimental.PreemptionCheckpointHandler(
            resolver, tf.train.Checkpoint(), tmp_path
        )
