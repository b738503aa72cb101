"""The time of one Keras `fit` step on one device, under tf.distribute and under mirrorflow."""

import itertools
import statistics
import time

from absl import app, flags

from benchmarks import harness

MODELS = flags.DEFINE_list("models", "mlp,cnn,transformer,recsys", "Which models to time.")
REPLICAS = flags.DEFINE_integer("replicas", 2, "Logical CPUs to train on.", lower_bound=1)
ROUNDS = flags.DEFINE_integer("rounds", 3, "Processes per model and library.", lower_bound=1)
MEASURE = flags.DEFINE_bool("measure", False, "Time LIBRARY MODEL in this process.")

LIBRARIES = ("one_device", "tf.distribute", "mirrorflow")
WARM_UP_STEPS = 20


def time_steps(library: str, name: str, replicas: int) -> None:
    """Reports the median milliseconds between the ends of two steps, so input is included."""
    strategy = harness.strategy_for(library, replicas)
    import keras
    import tensorflow as tf

    from benchmarks.workloads import WORKLOADS

    with strategy.scope():
        model = WORKLOADS[name].compiled_model()
    ends = []

    def clock(step: int, logs: dict[str, float]) -> None:
        if step == WARM_UP_STEPS:
            model.stop_training = not harness.report(None)
        elif step > WARM_UP_STEPS:
            ends.append(time.perf_counter())
            if ends[-1] - ends[0] > harness.BURST_SECONDS:
                step_time = statistics.median(b - a for a, b in itertools.pairwise(ends))
                ends.clear()
                model.stop_training = not harness.report(1000 * step_time)

    batches = tf.data.Dataset.from_tensors(WORKLOADS[name].batch()).repeat(100_000)
    callback = keras.callbacks.LambdaCallback(on_train_batch_end=clock)
    model.fit(batches, shuffle=False, verbose=0, callbacks=[callback])


def main(argv: list[str]) -> None:
    if MEASURE.value:
        time_steps(argv[1], argv[2], REPLICAS.value)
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
