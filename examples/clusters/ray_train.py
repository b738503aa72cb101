"""Keras `fit` on the workers of Ray Train, which gives each its `TF_CONFIG`.

pip install '.[ray]'
python examples/clusters/ray_train.py --workers=2
"""

import os
import tempfile

import numpy as np
import ray
import ray.train
from absl import app, flags
from ray.train.tensorflow import TensorflowTrainer

WORKERS = flags.DEFINE_integer("workers", 2, "Each takes one of Ray's CPUs.", lower_bound=1)
ADDRESS = flags.DEFINE_string("address", "local", "A Ray cluster's. The default starts one here.")
STORAGE = flags.DEFINE_string("storage", None, "For results. Several hosts must share it.")


def train() -> None:
    os.environ.pop("TF_USE_LEGACY_KERAS", None)  # Ray sets it, and `tf.keras` would be Keras 2.
    import keras

    import mirrorflow

    x = np.random.default_rng(0).normal(size=(1000, 8)).astype("float32")
    y = np.sin(x[:, :1]) + x[:, 1:2]
    strategy = mirrorflow.MultiWorkerMirroredStrategy()
    keras.utils.set_random_seed(0)
    with strategy.scope():
        hidden = keras.layers.Dense(32, "tanh")
        model = keras.Sequential([keras.Input((8,)), hidden, keras.layers.Dense(1)])
        model.compile(keras.optimizers.Adam(0.01), "mse")
    model.fit(x, y, batch_size=64, epochs=5, verbose=0)
    metrics = {"loss": model.evaluate(x, y, verbose=0), "replicas": strategy.num_replicas_in_sync}
    with tempfile.TemporaryDirectory() as folder:
        checkpoint = None
        if strategy.extended.should_checkpoint:
            model.save(os.path.join(folder, "model.keras"))
            checkpoint = ray.train.Checkpoint.from_directory(folder)
        ray.train.report(metrics, checkpoint=checkpoint)


def main(_: list[str]) -> None:
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    here = {"include_dashboard": False, "num_cpus": WORKERS.value}
    ray.init(ADDRESS.value, **(here if ADDRESS.value == "local" else {}))
    trainer = TensorflowTrainer(
        train,
        scaling_config=ray.train.ScalingConfig(num_workers=WORKERS.value),
        run_config=ray.train.RunConfig(storage_path=STORAGE.value),
    )
    result = trainer.fit()
    print(f"Loss on {result.metrics['replicas']} replicas: {result.metrics['loss']:.6f}")
    print(f"Model: {result.checkpoint.path}/model.keras")


if __name__ == "__main__":
    app.run(main)
