"""Metrics and logs come from the combined state, for each batch too."""

import keras
import numpy as np
import pytest
from keras import metrics, ops

from tests.keras.support import build, network, regression, same_as_one_device, train
from tests.support import central, mirrored

X, Y = regression(17)
Y = (Y > 0).astype("float32")


class Extremes(keras.Metric):
    """Its state does not add up over replicas."""

    def __init__(self):
        super().__init__(name="extremes")
        self.low = self.add_variable((), keras.initializers.Constant(np.inf))
        self.high = self.add_variable((), "zeros")

    def update_state(self, y_true, y_pred, sample_weight=None):
        self.low.assign(ops.minimum(self.low, ops.min(y_pred)))
        self.high.assign(ops.maximum(self.high, ops.max(y_pred)))

    def reset_state(self):
        self.low.assign(np.inf)
        self.high.assign(0)

    def result(self):
        return {"low": ops.cast(self.low, "float32"), "high": ops.cast(self.high, "float32")}


def batch_overlap(y, p):
    return ops.sum(y * p) / ops.sum(y + p)


def row_error(y, p):
    return ops.max(ops.abs(y - p), axis=-1)


def stock():
    return [
        metrics.AUC(name="auc"),
        metrics.Precision(name="precision"),
        metrics.RootMeanSquaredError(),
        metrics.F1Score(threshold=0.5),
        metrics.BinaryIoU(name="iou"),
        metrics.TruePositives(name="hits"),
        metrics.CosineSimilarity(axis=0),
        "binary_accuracy",
    ]


def custom():
    return [Extremes(), batch_overlap, row_error, keras.losses.Huber(name="huber")]


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    ("chosen", "strategy_of", "eagerly"),
    [(stock, mirrored, False), (custom, mirrored, False), (custom, central, True)],
)
def test_logs_of_each_batch_and_epoch(chosen, strategy_of, eagerly):
    def job(strategy):
        make = lambda: network(activation="sigmoid")  # noqa: E731
        model = build(strategy, make, loss="bce", metrics=chosen, run_eagerly=eagerly)
        seen = []
        record = lambda _, logs: seen.append(logs)  # noqa: E731
        spy = keras.callbacks.LambdaCallback(on_train_batch_end=record, on_test_batch_end=record)
        options = {"validation_data": (X[:2], Y[:2]), "callbacks": [spy], "epochs": 2}
        return train(model, X, Y, batch_size=8, **options), seen

    same_as_one_device(job, strategy_of(3))
