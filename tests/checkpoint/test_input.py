"""A resumed run has each example once, or an error names the cause and nothing is touched."""

import itertools
import random
import sys

import keras
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import tensorflow as tf

import mirrorflow
from mirrorflow.checkpoint import Resume, loop
from mirrorflow.data.resuming import passes, replay, tracked_pass
from mirrorflow.errors import CheckpointError
from tests.checkpoint.support import Interrupt, assert_identical, checkpoints_in, interrupted
from tests.keras.support import build, regression, train
from tests.support import as_lists, mirrored

Dataset = tf.data.Dataset
ROWS = 48
ALL = [*range(ROWS)]
NUMBER = tf.TensorSpec([], tf.int64)


def read(directory, dataset, stop=None, *, strategy=None, epochs=1, every=1, **options):
    """The rows of a custom loop's steps, up to the step `stop` of the run."""
    resume, rows = Resume(directory, every, total=tf.Variable(0), **options), []
    for _ in resume.epochs(epochs):
        for step in resume.batches(dataset):
            if resume.step == stop:
                return rows
            shares = strategy.experimental_local_results(step) if strategy else [step]
            rows += [row for share in shares for row in as_lists(tf.nest.flatten(share)[0])]
    return rows


@pytest.mark.sampled(1)
@pytest.mark.parametrize("seed", range(8))
def test_any_pipeline_goes_on_where_it_stopped(tmp_path, seed, monkeypatch):
    monkeypatch.setattr(passes, "_FEWEST_SAVED", seed % 2 * 1000)
    chance = random.Random(seed)
    steps = [
        lambda d: d.shuffle(7, 1),
        lambda d: d.map(lambda x: x + 1),
        lambda d: d.map(lambda x: x * 2, num_parallel_calls=2),
        lambda d: d.prefetch(1),
        lambda d: d.cache(),
        lambda d: d.repeat(2),
        lambda d: d.filter(lambda x: tf.reduce_sum(x) % 5 > 0),
        lambda d: d.interleave(lambda x: Dataset.range(x, x + 2).shuffle(2, 4), 3),
    ]
    dataset = Dataset.range(41)
    for step in [*chance.sample(steps, 3), lambda d: d.batch(4), *chance.sample(steps[1:4], 2)]:
        dataset = step(dataset)
    strategy = mirrored(3)
    kinds = [dataset, strategy.experimental_distribute_dataset(dataset)]
    for kind, given in enumerate(
        [*kinds, strategy.distribute_datasets_from_function(lambda _: dataset)]
    ):
        options = {"strategy": strategy, "epochs": 2}
        parts = [read(tmp_path / f"{kind}", given, stop, **options) for stop in (2, 4, None)]
        assert [*itertools.chain(*parts)] == read(
            tmp_path / f"calm{kind}", given, every=99, **options
        )


@pytest.mark.sampled(2)
@pytest.mark.parametrize("seed", range(8))
def test_other_batch_sizes_and_replica_counts_miss_no_example(tmp_path, seed):
    chance, rows = random.Random(seed), []
    for stop in 1, 2, 3, None:
        strategy, size = mirrored(chance.randint(1, 3)), chance.randint(1, 5)
        dataset = Dataset.range(ROWS).shuffle(ROWS).batch(size).map(lambda x: (x, -x)).prefetch(1)
        if seed % 2:
            distributed = strategy.experimental_distribute_dataset(dataset)
        else:
            distributed = strategy.distribute_datasets_from_function(lambda _, d=dataset: d)
        rows += read(tmp_path, distributed, stop, strategy=strategy)
    assert sorted(rows) == ALL


def test_skipped_examples_are_not_decoded(tmp_path):
    decoded = []

    def decode(number):
        return tf.numpy_function(lambda n: decoded.append(int(n)) or n, [number], tf.int64)

    def dataset(function):
        return Dataset.range(12).map(function, num_parallel_calls=2).batch(4).prefetch(1)

    read(tmp_path, dataset(tf.identity), 2)
    assert read(tmp_path, dataset(decode)) == sorted(decoded) == [8, 9, 10, 11]


def test_a_long_pass_is_not_read_again(tmp_path):
    with tf.device("CPU:0"):
        reads = tf.Variable(0, dtype=tf.int64)
    endless = Dataset.range(50).repeat().map(lambda x: x + 0 * reads.assign_add(1))
    endless = endless.shuffle(20, 3).batch(2)
    first = [
        row for stop in (500, 1000) for row in read(tmp_path / "run", endless, stop, every=500)
    ]
    reads.assign(0)
    rest = read(tmp_path / "run", endless, 1010, every=500)
    assert int(reads) < 500
    assert first + rest == read(tmp_path / "calm", endless, 1010, every=5000)


def test_a_pipeline_too_large_to_save_is_replayed_with_a_bar(tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(tracked_pass, "_MOST_BYTES", 0)
    monkeypatch.setattr(replay, "_QUIET_SECONDS", 0)
    endless = Dataset.range(50).repeat().shuffle(20, 3).batch(2)
    parts = [read(tmp_path / "run", endless, stop, every=300) for stop in (300, 310)]
    assert "300/300" in capfd.readouterr().err
    assert parts[0] + parts[1] == read(tmp_path / "calm", endless, 310, every=5000)


def generated(generator):
    return Dataset.from_generator(generator, output_signature=NUMBER)


#: Each call has another order.
UNSEEDED = {
    "array": lambda: Dataset.from_tensor_slices(np.random.permutation(ROWS)),
    "cached texts": lambda: (
        Dataset.from_tensor_slices(np.random.permutation(ROWS).astype(str))
        .cache()
        .map(lambda text: tf.strings.to_number(text, tf.int64))
    ),
    "captured": lambda: (lambda order: Dataset.range(ROWS).map(lambda i: order[i]))(
        tf.random.shuffle(ALL)
    ),
    "drawn seed": lambda: Dataset.range(ROWS).shuffle(ROWS, np.random.randint(1, 1 << 30)),
    "generator": lambda: generated(lambda: iter(np.random.permutation(ROWS))),
    "random filter": lambda: (
        Dataset.range(ROWS).shuffle(9).filter(lambda _: tf.random.uniform([]) < 2)
    ),
    "windows": lambda: Dataset.range(ROWS).group_by_window(
        lambda x: x % 2, lambda _, window: window.shuffle(9), 9
    ),
}


@pytest.mark.parametrize("name", UNSEEDED)
def test_an_order_with_no_seed_is_put_back(tmp_path, name):
    parts = [read(tmp_path, UNSEEDED[name]().batch(5), stop) for stop in (2, 5, None)]
    assert sorted(itertools.chain(*parts)) == ALL


def hidden_order():
    order = np.random.permutation(ROWS)
    return Dataset.range(ROWS).map(lambda index: tf.gather(order, index)).batch(4)


#: The cause, and a dataset for each of two runs.
REFUSED = {
    "range": ("differs in its `range`", lambda run: Dataset.range(run, ROWS).batch(4)),
    "fold": ("constants", lambda run: Dataset.range(60).filter(lambda x: x % 5 != run).batch(4)),
    "split's seed": (
        "its seeds",
        lambda run: Dataset.range(60).shuffle(60, run + 1, False).take(ROWS).batch(4),
    ),
    "split's order": (
        "another order",
        lambda run: Dataset.from_tensor_slices(np.roll(np.arange(60), run)).take(ROWS).batch(4),
    ),
    "constant order": ("another order", lambda _: hidden_order()),
    "own generator": (
        "now comes in another order",
        lambda _: generated(lambda: iter(np.random.default_rng().permutation(ROWS))).batch(4),
    ),
    "batches repeated": ("batch size", lambda run: Dataset.range(9).batch(2 + run).repeat(4)),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_go_on_is_refused_unless_the_data_may_change(tmp_path, name):
    cause, make = REFUSED[name]
    read(tmp_path, make(0), 3)
    before = checkpoints_in(tmp_path)
    with pytest.raises(CheckpointError, match=f"{cause}.*`data_may_change=True`"):
        read(tmp_path, make(1))
    assert checkpoints_in(tmp_path) == before
    other = make(1)
    rows, whole = read(tmp_path, other, data_may_change=True), np.concatenate([*other])
    assert sorted(rows) == sorted(whole)


def test_a_finished_loop_refuses_the_next_fold_and_takes_more_data_on_request(tmp_path):
    assert read(tmp_path, Dataset.range(4).batch(2), epochs=2) == [0, 1, 2, 3] * 2
    assert read(tmp_path, Dataset.range(4).batch(2), epochs=2) == []
    with pytest.raises(CheckpointError, match="Give each run its own directory"):
        read(tmp_path, Dataset.range(4, 8).batch(2), epochs=2)
    assert read(tmp_path, Dataset.range(6).batch(2), epochs=3, data_may_change=True) == [*range(6)]


@pytest.mark.parametrize("changed", ["arguments", "script"])
def test_a_finished_loop_compares_the_data_of_another_command(tmp_path, monkeypatch, changed):
    def new_process(command, first):
        script = tmp_path / f"{command if changed == 'script' else 'train'}.py"
        script.write_text(f"name = {script.stem!r}")
        monkeypatch.setattr(sys.modules["__main__"], "__file__", str(script), raising=False)
        monkeypatch.setattr(sys, "argv", ["train.py", command * (changed == "arguments")])
        monkeypatch.setattr(loop, "_finished", set())
        resume = Resume(tmp_path / "run", total=tf.Variable(0))
        data = Dataset.range(first, first + 2)
        return [[*map(int, resume.batches(data))] for _ in resume.epochs(2)]

    assert new_process("first", 0) == [[0, 1], [0, 1]]
    assert new_process("first", 0) == []
    assert new_process("second", 0) == [[]]
    with pytest.raises(CheckpointError, match="Give each run its own directory"):
        new_process("second", 5)


def test_each_epoch_may_have_its_own_dataset(tmp_path):
    def run(stop):
        resume, rows = Resume(tmp_path, total=tf.Variable(0)), []
        for epoch in resume.epochs(3):
            for row in resume.batches(Dataset.range(2 * epoch, 2 * epoch + 2)):
                if resume.step == stop:
                    return rows
                rows.append(int(row))
        return rows

    assert run(2) + run(4) + run(None) == [*range(6)]


def test_an_epoch_that_draws_its_data_goes_on_and_is_never_left_empty(tmp_path):
    def run(name, stop=None):
        np.random.seed(0)
        resume, epochs = Resume(tmp_path / name, 1, total=tf.Variable(0)), []
        for epoch in resume.epochs(3):
            epochs.append([])
            for row in resume.batches(Dataset.from_tensor_slices(np.random.randint(99, size=3))):
                epochs[-1].append(int(row))
            if epoch == stop:
                break
        return epochs

    _, second, third = run("calm")
    run("disturbed", stop=1)
    assert run("disturbed") == [second[2:], third]


def test_what_no_run_could_carry_on_is_refused_at_the_start(tmp_path):
    split = Dataset.range(9).shuffle(9, reshuffle_each_iteration=False).take(6)
    with pytest.raises(ValueError, match="Give that step a `seed`"):
        read(tmp_path, split.batch(2))
    source = iter(Dataset.range(9))
    with pytest.raises(ValueError, match=r"another iterator.*data_may_change"):
        read(tmp_path, Dataset.range(4).map(lambda _: source.get_next()).batch(2))
    assert not checkpoints_in(tmp_path)


def examples(ids):
    return np.eye(ROWS, dtype="float32")[ids], np.full((len(ids), 1), 100, "float32")


def count(directory, x, y=None, *, calls=0, per_call=1, strategy=None, **options):
    """How often `fit` has trained on each example."""

    def tally():
        layer = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
        return keras.Sequential([keras.Input((ROWS,)), layer])

    with (strategy or mirrorflow.get_strategy()).scope():
        model = tally()
        loss = keras.losses.MeanAbsoluteError(reduction="sum")
        model.compile(
            keras.optimizers.SGD(1.0), loss, steps_per_execution=per_call, jit_compile=False
        )
    resume = mirrorflow.keras.Resume(directory, 1, data_may_change=options.pop("may_change", False))
    with interrupted(calls):
        model.fit(x, y, verbose=0, callbacks=[resume, Interrupt(calls)], **options)
    return model.get_weights()[0].ravel().round(3).tolist()


class Shuffling(keras.utils.PyDataset):
    """Each `how` has a state that only the checkpoint can give back."""

    num_batches = 6

    def __init__(self, how):
        super().__init__()
        self.how, self.rng, self.read = how, np.random.default_rng(), []
        self.order = self.rng.permutation(ROWS)
        self.x, self.y = examples(self.order)

    def __getitem__(self, index):
        part = slice(8 * index, 8 * index + 8)
        self.read.append(int(self.order[part][0]))
        return (self.x[part], self.y[part]) if self.how == "rows" else examples(self.order[part])

    def on_epoch_begin(self):
        if self.how == "global":
            self.order = np.random.permutation(ROWS)
        elif self.how == "own":
            self.order = self.rng.permutation(ROWS)

    def on_epoch_end(self):
        if self.how == "list":
            self.order = random.sample(ALL, ROWS)
        elif self.how == "rows":
            np.random.default_rng().shuffle(self.x)


@pytest.mark.sampled(1)
@pytest.mark.parametrize("how", ["global", "own", "list", "rows"])
def test_a_python_dataset_that_shuffles_itself_is_put_back(tmp_path, how):
    for calls in 3, 7, 0:
        counts = count(tmp_path, Shuffling(how), calls=calls, epochs=3)
    assert counts == [3] * ROWS


class Hidden:
    """Rows that cannot be seen into."""

    __slots__ = ("rows",)

    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)


#: How a `PyDataset` holds its examples, and how it gets them back.
HOLDERS = {
    "dict": (lambda x: {"x": x}, lambda held: held["x"]),
    "pair": (lambda x: (x[:, :9], x[:, 9:]), np.hstack),
    "sparse": (scipy.sparse.csr_matrix, lambda held: held.toarray()),
    "frame": (pd.DataFrame, lambda held: held.to_numpy()),
    "tensor": (tf.constant, np.array),
    "records": (lambda x: [("row", row) for row in x], lambda held: np.stack([r for _, r in held])),
    "hidden": (Hidden, lambda held: held.rows),
}


def holding(name, ids):
    """Its labels tell if they have parted from their examples, with which they are shuffled."""
    hold, rows = HOLDERS[name]

    class Paired(keras.utils.PyDataset):
        num_batches = len(ids) // 8

        def __init__(self):
            super().__init__()
            self.x, self.y = hold(examples(ids)[0]), 100.0 + np.array(ids)

        def __getitem__(self, index):
            x, y = rows(self.x)[8 * index :][:8], self.y[8 * index :][:8]
            return x, np.where(x.argmax(1) + 100 == y, y, -y)[:, None]

        def on_epoch_end(self):
            order = np.random.default_rng().permutation(len(ids))
            self.x, self.y = hold(rows(self.x)[order]), self.y[order]

    return Paired()


@pytest.mark.sampled(1)
@pytest.mark.parametrize("name", HOLDERS)
def test_examples_and_labels_move_together_or_not_at_all(tmp_path, name):
    count(tmp_path, holding(name, ALL), calls=9, epochs=2)
    if name == "hidden":
        with pytest.raises(CheckpointError, match="now comes in another order"):
            count(tmp_path, holding(name, ALL), epochs=2)
        return
    assert count(tmp_path, holding(name, ALL), epochs=2) == [2] * ROWS
    other = holding(name, ALL)
    other.x = HOLDERS[name][0](2 * examples(ALL)[0])
    with pytest.raises(CheckpointError, match="differs in its `x"):
        count(tmp_path, other, epochs=2)


@pytest.mark.sampled(0)
def test_a_sample_that_is_drawn_in_each_epoch_is_put_back(tmp_path):
    class Sampling(keras.utils.PyDataset):
        num_batches = 4

        def __init__(self):
            super().__init__()
            self.on_epoch_end()

        def __getitem__(self, index):
            return examples(self.chosen[8 * index :][:8])

        def on_epoch_end(self):
            self.chosen = np.random.default_rng().permutation(ROWS)[:32]

    count(tmp_path, Sampling(), calls=3)
    assert sorted(count(tmp_path, Sampling())) == [0] * 16 + [1] * 32


def reshuffling():
    while True:
        order = np.random.permutation(ROWS)
        for start in range(0, ROWS, 8):
            yield examples(order[start : start + 8])


@pytest.mark.sampled(1)
@pytest.mark.parametrize("calls", [7, 12, 5])
def test_a_generator_that_reshuffles_goes_on_as_if_undisturbed(tmp_path, calls):
    def run(name, seed, calls=0):
        np.random.seed(seed)
        return count(tmp_path / name, reshuffling(), calls=calls, steps_per_epoch=5, epochs=3)

    run("disturbed", 1, calls)
    assert run("disturbed", 2) == run("calm", 1)


def test_files_may_move_but_not_change(tmp_path):
    def lines(folder, first):
        (tmp_path / folder).mkdir()
        for index in range(3):
            (tmp_path / folder / f"{index}").write_text(f"{first + index}\n" * 2)
        return tf.data.TextLineDataset(Dataset.list_files(f"{tmp_path / folder}/*")).batch(1)

    rows = read(tmp_path / "run", lines("a", 0), 3)
    with pytest.raises(CheckpointError, match="file names"):
        read(tmp_path / "run", lines("b", 1))
    assert sorted(map(int, rows + read(tmp_path / "run", lines("c", 0)))) == [0, 0, 1, 1, 2, 2]


def test_python_may_augment_all_of_a_batch(tmp_path):
    def noisy():
        def add_noise(rows):
            return rows + np.random.default_rng().random(len(rows))

        batches = Dataset.range(ROWS).shuffle(ROWS).batch(5)
        return batches.map(lambda rows: tf.numpy_function(add_noise, [rows], tf.float64))

    assert sorted(map(int, read(tmp_path, noisy(), 4) + read(tmp_path, noisy()))) == ALL


def test_a_python_dataset_with_a_hidden_order_is_refused(tmp_path):
    def make():
        order = np.random.default_rng().permutation(ROWS)

        class Closed(keras.utils.PyDataset):
            num_batches = 6

            def __getitem__(self, index):
                return examples(order[8 * index : 8 * index + 8])

        return Closed()

    count(tmp_path, make(), calls=3)
    with pytest.raises(CheckpointError, match="now comes in another order"):
        count(tmp_path, make())


@pytest.mark.sampled(1)
@pytest.mark.parametrize("per_call", [1, 2])
@pytest.mark.parametrize("kind", ["arrays", "dataset", "unknown length"])
def test_fit_with_another_batch_size_and_order_has_each_example_once(tmp_path, kind, per_call):
    for size, calls in (4, 3), (7, 2), (3, 0):
        x, y = examples(np.random.permutation(ROWS))
        data = {"x": x, "y": y, "batch_size": size}
        if kind != "arrays":
            rows = Dataset.from_tensor_slices((x, y)).shuffle(ROWS)
            rows = rows if kind == "dataset" else rows.filter(lambda *_: True)
            data = {"x": rows.batch(size), "shuffle": False}
        counts = count(
            tmp_path, calls=calls, per_call=per_call, strategy=mirrored(), epochs=3, **data
        )
    assert counts == [3] * ROWS


def test_fit_refuses_the_next_fold_and_takes_more_data_on_request(tmp_path):
    count(tmp_path, *examples(ALL[:24]))
    with pytest.raises(CheckpointError, match="differs in its arrays"):
        count(tmp_path, *examples(ALL[24:]))
    assert count(tmp_path, *examples(ALL), epochs=2, may_change=True) == [2] * 24 + [1] * 24


class Sample(keras.utils.PyDataset):
    num_batches = 2

    def __init__(self):
        super().__init__()
        (self.x, self.y), self.rng = regression(40, seed=1), np.random.default_rng(0)
        self.order = np.arange(40)

    def __getitem__(self, index):
        return self.x[self.order[index::20]], self.y[self.order[index::20]]

    def on_epoch_end(self):
        self.rng.shuffle(self.order)


@pytest.mark.sampled(0)
@pytest.mark.parametrize("is_python", [False, True])
def test_shuffled_validation_data_is_that_of_an_undisturbed_run(tmp_path, is_python):
    def run(calls=0, resume=True):
        model = build(None)
        follow = keras.callbacks.LambdaCallback(
            on_epoch_end=lambda _, logs: model.optimizer.learning_rate.assign(logs["val_loss"] / 99)
        )
        sample = Dataset.from_tensor_slices(regression(40, seed=1)).shuffle(40, 5).take(8).batch(4)
        callbacks = [mirrorflow.keras.Resume(tmp_path, 1)] * resume + [follow, Interrupt(calls)]
        with interrupted(calls):
            options = {
                "batch_size": 8,
                "epochs": 4,
                "validation_data": Sample() if is_python else sample,
            }
            return train(model, *regression(16), callbacks=callbacks, **options)["weights"]

    run(calls=4)
    assert_identical(run(), run(resume=False))
