"""The time of one Keras `fit` step in one process, against tf.distribute, JAX and one device."""

import os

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
    "8 replicas, not sharded": "mirrorflow 8 MIRRORFLOW_SHARD_OPTIMIZER=off",
    "Not compiled": "mirrorflow 2 MIRRORFLOW_COMPILE_UPDATE=off",
    "jit_compile": "mirrorflow 2 jit_compile",
}
#: The ratios that each table of the docs needs, as numerator and denominator.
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
    "sharding": [("8 replicas, not sharded", "8 replicas")],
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


def main(argv: list[str]) -> None:
    if MEASURE.value:
        measure(*argv[1:])
        return
    room, tables = devices.choose(2, up_to=8), WANTED.value
    if "jax" in tables and not devices.can_run("jax"):
        print("JAX is not installed for these devices, so it is left out.")
        tables.remove("jax")
    pairs = [pair for table in tables for pair in TABLES[table]]
    pairs = [pair for pair in pairs if all(int(RIVALS[name].split()[1]) <= room for name in pair)]
    names = [name for name in RIVALS if any(name in pair for pair in pairs)]

    def samples(model: str) -> harness.Samples:
        rivals = {name: [model, *RIVALS[name].split()] for name in names}
        return harness.alternate("benchmarks.fit_step", rivals, ROUNDS.value)

    print(f"\nMilliseconds per step, medians of {ROUNDS.value} rounds\n")
    harness.print_comparison(MODELS.value, names, pairs, samples)


if __name__ == "__main__":
    app.run(main)
