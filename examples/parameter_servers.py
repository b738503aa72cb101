"""Learns ratings from two embedding tables that are sharded over parameter servers.

mirrorflow run -n 2 --ps 2 examples/parameter_servers.py
python examples/parameter_servers.py    # On one device, to compare.
"""

import os

import keras
import numpy as np
from absl import app, flags

import mirrorflow

EPOCHS = flags.DEFINE_integer("epochs", 4, "Passes over the ratings.")
CHECKPOINTS = flags.DEFINE_string("checkpoints", None, "A directory to resume from, and save in.")

USERS, ITEMS, TASTES = 300, 200, 4


def ratings(count: int) -> tuple[np.ndarray, np.ndarray]:
    """Made up: how well a user's hidden tastes match an item's, plus noise of variance 0.09."""
    rng = np.random.default_rng(0)
    users, items = (rng.normal(0, TASTES**-0.25, (rows, TASTES)) for rows in (USERS, ITEMS))
    pairs = rng.integers(0, [USERS, ITEMS], (count, 2))
    scores = (users[pairs[:, 0]] * items[pairs[:, 1]]).sum(1) + rng.normal(0, 0.3, count)
    return pairs, scores.astype("float32")


def build() -> keras.Model:
    pairs = keras.Input((2,), dtype="int64")
    user = keras.layers.Embedding(USERS, 8)(pairs[:, 0])
    item = keras.layers.Embedding(ITEMS, 8)(pairs[:, 1])
    model = keras.Model(pairs, keras.layers.Dot(1)([user, item]))
    model.compile(keras.optimizers.Adagrad(0.3, initial_accumulator_value=1e-5), "mse")
    return model


def main(_: list[str]) -> None:
    strategy = mirrorflow.get_strategy()
    if "TF_CONFIG" in os.environ:
        strategy = mirrorflow.ParameterServerStrategy(
            mirrorflow.cluster_resolver.TFConfigClusterResolver(),
            mirrorflow.experimental.partitioners.FixedShardsPartitioner(2),
        )
    keras.utils.set_random_seed(0)
    with strategy.scope():
        model = build()
    pairs, scores = ratings(50_000)
    callbacks = [mirrorflow.keras.Resume(CHECKPOINTS.value, 50)] if CHECKPOINTS.value else []
    model.fit(pairs[5000:], scores[5000:], 512, EPOCHS.value, verbose=2, callbacks=callbacks)
    print(
        f"Held-out squared error: {model.evaluate(pairs[:5000], scores[:5000], 512, verbose=0):.4f}"
    )


if __name__ == "__main__":
    app.run(main)
