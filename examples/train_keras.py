"""Trains a small CNN with Keras `fit` on several replicas.

python examples/train_keras.py
python examples/train_keras.py --replicas=4 --fashion_mnist=/usr/share/datasets/fashion-mnist
mirrorflow run -n 2 examples/train_keras.py
"""

import gzip
import os
import sys
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from absl import app, flags
from keras import layers

import mirrorflow

STRATEGY = flags.DEFINE_enum(
    "strategy",
    None,
    ["mirrored", "multi_worker", "central", "one_device", "default"],
    "How to distribute. The default is multi_worker in a cluster, and otherwise mirrored.",
    case_sensitive=False,
)
REPLICAS = flags.DEFINE_integer(
    "replicas",
    None,
    "Replicas in this process; with too few GPUs, the CPU is split. The default is 2, or in a "
    "cluster one for each GPU.",
    lower_bound=1,
    upper_bound=64,
)
FASHION_MNIST = flags.DEFINE_string(
    "fashion_mnist", None, "A folder of IDX files, gzipped or not. The default data is digits."
)
EPOCHS = flags.DEFINE_integer(
    "epochs", None, "The default is 30 on digits and 4 on Fashion-MNIST.", lower_bound=1
)
BATCH_SIZE = flags.DEFINE_integer("batch_size", 64, "Rows over all replicas.", lower_bound=1)

#: Set by `mirrorflow run`, by `mpiexec` and by Slurm.
CLUSTER_VARIABLES = {"TF_CONFIG", "PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS"}

Split = tuple[np.ndarray, np.ndarray]


def digits() -> tuple[Split, Split]:
    """scikit-learn's copy of the UCI handwritten digits (Alpaydin and Kaynak)."""
    from sklearn import datasets, model_selection

    data = datasets.load_digits()
    images = (data.images[..., None] / 16).astype("float32")
    train_x, test_x, train_y, test_y = model_selection.train_test_split(
        images, data.target, test_size=0.2, random_state=0, stratify=data.target
    )
    return (train_x, train_y), (test_x, test_y)


def read_idx(folder: Path, name: str, rank: int) -> np.ndarray:
    spellings = [f"{name}{dot}idx{rank}-ubyte{gz}" for dot in "-." for gz in ("", ".gz")]
    path = next((folder / s for s in spellings if (folder / s).is_file()), None)
    if path is None:
        sys.exit(
            f"Expected {spellings[0]} or {spellings[1]} in {folder}, found neither. Debian's "
            "dataset-fashion-mnist package puts them in /usr/share/datasets/fashion-mnist."
        )
    try:
        content = path.read_bytes()
        if content.startswith(b"\x1f\x8b"):
            content = gzip.decompress(content)
        if content[:4] != bytes([0, 0, 8, rank]):
            raise ValueError("wrong header")
        shape = np.frombuffer(content, ">u4", count=rank, offset=4)
        return np.frombuffer(content, "uint8", offset=4 + 4 * rank).reshape(shape)
    except (OSError, EOFError, ValueError, gzip.zlib.error) as error:
        sys.exit(f"Expected an IDX file in {path}, but reading failed ({error}). Fetch it again.")


def fashion_mnist(folder: Path) -> tuple[Split, Split]:
    """Zalando Research's Fashion-MNIST (Xiao, Rasul and Vollgraf)."""

    def split(prefix: str) -> Split:
        images = read_idx(folder, f"{prefix}-images", 3)[..., None].astype("float32") / 255
        return images, read_idx(folder, f"{prefix}-labels", 1)

    return split("train"), split("t10k")


def make_strategy(kind: str | None, replicas: int | None) -> mirrorflow.Strategy:
    if kind == "default":
        return mirrorflow.get_strategy()
    if kind == "multi_worker" or (kind is None and CLUSTER_VARIABLES & os.environ.keys()):
        mirrorflow.testing.logical_cpus(replicas or 1)
        return mirrorflow.MultiWorkerMirroredStrategy()
    replicas = 1 if kind == "one_device" else replicas or 2
    if len(tf.config.list_physical_devices("GPU")) >= replicas:
        devices = [f"GPU:{index}" for index in range(replicas)]
    else:
        devices = mirrorflow.testing.logical_cpus(replicas)
    if kind == "one_device":
        return mirrorflow.OneDeviceStrategy(devices[0])
    if kind == "central":
        return mirrorflow.experimental.CentralStorageStrategy(devices)
    return mirrorflow.MirroredStrategy(devices)


def make_model(image_shape: tuple[int, ...]) -> keras.Model:
    model = keras.Sequential(
        [
            keras.Input(image_shape),
            layers.Conv2D(32, 3, padding="same", activation="relu"),
            layers.MaxPooling2D(),
            layers.Conv2D(64, 3, padding="same", activation="relu"),
            layers.MaxPooling2D(),
            layers.Flatten(),
            layers.Dropout(0.25),
            layers.Dense(10),
        ]
    )
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(2e-3), loss, metrics=["accuracy"])
    return model


def main(_: list[str]) -> None:
    folder = FASHION_MNIST.value
    train, test = fashion_mnist(Path(folder).expanduser()) if folder else digits()
    strategy = make_strategy(STRATEGY.value, REPLICAS.value)
    keras.utils.set_random_seed(0)
    with strategy.scope():
        model = make_model(train[0].shape[1:])
    epochs = EPOCHS.value or (4 if folder else 30)
    model.fit(*train, batch_size=BATCH_SIZE.value, epochs=epochs, verbose=2)
    _, accuracy = model.evaluate(*test, batch_size=BATCH_SIZE.value, verbose=0)

    outputs = strategy.experimental_local_results(strategy.run(lambda: model(test[0][:1])))
    devices = [output.device.rpartition("device:")[2] for output in outputs]
    workers = strategy.num_replicas_in_sync // len(devices)
    where = ", ".join(devices) + (f" of each of {workers} workers" if workers > 1 else "")
    print(f"Ran {strategy.num_replicas_in_sync} replica(s) on {where}")
    print(f"Test accuracy: {accuracy:.2%}")


if __name__ == "__main__":
    app.run(main)
