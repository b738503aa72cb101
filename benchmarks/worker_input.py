"""How fast the chief alone can feed several workers, beside each worker reading its own part."""

import statistics
from typing import Any

from absl import app, flags

from benchmarks import devices, harness, workers

WORKERS = flags.DEFINE_integer("workers", 2, "Processes to feed.", lower_bound=2)
ROUNDS = flags.DEFINE_integer("rounds", 3, "Jobs per case and reader.", lower_bound=1)
MEASURE = flags.DEFINE_bool("measure", False, "Time READER BATCH in this job.")

READERS = ("chief mpi", "chief ring", "each mpi")
#: Rows of the global batch, and what a row is.
BATCHES = {"32 x 16": 32, "256 x 32 x 32 x 3": 256, "64 x 224 x 224 x 3": 64, "64 JPEGs": 64}
STEPS_PER_CALL = 10


def batches(name: str, rows: int) -> Any:
    import tensorflow as tf

    if not name.endswith("JPEGs"):
        shape = [rows, *map(int, name.split(" x ")[1:])]
        return tf.data.Dataset.from_tensors((tf.ones(shape), tf.range(rows))).repeat()
    noise = tf.random.stateless_uniform([32, 32, 3], [1, 2], 0, 255)
    picture = tf.io.encode_jpeg(tf.cast(tf.image.resize(noise, [256, 256]), tf.uint8))

    def decoded(content: tf.Tensor) -> tf.Tensor:
        return tf.image.resize(tf.io.decode_jpeg(content, 3), [64, 64])

    pictures = tf.data.Dataset.from_tensors(picture).repeat()
    return pictures.map(decoded, tf.data.AUTOTUNE).batch(rows).prefetch(1)


def time_batches(reader: str, name: str) -> None:
    strategy, rows = workers.strategy_for(reader), BATCHES[name]
    if reader.startswith("chief"):
        iterator = iter(strategy.experimental_distribute_dataset(batches(name, rows)))
    else:
        own = batches(name, rows // strategy.num_replicas_in_sync)
        iterator = iter(strategy.distribute_datasets_from_function(lambda _: own))

    def read() -> None:
        for _ in range(STEPS_PER_CALL):
            next(iterator)

    harness.time_calls(read, warm_up=3)


def main(argv: list[str]) -> None:
    if MEASURE.value:
        time_batches(argv[1], argv[2])
        return
    devices.choose(WORKERS.value)
    print(f"Global batches per second, {WORKERS.value} workers, medians of {ROUNDS.value} rounds\n")
    harness.print_header("Batch", *READERS, "Each over chief, MPI")
    for name in BATCHES:
        rivals = {reader: [reader, name] for reader in READERS}
        samples = harness.alternate("benchmarks.worker_input", rivals, ROUNDS.value, WORKERS.value)
        rates = [f"{1000 * STEPS_PER_CALL / statistics.median(samples[r]):.0f}" for r in READERS]
        ratios = harness.ratios(samples, "chief mpi", "each mpi")
        harness.print_row(name, *rates, harness.spread(ratios))


if __name__ == "__main__":
    app.run(main)
