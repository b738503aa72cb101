"""Models whose weights are sharded although they are tiny."""

import contextlib
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from keras import layers, optimizers

import mirrorflow
from mirrorflow.partition.emitting import transfers
from mirrorflow.partition.ordering import pacing
from mirrorflow.variables import layouts
from mirrorflow.variables.spread import SpreadVariable
from tests.keras.support import HAS_MUON, build, regression, scope, train

X, Y = regression(21)
IDS = np.abs(X * 40).astype("int32") % 200


@contextlib.contextmanager
def all_is_large():
    with (
        mock.patch.object(layouts, "SMALLEST_SHARDED", 10),
        mock.patch.object(transfers, "_SMALLEST_IN_PIECES", 0),
        mock.patch.multiple(pacing, WINDOW=0, _SMALLEST_PACED_SUM=40),
    ):
        yield


def on_workers(strategy):
    return strategy and mirrorflow.MultiWorkerMirroredStrategy(shard_weights=True)


def is_sharded(variable):
    return isinstance(getattr(variable, "_value", variable), SpreadVariable)


def state(model):
    return [variable.numpy() for variable in [*model.weights, *model.optimizer.variables]]


def deep(**options):
    hidden = [layers.Dense(width, "tanh", **options) for width in (12, 7, 12)]
    return keras.Sequential([keras.Input((5,)), *hidden, layers.Dense(2)])


def table():
    stack = [layers.Embedding(200, 3), layers.Flatten(), layers.Dense(2)]
    return keras.Sequential([keras.Input((5,), dtype="int32"), *stack])


def frozen():
    model = deep()
    model.layers[1].trainable = False
    return model


def lora():
    model = deep()
    for layer in model.layers[:3]:
        layer.enable_lora(2)
    return model


def recurrent():
    stack = [layers.Reshape((5, 1)), layers.LSTM(4, use_cudnn=False), layers.Dense(2)]
    return keras.Sequential([keras.Input((5,)), *stack])


def unbuilt():
    hidden = [layers.Dense(12, "tanh"), layers.BatchNormalization(), layers.Dropout(0.3, seed=1)]
    return keras.Sequential([*hidden, layers.Dense(2)])


def adam(**options):
    return lambda: optimizers.Adam(0.01, epsilon=1e-4, **options)


def penalized():
    return deep(kernel_constraint=keras.constraints.MaxNorm(0.5), kernel_regularizer="l2")


#: A model, its optimizer and its inputs.
CASES = {
    "global_clipnorm": (deep, adam(global_clipnorm=0.1, weight_decay=0.1), X),
    "lamb": (deep, lambda: optimizers.Lamb(0.01), X),
    **({"muon": (deep, lambda: optimizers.Muon(0.01), X)} if HAS_MUON else {}),
    "adafactor": (deep, lambda: optimizers.Adafactor(0.01), X),
    "ema": (deep, adam(use_ema=True, ema_overwrite_frequency=2), X),
    "accumulation": (deep, adam(gradient_accumulation_steps=2), X),
    "loss_scaling": (deep, lambda: optimizers.LossScaleOptimizer(adam()()), X),
    "frozen": (frozen, adam(), X),
    "lora": (lora, adam(), X),
    "penalized": (penalized, adam(clipnorm=0.1), X),
    "recurrent": (recurrent, adam(), X),
    "unbuilt": (unbuilt, adam(), X),
    "table_adam": (table, adam(global_clipnorm=0.1), IDS),
    "table_sgd": (table, lambda: optimizers.SGD(0.1), IDS),
}


def fitted(strategy, case):
    """The last batch has one row, and so is not divided."""
    make, optimizer, x = CASES[case]
    model = build(strategy, make, optimizer)
    logs = train(model, x, Y, batch_size=10)
    assert strategy is None or is_sharded(model.weights[0])
    return logs, state(model), model.predict(x[:10], verbose=0)


def looped(strategy, case, wrap=tf.function):
    make, optimizer, x = CASES[case]
    model = build(strategy, make, optimizer)
    with scope(strategy):
        model(x[:1])
        model.optimizer.build(model.trainable_weights)
    strategy = strategy or mirrorflow.get_strategy()

    def step(x, y):
        with tf.GradientTape() as tape:
            loss = model.optimizer.scale_loss(tf.reduce_sum((model(x) - y) ** 2) / 10)
        weights = model.trainable_weights
        model.optimizer.apply(tape.gradient(loss, weights), weights)

    run = wrap(lambda batch: strategy.run(step, batch))
    batches = tf.data.Dataset.from_tensor_slices((x, Y)).batch(6, drop_remainder=True)
    for batch in strategy.experimental_distribute_dataset(batches):
        run(batch)
    return state(model)
