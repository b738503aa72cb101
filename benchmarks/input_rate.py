"""Batches per second from a distributed dataset, under tf.distribute and mirrorflow."""

import statistics
import time

from absl import app, flags

from benchmarks import harness

REPLICAS = flags.DEFINE_integer("replicas", 2, "Logical CPUs to feed.", lower_bound=1)
ROUNDS = flags.DEFINE_integer("rounds", 3, "Processes per case and library.", lower_bound=1)
MEASURE = flags.DEFINE_bool("measure", False, "Time LIBRARY BATCH LOOP in this process.")

LIBRARIES = ("tf.distribute", "mirrorflow")
BATCH_SHAPES = {"small": (32, 16), "large": (256, 32, 32, 3)}
STEPS_PER_CALL = 50


def time_batches(library: str, batch: str, loop: str, replicas: int) -> None:
    strategy = harness.strategy_for(library, replicas)
    import tensorflow as tf

    shape = BATCH_SHAPES[batch]
    rows = tf.data.Dataset.from_tensors((tf.zeros(shape[1:]), 0)).repeat()
    # Cached, so that the cost of making batches does not hide that of distributing them.
    dataset = rows.batch(shape[0]).take(4).cache().repeat()
    iterator = iter(strategy.experimental_distribute_dataset(dataset))

    def in_python() -> None:
        for _ in range(STEPS_PER_CALL):
            next(iterator)

    @tf.function
    def traced() -> None:
        for _ in tf.range(STEPS_PER_CALL):
            next(iterator)

    read = {"python": in_python, "traced": traced}[loop]
    read()
    rate = None
    while harness.report(rate):
        start, steps = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - start) < harness.BURST_SECONDS:
            read()
            steps += STEPS_PER_CALL
        rate = steps / elapsed


def main(argv: list[str]) -> None:
    if MEASURE.value:
        time_batches(argv[1], argv[2], argv[3], REPLICAS.value)
        return
    print(f"Batches per second, {REPLICAS.value} replicas, medians of {ROUNDS.value} rounds\n")
    harness.print_header("Batch", "Loop", *LIBRARIES, "Speed-up")
    for batch in BATCH_SHAPES:
        for loop in ("python", "traced"):
            rivals = {lib: [f"--replicas={REPLICAS.value}", lib, batch, loop] for lib in LIBRARIES}
            samples = harness.alternate("benchmarks.input_rate", rivals, ROUNDS.value)
            medians = [f"{statistics.median(samples[library]):.0f}" for library in LIBRARIES]
            ratios = harness.ratios(samples, "mirrorflow", "tf.distribute")
            harness.print_row(batch, loop, *medians, harness.spread(ratios))


if __name__ == "__main__":
    app.run(main)
