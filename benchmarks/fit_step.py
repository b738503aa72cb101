"""The time of one Keras `fit` step in one process, against tf.distribute, JAX and one device."""

import os
import statistics

from absl import app, flags

from benchmarks import devices, harness

#: Each rival's library and replicas, and then any settings.
RIVALS = {
    "One device": "one_device 1",
    "tf.distribute": "tf.distribute 2",
    "tf.distribute, tuned": "tuned 2",
    "JAX": "jax 2 KERAS_BACKEND=jax",
    "mirrorflow": "mirrorflow 2",
    "8 replicas": "mirrorflow 8",
    "1 replica": "mirrorflow 1",
    "Not sharded": "mirrorflow 2 MIRRORFLOW_SHARD_OPTIMIZER=off",
    "Not compiled": "mirrorflow 2 MIRRORFLOW_COMPILE_UPDATE=off",
    "jit_compile": "mirrorflow 2 jit_compile",
}
#: Each table's ratios, as numerator and denominator.
TABLES = {
    "rivals": [
        ("tf.distribute", "mirrorflow"),
        ("tf.distribute, tuned", "mirrorflow"),
        ("mirrorflow", "One device"),
        ("8 replicas", "One device"),
    ],
    "jax": [("JAX", "mirrorflow")],
    "alone": [("1 replica", "One device")],
    "settings": [(name, "mirrorflow") for name in ("Not sharded", "Not compiled", "jit_compile")],
}

MODELS = flags.DEFINE_list("models", "mlp,cnn,transformer,recsys", "Which models to time.")
WANTED = flags.DEFINE_list("tables", [*TABLES], "Which tables to make.")
ROUNDS = flags.DEFINE_integer("rounds", 3, "Processes per model and rival.", lower_bound=1)
MEASURE = flags.DEFINE_bool("measure", False, "Time MODEL LIBRARY REPLICAS [SETTING] here.")


def measure(name: str, library: str, replicas: str, *settings: str) -> None:
    os.environ.update(setting.split("=") for setting in settings if "=" in setting)
    strategy = None if library == "jax" else harness.strategy_for(library, int(replicas))
    from benchmarks import keras_timing

    if strategy is None:
        keras_timing.time_fit_on_jax(name, int(replicas))
    else:
        keras_timing.time_fit(strategy, name, jit_compile="jit_compile" in settings)


def print_table(pairs: list[tuple[str, str]]) -> None:
    room = devices.choose(2, up_to=8)
    pairs = [pair for pair in pairs if all(int(RIVALS[name].split()[1]) <= room for name in pair)]
    names = [name for name in RIVALS if any(name in pair for pair in pairs)]
    print(f"\nMilliseconds per step, medians of {ROUNDS.value} rounds\n")
    harness.print_header("Model", *names, *(" / ".join(pair) for pair in pairs))
    medians = []
    for model in MODELS.value:
        rivals = {name: [model, *RIVALS[name].split()] for name in names}
        samples = harness.alternate("benchmarks.fit_step", rivals, ROUNDS.value)
        ratios = [harness.ratios(samples, *pair) for pair in pairs]
        medians.append([*map(statistics.median, ratios)])
        times = [f"{statistics.median(samples[name]):.1f}" for name in names]
        harness.print_row(model, *times, *map(harness.spread, ratios))
    means = [f"{statistics.geometric_mean(column):.2f}" for column in zip(*medians, strict=True)]
    harness.print_row("geometric mean", *[""] * len(names), *means)


def main(argv: list[str]) -> None:
    if MEASURE.value:
        measure(*argv[1:])
        return
    for table in WANTED.value:
        devices.choose(2)
        if table == "jax" and not devices.can_run("jax"):
            print("\nJAX is not installed for these devices, so its table is left out.")
        else:
            print_table(TABLES[table])


if __name__ == "__main__":
    app.run(main)
