"""Batches per second from a distributed dataset, under tf.distribute and mirrorflow."""

import statistics

from absl import app, flags

from benchmarks import devices, harness

REPLICAS = flags.DEFINE_integer("replicas", 2, "Devices to feed.", lower_bound=1)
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

    harness.time_calls({"python": in_python, "traced": traced}[loop], warm_up=3)


def main(argv: list[str]) -> None:
    if MEASURE.value:
        time_batches(argv[1], argv[2], argv[3], REPLICAS.value)
        return
    devices.choose(REPLICAS.value)
    print(f"Batches per second, {REPLICAS.value} replicas, medians of {ROUNDS.value} rounds\n")
    harness.print_header("Batch", "Loop", *LIBRARIES, "Speed-up")
    for batch in BATCH_SHAPES:
        for loop in ("python", "traced"):
            rivals = {lib: [f"--replicas={REPLICAS.value}", lib, batch, loop] for lib in LIBRARIES}
            samples = harness.alternate("benchmarks.input_rate", rivals, ROUNDS.value)
            times = [statistics.median(samples[library]) for library in LIBRARIES]
            medians = [f"{1000 * STEPS_PER_CALL / milliseconds:.0f}" for milliseconds in times]
            ratios = harness.ratios(samples, "tf.distribute", "mirrorflow")
            harness.print_row(batch, loop, *medians, harness.spread(ratios))


if __name__ == "__main__":
    app.run(main)
