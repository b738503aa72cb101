"""A custom loop on 2 parameter servers and 2 workers, against TensorFlow's coordinator."""

import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from typing import Any

from absl import app, flags

from benchmarks import harness

ROUNDS = flags.DEFINE_integer("rounds", 3, "Jobs per rival.", lower_bound=1)
MEASURE = flags.DEFINE_string("measure", None, "Be the chief: `steps` or `memory`, LIBRARY ROWS.")

ROWS, WIDTH, BATCH = 200_000, 64, 256
LAUNCHER = ["-m", "mirrorflow", "run", "-n", "2", "--ps", "2"]
RIVALS = {
    "tf.distribute": ["tf.distribute", str(ROWS)],
    "mirrorflow": ["mirrorflow", str(ROWS)],
    "Table x 10": ["mirrorflow", str(10 * ROWS)],
}


def strategy_for(name: str) -> tuple[Any, Any]:
    import tensorflow as tf

    import mirrorflow

    library = mirrorflow if name == "mirrorflow" else tf.distribute
    partitioner = library.experimental.partitioners.MinSizePartitioner(max_shards=2)
    resolver = library.cluster_resolver.TFConfigClusterResolver()
    return library, library.ParameterServerStrategy(resolver, partitioner)


def time_steps(name: str, rows: int) -> None:
    library, strategy = strategy_for(name)
    import tensorflow as tf

    def normal(partition_shape: Any = (rows, WIDTH), partition_offset: Any = None) -> tf.Tensor:
        return tf.random.normal(partition_shape, stddev=0.1)

    with strategy.scope():
        table = tf.Variable(normal, shape=[rows, WIDTH], dtype=tf.float32)
        head = tf.Variable(tf.random.normal([WIDTH, 1], stddev=0.1))

    def step(ids: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            features = tf.reduce_mean(tf.nn.embedding_lookup(table, ids), 1)
            loss = tf.reduce_mean((features @ head - 1) ** 2)
        *sparse, dense = tape.gradient(loss, [*table.variables, head])
        for shard, gradient in zip(table.variables, sparse, strict=True):
            shard.scatter_sub(tf.IndexedSlices(0.01 * gradient.values, gradient.indices))
        head.assign_sub(0.01 * dense)
        return loss

    def ids() -> tf.data.Dataset:
        return (
            tf.data.Dataset.range(1)
            .repeat()
            .map(lambda _: tf.random.uniform([BATCH, 4], 0, rows, tf.int64))
        )

    coordinator = library.coordinator.ClusterCoordinator(strategy)
    iterator = iter(coordinator.create_per_worker_dataset(ids))
    train = tf.function(lambda own: strategy.run(step, (next(own),)))
    count = 50
    while count:
        start = time.perf_counter()
        for _ in range(count):
            coordinator.schedule(train, (iterator,))
        coordinator.join()
        count = harness.next_burst(1000 * (time.perf_counter() - start) / count)


def chiefs_memory(rows: int) -> float:
    """In MiB, after Keras has built, trained, saved, restored and evaluated the table."""
    _, strategy = strategy_for("mirrorflow")
    import keras
    import numpy as np

    import mirrorflow

    with strategy.scope():
        layers = keras.layers.Embedding(rows, WIDTH), keras.layers.Flatten(), keras.layers.Dense(1)
        model = keras.Sequential([keras.Input((4,), dtype="int64"), *layers])
        model.compile("adagrad", "mse")
    data = np.random.randint(0, rows, (2048, 4)), np.ones(2048), BATCH
    with tempfile.TemporaryDirectory() as directory:
        for epochs in (1, 2):
            model.fit(*data, epochs, verbose=0, callbacks=[mirrorflow.keras.Resume(directory)])
    model.evaluate(*data, verbose=0)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def memory_of_job(rows: int) -> float:
    command = [*LAUNCHER, "-m", "benchmarks.coordinator", "--measure=memory", str(rows)]
    output = subprocess.check_output(
        [sys.executable, *command], env=harness.environment(), stderr=subprocess.DEVNULL
    )
    return json.loads(output.split()[-1])


def main(argv: list[str]) -> None:
    if MEASURE.value == "memory":
        print(chiefs_memory(int(argv[1])))
        return
    if MEASURE.value:
        time_steps(MEASURE.value, int(argv[1]))
        return
    samples = harness.alternate("benchmarks.coordinator", RIVALS, ROUNDS.value, launcher=LAUNCHER)
    print(f"\nSteps per second, medians of {ROUNDS.value} rounds\n")
    harness.print_header(*RIVALS, "Speed-up", "Step time, x 10 / x 1")
    pairs = ("tf.distribute", "mirrorflow"), ("Table x 10", "mirrorflow")
    harness.print_row(
        *(f"{1000 / statistics.median(samples[name]):.0f}" for name in RIVALS),
        *(harness.spread(harness.ratios(samples, *pair)) for pair in pairs),
    )
    print("\nThe chief's peak memory under Keras\n")
    harness.print_header("Table, MiB", "Chief, MiB")
    for rows in (ROWS, 10 * ROWS):
        harness.print_row(rows * WIDTH * 4 >> 20, f"{memory_of_job(rows):.0f}")


if __name__ == "__main__":
    app.run(main)
