"""Scores more rows than fit in memory. Each worker writes its own rows' ids and predictions.

    mirrorflow run -n 2 examples/score_to_files.py --output scores

`model.predict` would collect all rows on every worker. For your own model and data, copy `score`
and what it calls. `np.load(path)` opens a file, and gives its `ids` and `predictions`.
"""

import argparse
import os
from collections.abc import Iterator
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import mirrorflow

Rows = tuple[np.ndarray, np.ndarray]


def score(
    strategy: mirrorflow.Strategy,
    model: keras.Model,
    dataset: tf.data.Dataset,
    folder: Path,
    rows_per_file: int = 10_000,
) -> None:
    """Every worker calls it with the whole `dataset`, which gives batches of `(ids, inputs)`.

    The model takes one tensor and gives one. For more, adapt `own_rows`.
    """
    folder.mkdir(parents=True, exist_ok=True)
    if any(folder.iterdir()):  # An earlier run's files would repeat ids.
        raise SystemExit(f"Expected an empty folder, found files in {folder}. Remove them first.")
    strategy.barrier()  # No worker writes until all have looked.

    resolver = strategy.cluster_resolver
    worker = f"{resolver.task_type}{resolver.task_id}" if resolver and resolver.task_type else "all"
    for number, rows in enumerate(grouped(own_rows(strategy, model, dataset), rows_per_file)):
        write(folder / f"{worker}-{number:05}.npz", *rows)

    strategy.barrier()
    if strategy.extended.should_checkpoint:  # On the chief, once all files are complete.
        (folder / "_SUCCESS").touch()


def own_rows(
    strategy: mirrorflow.Strategy, model: keras.Model, dataset: tf.data.Dataset
) -> Iterator[Rows]:
    """The ids and predictions of this worker's replicas, a batch at a time."""

    def predict(x: tf.Tensor) -> tf.Tensor:
        # The last batch may leave a replica no rows, and convolutions need one.
        rows = tf.shape(x)[0]
        padding = [[0, tf.maximum(1 - rows, 0)]] + [[0, 0]] * (x.shape.rank - 1)
        return model(tf.pad(x, padding), training=False)[:rows]

    @tf.function(reduce_retracing=True)
    def step(x: tf.Tensor) -> tuple[tf.Tensor, ...]:
        return strategy.experimental_local_results(strategy.run(predict, args=(x,)))

    for ids, x in strategy.experimental_distribute_dataset(dataset):
        for own, predictions in zip(strategy.experimental_local_results(ids), step(x), strict=True):
            if len(own):
                names = [one.decode() for one in own.numpy()] if own.dtype == tf.string else own
                yield np.array(names), predictions.numpy()


def grouped(batches: Iterator[Rows], size: int) -> Iterator[Rows]:
    """Joins batches until they have `size` rows."""
    held, count = [], 0
    for batch in batches:
        held.append(batch)
        count += len(batch[0])
        if count >= size:
            yield tuple(map(np.concatenate, zip(*held, strict=True)))
            held, count = [], 0
    if held:
        yield tuple(map(np.concatenate, zip(*held, strict=True)))


def write(path: Path, ids: np.ndarray, predictions: np.ndarray) -> None:
    """The file gets its name only when all of it is on the disk."""
    unfinished = path.with_suffix(".unfinished")
    with unfinished.open("wb") as file:
        np.savez(file, ids=ids, predictions=predictions)
        file.flush()
        os.fsync(file.fileno())
    unfinished.replace(path)


def make_model() -> keras.Model:
    """Gives each image 256 numbers. Yours would come from `keras.saving.load_model`."""
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Conv2D(4, 3), keras.layers.Flatten(), keras.layers.Dense(256)]
    return keras.Sequential([keras.Input((8, 8, 1)), *layers])


def make_dataset(rows: int, batch_size: int) -> tf.data.Dataset:
    """Makes up images as they are read. Yours would read files."""

    def batch(numbers: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        pixels = tf.sin(tf.cast(numbers[:, None] * tf.range(1, 65, dtype=tf.int64), tf.float64))
        images = tf.reshape(tf.cast(pixels, tf.float32), [-1, 8, 8, 1])
        return "image-" + tf.strings.as_string(numbers), images

    return tf.data.Dataset.range(rows).batch(batch_size).map(batch)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--output", type=Path, required=True, help="a new or empty folder")
    parser.add_argument("--rows", type=int, default=50_000)
    parser.add_argument("--batch_size", type=int, default=256, help="over all workers")
    parser.add_argument("--rows_per_file", type=int, default=10_000)
    flags = parser.parse_args()

    strategy = mirrorflow.MultiWorkerMirroredStrategy()
    with strategy.scope():
        model = make_model()
    dataset = make_dataset(flags.rows, flags.batch_size)
    score(strategy, model, dataset, flags.output, flags.rows_per_file)
    if strategy.extended.should_checkpoint:
        print(f"Wrote the predictions of {flags.rows:,} rows to {flags.output}")


if __name__ == "__main__":
    main()
