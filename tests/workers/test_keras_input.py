"""Keras's calls see each example once, and `predict` keeps their order."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from mirrorflow.errors import ReplicaMismatchError
from tests.workers.inputs import Dataset, Policy, numbers, with_policy, write_files
from tests.workers.support import on_two, worker

SIZES = [3, 20, 9, 1, 7, 0]
ROWS = sum(SIZES)
either_keras = pytest.mark.parametrize("legacy", [False, True], ids=["keras", "tf_keras"])


def library(legacy):
    if not legacy:
        return keras
    import tf_keras

    return tf_keras


def tally(strategy, legacy):
    """Its weight `i` goes up by 1 whenever it is trained on the example `i`."""
    k = library(legacy)
    with strategy.scope():
        layer = k.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
        model = k.Sequential([k.Input((ROWS,)), layer])
        model.compile(k.optimizers.SGD(1.0), k.losses.MeanAbsoluteError(reduction="sum"))
    return model


def counts(model):
    return model.get_weights()[0].ravel().round(3).tolist()


def examples(ids):
    return np.eye(ROWS, dtype="float32")[ids], np.full((len(ids), 1), 100, "float32")


def python_dataset(legacy, ids, **options):
    class Shuffling(library(legacy).utils.Sequence):
        def __init__(self):
            super().__init__(**options)
            self.ids, self.read = np.random.permutation(ids), []

        def __len__(self):
            return -(-len(self.ids) // 8)

        def __getitem__(self, index):
            self.read.append(int(self.ids[8 * index]))
            return examples(self.ids[8 * index :][:8])

        def on_epoch_end(self):
            np.random.shuffle(self.ids)

    return Shuffling()


def by_file(pattern):
    lines = Dataset.list_files(pattern, seed=4).flat_map(tf.data.TextLineDataset)
    return with_policy(lines.batch(4).map(lambda x: tf.one_hot(numbers(x), ROWS)), Policy.FILE)


@pytest.mark.sampled(1)
@on_two
@either_keras
def test_python_input_that_shuffles_itself_gives_each_example_once(job, legacy):
    def work(strategy):
        model = tally(strategy, legacy)
        data = python_dataset(legacy, np.arange(ROWS), **({} if legacy else {"workers": 2}))
        for _ in range(2):
            model.fit(data, verbose=0)
        parts = np.array_split(np.random.permutation(ROWS), 6)
        model.fit((examples(ids) for ids in parts), verbose=0, shuffle=False)
        return counts(model), len(data.read) >= 2 * len(data)

    assert job(work) == [([3] * ROWS, True), ([3] * ROWS, False)]


@pytest.mark.sampled(0)
@on_two
@either_keras
def test_by_file_no_epoch_ends_early_and_predict_keeps_the_order(job, legacy, tmp_path):
    pattern = write_files(tmp_path, SIZES)

    def work(strategy):
        model = tally(strategy, legacy)
        pairs = by_file(pattern).map(lambda x: (x, 100 + 0 * x[:, :1]))
        model.fit(pairs, epochs=6, verbose=0, shuffle=False)
        trained = counts(model)
        model.set_weights([np.arange(ROWS)[:, None]])
        inputs = [by_file(pattern), strategy.experimental_distribute_dataset(by_file(pattern))]
        return trained, [model.predict(one, verbose=0, steps=10).ravel().tolist() for one in inputs]

    order = np.concatenate([*by_file(pattern)]).argmax(1).tolist()
    assert job(work) == [([6] * ROWS, [order, order])] * 2


@pytest.mark.sampled(1)
@on_two
@either_keras
def test_data_that_differs_is_refused_before_any_step(job, legacy):
    def work(strategy):
        model, own = tally(strategy, legacy), np.arange(ROWS)[worker(strategy) :: 2]
        x, y = examples(np.roll(np.arange(ROWS), worker(strategy)))
        calls = {
            "its arrays": lambda: model.fit(*examples(own)),
            "its `ids`": lambda: model.fit(python_dataset(legacy, own)),
            "its batch": lambda: model.train_on_batch(*examples(own)),
            "order of its rows": lambda: model.predict(x),
            "order of its batch": lambda: model.predict_on_batch(x),
        }
        for cause, call in calls.items():
            with pytest.raises(ReplicaMismatchError, match=cause):
                call()
        model.fit(x, y, verbose=0)
        data = python_dataset(legacy, np.arange(ROWS))
        model.evaluate(data, verbose=0)
        with pytest.raises(ReplicaMismatchError, match="order of its rows"):
            model.predict(data)
        return counts(model)

    assert job(work) == [[1] * ROWS] * 2


@pytest.mark.sampled(0)
@on_two
@either_keras
def test_predict_keeps_the_policy_off(job, legacy):
    def work(strategy):
        model = tally(strategy, legacy)
        model.set_weights([np.arange(ROWS, dtype="float32")[:, None]])
        own = Dataset.from_tensor_slices(examples([10 * worker(strategy) + n for n in range(4)])[0])
        return sorted(model.predict(with_policy(own.batch(2), Policy.OFF), verbose=0).flat)

    assert job(work) == [[0, 1, 2, 3, 10, 11, 12, 13]] * 2
