"""The time of one Keras `fit` step on one device, under tf.distribute and under mirrorflow."""

import statistics

from absl import app, flags

from benchmarks import harness

MODELS = flags.DEFINE_list("models", "mlp,cnn,transformer,recsys", "Which models to time.")
REPLICAS = flags.DEFINE_integer("replicas", 2, "Logical CPUs to train on.", lower_bound=1)
ROUNDS = flags.DEFINE_integer("rounds", 3, "Processes per model and library.", lower_bound=1)
MEASURE = flags.DEFINE_bool("measure", False, "Time LIBRARY MODEL in this process.")

LIBRARIES = ("one_device", "tf.distribute", "mirrorflow")


def main(argv: list[str]) -> None:
    if MEASURE.value:
        strategy = harness.strategy_for(argv[1], REPLICAS.value)
        from benchmarks import keras_timing

        keras_timing.time_fit(strategy, argv[2])
        return
    print(f"Milliseconds per step, {REPLICAS.value} replicas, medians of {ROUNDS.value} rounds\n")
    harness.print_header("Model", *LIBRARIES, "Speed-up over tf.distribute")
    speed_ups = []
    for name in MODELS.value:
        rivals = {lib: [f"--replicas={REPLICAS.value}", lib, name] for lib in LIBRARIES}
        samples = harness.alternate("benchmarks.fit_step", rivals, ROUNDS.value)
        ratios = harness.ratios(samples, "tf.distribute", "mirrorflow")
        speed_ups.append(statistics.median(ratios))
        medians = [f"{statistics.median(samples[library]):.1f}" for library in LIBRARIES]
        harness.print_row(name, *medians, harness.spread(ratios))
    harness.print_row("geometric mean", "", "", "", f"{statistics.geometric_mean(speed_ups):.2f}")


if __name__ == "__main__":
    app.run(main)
