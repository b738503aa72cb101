"""The time of one Keras `fit` step on one device, under tf.distribute and under mirrorflow."""

import statistics
import time

from absl import app, flags

from benchmarks import harness

MODELS = flags.DEFINE_list("models", "mlp,cnn,transformer,recsys", "Which models to time.")
REPLICAS = flags.DEFINE_integer("replicas", 2, "Logical CPUs to train on.", lower_bound=1)
ROUNDS = flags.DEFINE_integer("rounds", 5, "Processes per model and library.", lower_bound=1)
MEASURE = flags.DEFINE_bool("measure", False, "Time LIBRARY MODEL in this process.")

LIBRARIES = ("one_device", "tf.distribute", "mirrorflow")
WARM_UP_STEPS = 20
TIMED_SECONDS = 4


def step_milliseconds(library: str, name: str, replicas: int) -> float:
    """The median time from the end of one step to the end of the next, input included."""
    strategy = harness.strategy_for(library, replicas)
    import keras
    import tensorflow as tf

    from benchmarks.workloads import WORKLOADS

    with strategy.scope():
        model = WORKLOADS[name].compiled_model()
    ends = []

    def clock(step: int, logs: dict[str, float]) -> None:
        if step >= WARM_UP_STEPS:
            ends.append(time.perf_counter())
            model.stop_training = ends[-1] - ends[0] > TIMED_SECONDS

    batches = tf.data.Dataset.from_tensors(WORKLOADS[name].batch()).repeat(100_000)
    callback = keras.callbacks.LambdaCallback(on_train_batch_end=clock)
    model.fit(batches, shuffle=False, verbose=0, callbacks=[callback])
    return 1000 * statistics.median(b - a for a, b in zip(ends, ends[1:], strict=False))


def main(argv: list[str]) -> None:
    if MEASURE.value:
        print(step_milliseconds(argv[1], argv[2], REPLICAS.value))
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
