"""The time of one training step on several workers, in a custom loop and in Keras's `fit`."""

from absl import app, flags

from benchmarks import devices, harness, workers

MODELS = flags.DEFINE_list("models", "mlp,cnn,transformer,recsys", "Which models to time.")
WORKERS = flags.DEFINE_integer("workers", 2, "Processes to train in.", lower_bound=2)
ROUNDS = flags.DEFINE_integer("rounds", 3, "Jobs per model and library.", lower_bound=1)
RIVALS = flags.DEFINE_list("rivals", None, "Which libraries to time, if not all.")
MEASURE = flags.DEFINE_bool("measure", False, "Time LIBRARY MODEL in this job.")

#: tf.distribute has no such column, because it cannot `fit` on several workers.
FIT = "mirrorflow mpi fit"
SHARDED = "mirrorflow mpi fit sharded"
ON_NCCL = f"{workers.NCCL} fit"
PAIRS = [
    *(("tf.distribute", one) for one in (*workers.OURS, workers.NCCL)),
    (workers.TORCH, FIT),
    (workers.TORCH, ON_NCCL),
    (SHARDED, FIT),
]
WARM_UP_STEPS = 10


def time_custom_loop(library: str, name: str) -> None:
    strategy = workers.strategy_for(library)
    import tensorflow as tf

    from benchmarks.workloads import WORKLOADS

    batch = WORKLOADS[name].batch()
    with strategy.scope():
        model = WORKLOADS[name].compiled_model()
        model.optimizer.build(model.trainable_variables)

    def step(inputs: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, model(inputs))
            loss = tf.nn.compute_average_loss(losses, global_batch_size=len(batch[0]))
        gradients = tape.gradient(loss, model.trainable_variables)
        model.optimizer.apply_gradients(zip(gradients, model.trainable_variables, strict=True))
        return loss

    dataset = tf.data.Dataset.from_tensor_slices(batch).batch(len(batch[0]), drop_remainder=True)
    rows = len(batch[0]) // strategy.num_replicas_in_sync
    shares = strategy.distribute_datasets_from_function(
        lambda _: dataset.rebatch(rows, drop_remainder=True).cache().repeat()
    )
    iterator = iter(shares)
    train = tf.function(lambda: strategy.reduce("SUM", strategy.run(step, next(iterator)), None))
    harness.time_calls(train, WARM_UP_STEPS)


def measure(library: str, name: str) -> None:
    if library == workers.TORCH:
        from benchmarks import torch_workloads

        workers.join_torch()
        harness.time_calls(torch_workloads.training_step(name), WARM_UP_STEPS)
    elif " fit" in library:
        from benchmarks import keras_timing

        keras_timing.time_fit(workers.strategy_for(library), name)
    else:
        time_custom_loop(library, name)


def main(argv: list[str]) -> None:
    if MEASURE.value:
        measure(argv[1], argv[2])
        return
    devices.choose(WORKERS.value)
    print(f"Milliseconds per step, {WORKERS.value} workers, medians of {ROUNDS.value} rounds\n")
    libraries = RIVALS.value or [*workers.libraries(), FIT, SHARDED, *[ON_NCCL] * devices.on_gpus()]
    pairs = [pair for pair in PAIRS if {*pair} <= {*libraries}]

    def samples(model: str) -> harness.Samples:
        rivals = {library: [library, model] for library in libraries}
        return harness.alternate("benchmarks.worker_step", rivals, ROUNDS.value, WORKERS.value)

    harness.print_comparison(MODELS.value, libraries, pairs, samples)


if __name__ == "__main__":
    app.run(main)
