"""A training script that uses all that a resume must bring back: `trainee.py FOLDER [EPOCHS]`.

If FOLDER/faults exists, each line `TOTAL RANK SIGNAL` of it is carried out once, after that step.
"""

import json
import os
import sys
import time
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import mirrorflow


class Saboteur(keras.callbacks.Callback):
    def __init__(self, folder, rank):
        super().__init__()
        self._folder, self._rank = folder, rank

    def on_train_batch_end(self, batch, logs=None):
        total = int(self.model.optimizer.variables[0].value)
        if self._rank == 0:
            print("step", total, time.time())
        faults = self._folder / "faults"
        for line in faults.read_text().splitlines() if faults.exists() else []:
            step, rank, number = map(int, line.split())
            if (step, rank) == (total, self._rank) and not (self._folder / line).exists():
                (self._folder / line).touch()
                os.kill(os.getpid(), number)


def main(folder, epochs=3):
    folder = Path(folder)
    strategy = mirrorflow.MultiWorkerMirroredStrategy()
    rank = strategy.cluster_resolver.task_id
    (folder / f"pid{rank}").write_text(str(os.getpid()))
    x = np.random.default_rng(0).normal(size=(150, 5)).astype("float32")
    rows = tf.data.Dataset.from_tensor_slices((x, np.sin(x[:, :2])))
    keras.utils.set_random_seed(1)
    with strategy.scope():
        width = int(os.environ.get("WIDTH", 16))
        hidden = [keras.layers.Dense(width, "tanh"), keras.layers.Dropout(0.2)]
        model = keras.Sequential([keras.Input((5,)), *hidden, keras.layers.Dense(2)])
        model.compile(keras.optimizers.Adam(0.01, gradient_accumulation_steps=2), "mse")
    callbacks = [
        mirrorflow.keras.Resume(folder / "run", every_steps=4),
        keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate * 0.98),
        Saboteur(folder, rank),
    ]
    data = rows.shuffle(150, seed=2).batch(16)
    model.fit(data, epochs=int(epochs), shuffle=False, verbose=0, callbacks=callbacks)
    weights = [weight.tobytes().hex() for weight in model.get_weights()]
    (folder / f"weights{rank}").write_text(json.dumps(weights))


if __name__ == "__main__":
    main(*sys.argv[1:])
