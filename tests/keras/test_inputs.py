"""Every kind of input arrives whole and in order."""

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from keras import layers

from tests.keras.support import build, dataset, regression, same_as_one_device, train

X, Y = regression(17)
BATCHES = [(X[start : start + 8], Y[start : start + 8]) for start in range(0, 17, 8)]


class Listed(keras.utils.PyDataset):
    def __init__(self, batches, **options):
        super().__init__(**options)
        self.batches = batches

    def __len__(self):
        return len(self.batches)

    def __getitem__(self, index):
        return self.batches[index]


def distributed(strategy):
    return strategy.experimental_distribute_dataset(dataset((X, Y), 8))


def from_function(strategy):
    if strategy.num_replicas_in_sync == 1:
        return dataset((X, Y), 9)
    return strategy.distribute_datasets_from_function(lambda _: dataset((X, Y), 3))


SOURCES = {
    "frames": lambda _: (pd.DataFrame(X), pd.DataFrame(Y), 8),
    "tensors": lambda _: (tf.constant(X), tf.constant(Y), 8),
    "unknown_length": lambda _: (dataset((X, Y), 8).filter(lambda *_: True),),
    "distributed": lambda strategy: (distributed(strategy),),
    "from_function": lambda strategy: (from_function(strategy),),
    "py_dataset": lambda _: (Listed(BATCHES, workers=2),),
    "generator": lambda _: ((batch for batch in BATCHES),),
}


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    ("source", "steps_per_execution"), [*((name, 1) for name in SOURCES), ("generator", 2)]
)
def test_fit_evaluate_and_predict(source, steps_per_execution):
    def job(strategy):
        model = build(strategy, steps_per_execution=steps_per_execution)
        data = lambda: SOURCES[source](model.distribute_strategy)  # noqa: E731
        result = train(model, *data()), model.evaluate(*data(), verbose=0)
        return result, model.predict(data()[0], verbose=0), int(model.optimizer.iterations)

    same_as_one_device(job)


def test_steps_per_epoch_goes_on_through_the_data():
    options = {"steps_per_epoch": 2, "epochs": 3}
    same_as_one_device(lambda s: train(build(s), dataset((X, Y), 5).repeat(), **options))


@pytest.mark.sampled(0)
def test_shuffled_arrays_with_a_validation_split():
    options = {"shuffle": True, "validation_split": 0.1, "epochs": 2, "batch_size": 4}
    same_as_one_device(lambda strategy: train(build(strategy), X, Y, **options))


class Mixed(keras.Model):
    def __init__(self):
        super().__init__()
        self.lookup = layers.StringLookup(vocabulary=["a", "b"], output_mode="one_hot")
        self.dense = layers.Dense(2)

    def call(self, x):
        assert x["nothing"] is None
        dense = tf.reshape(tf.sparse.to_dense(x["sparse"]), [-1, 5])
        others = [x["flag"], tf.reduce_sum(x["ragged"], axis=1)[:, None], self.lookup(x["word"])]
        return self.dense(tf.concat([dense, *(tf.cast(part, tf.float32) for part in others)], 1))


def mixed_batch(x):
    return {
        "word": tf.constant(np.where(x[:, 0] > 0, "a", "b")),
        "flag": tf.constant(x[:, :1] > 1),
        "ragged": tf.ragged.boolean_mask(x, x > 0),
        "sparse": tf.sparse.from_dense(np.maximum(x, 0)),
        "nothing": None,
    }


@pytest.mark.sampled(0)
@pytest.mark.parametrize("kind", ["dataset", "generator", "on_batch"])
def test_any_element_type(kind):
    batches = [(mixed_batch(x), y) for x, y in BATCHES]

    def job(strategy):
        model = build(strategy, Mixed)
        if kind == "on_batch":
            logs = [model.train_on_batch(*batch) for batch in batches]
            return logs, model.predict_on_batch(batches[0][0])
        whole = tf.data.Dataset.from_tensor_slices((mixed_batch(X), Y)).batch(8)
        data = lambda: whole if kind == "dataset" else (batch for batch in batches)  # noqa: E731
        return train(model, data()), model.predict(data(), verbose=0)

    same_as_one_device(job)


@pytest.mark.sampled(1)
@pytest.mark.parametrize("rows", [1, 7])
def test_on_batch_calls_split_their_batch(rows):
    def job(strategy):
        model = build(strategy, metrics=lambda: [keras.metrics.RootMeanSquaredError()])
        x, y, weights = X[:rows], Y[:rows].astype("float64"), np.arange(rows) + 1.0
        logs = model.train_on_batch(x, y, weights), model.test_on_batch(x, y, return_dict=True)
        return logs, model.predict_on_batch(x), model.get_weights()

    same_as_one_device(job)
