"""What saves time or memory between workers changes no result, and sends what it should."""

import collections
import functools
import gc
import os
import re
import time
import weakref
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf

import mirrorflow
from tests.hardware import ON_GPUS
from tests.keras.support import COMPILED, assert_close, build, regression, train
from tests.workers.support import everywhere, like_one_device, on, on_two, worker

X, Y = regression(40)


def tuned(strategy, options=None, **settings):
    if strategy is None:
        return None
    variables = {f"MIRRORFLOW_{name.upper()}": value for name, value in settings.items()}
    with mock.patch.dict(os.environ, variables):
        return mirrorflow.MultiWorkerMirroredStrategy(communication_options=options)


def sums_during(strategy, action):
    """The purpose and the bytes of each sum that this worker takes part in."""
    link, sums = strategy.extended._team.workers._link, []

    def spy(original, call, arrays, **how):
        sums.append((call.purpose, sum(np.asarray(array).nbytes for array in arrays)))
        return original(call, arrays, **how)

    def spy_on_nccl(original, call, outline):
        packs = re.findall(r"float(\d+) \[(\d+)\]", outline.partition("sent as")[2])
        sums.append((call.purpose, sum(int(bits) // 8 * int(size) for bits, size in packs)))
        return original(call, outline)

    on_host, on_gpu = functools.partial(spy, link.sum), functools.partial(spy_on_nccl, link.agreed)
    with mock.patch.multiple(link, sum=on_host, agreed=on_gpu):
        action()
    return sums


def state(model):
    return [variable.numpy() for variable in [*model.weights, *model.optimizer.variables]]


OPTIMIZERS = {
    "sharded": lambda: keras.optimizers.AdamW(0.01, global_clipnorm=0.5),
    "accumulating": lambda: keras.optimizers.Adam(0.01, gradient_accumulation_steps=3),
}


@pytest.mark.sampled(0)
@on("2x1-ring", "3x1-mpi", "2x2-mpi")
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_chief_alone_saves_and_restores_spread_state(job, name, tmp_path):
    def work(strategy):
        strategy = tuned(strategy, shard_optimizer="on", compile_update=COMPILED)
        path = str(tmp_path / f"{strategy is None}.weights.h5")
        model = build(strategy, optimizer=OPTIMIZERS[name])
        saver = keras.callbacks.ModelCheckpoint(path, save_weights_only=True, save_freq=4)
        train(model, X, Y, batch_size=8, callbacks=[saver])
        last = state(model)
        if strategy is None or worker(strategy) == 0:
            model.load_weights(path)
        if strategy is not None:
            mirrorflow.broadcast_variables([model.weights, model.optimizer.variables])
        restored = state(model)
        train(model, X[:16], Y[:16], batch_size=8)
        return last, restored, state(model)

    like_one_device(job, work)


@pytest.mark.sampled(0)
@on_two
def test_after_fit_the_others_may_wait_for_the_chiefs_file(job, tmp_path):
    def work(strategy):
        model = build(strategy, optimizer=OPTIMIZERS["accumulating"])
        train(model, X, Y, batch_size=8)
        if strategy is None:
            return state(model)
        if worker(strategy) == 0:
            np.savez(tmp_path / "partial.npz", *state(model))
            (tmp_path / "partial.npz").rename(tmp_path / "state.npz")
        while not (tmp_path / "state.npz").exists():
            time.sleep(0.01)
        with pytest.raises(mirrorflow.errors.ContextError, match="each accumulate"):
            model.optimizer.apply(model.get_weights())
        return [*np.load(tmp_path / "state.npz").values()]

    like_one_device(job, work)


@on_two
def test_state_outlives_a_worker_that_has_dropped_it(job):
    def work(strategy):
        strategy = tuned(strategy, shard_optimizer="on")
        model = build(strategy, optimizer=keras.optimizers.Adam)
        model.optimizer.build(model.trainable_weights)
        slot = model.optimizer.variables[2]
        slot.assign(np.arange(20.0).reshape(5, 4))
        sizes = [
            part.numpy().size for v in model.optimizer.variables[2:] for part in v.value.values
        ]
        part = weakref.ref(slot.value.values[0])
        if worker(strategy) == 1:
            del model, slot
            gc.collect()
        total = slot.numpy().sum() if worker(strategy) == 0 else None
        strategy.reduce("SUM", 1.0)
        model = slot = None
        gc.collect()
        model = build(strategy, optimizer=keras.optimizers.Adam)
        model.optimizer.build(model.trainable_weights)
        return total, sum(sizes) <= 1.2 / 2 * 68, part() is None

    assert job(work) == [(190, True, True), (None, True, True)]


@on_two
def test_a_step_makes_one_sum_and_accumulation_sends_no_gradients(job):
    def work(strategy):
        metrics = lambda: ["mae", keras.metrics.RootMeanSquaredError()]  # noqa: E731
        model = build(strategy, optimizer=OPTIMIZERS["accumulating"], metrics=metrics)
        sums = sums_during(strategy, lambda: [model.train_on_batch(X, Y) for _ in range(6)])
        return collections.Counter(purpose.partition(" '")[0] for purpose, _ in sums)

    assert job(work)[0] == {"a sum in a step": 6, "a sum of gradients": 2}


@on_two
def test_a_bucket_waits_only_for_its_own_gradients(job):
    def work(strategy):
        strategy = tuned(strategy, mirrorflow.experimental.CommunicationOptions(bytes_per_pack=32))
        model = build(strategy)

        def step():
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(model(X))
            model.optimizer.apply(tape.gradient(loss, model.weights), model.weights)

        graph = tf.function(lambda: strategy.run(step)).get_concrete_function().graph

        def needs(op):
            sources = [*op.control_inputs, *(tensor.op for tensor in op.inputs)]
            return op.type == "TanhGrad" or any(map(needs, sources))

        kind = "CollectiveReduceV2" if ON_GPUS else "PyFunc"
        return [needs(op) for op in graph.get_operations() if op.type == kind]

    # On the host, they stand between the header and the wait for all sums.
    assert job(work)[0] == ([False, True] if ON_GPUS else [False, False, True, True])


@on("2x1-ring", "3x1-mpi")
@pytest.mark.parametrize(
    "dtype", ["float16", pytest.param("bfloat16", marks=pytest.mark.cpus_only)]
)
@pytest.mark.sampled(2)
def test_compression_halves_the_bytes_and_keeps_the_copies_equal(job, dtype):
    def work(strategy):
        strategy = tuned(strategy, compression=dtype)
        with strategy.scope():
            weights = [keras.Variable(np.zeros(size, "float32")) for size in (3, 200_001)]
            optimizer = keras.optimizers.SGD(1.0)
        gradients = [tf.linspace(1.0, 2.0 + worker(strategy), w.shape[0]) for w in weights]
        sums = sums_during(strategy, lambda: strategy.run(optimizer.apply, (gradients, weights)))
        return [weight.numpy() for weight in weights], sum(size for _, size in sums)

    (chiefs, sent), *others = job(work)
    assert sent == 2 * 200_004
    ends = -job.workers, -sum(range(2, job.workers + 2))
    assert_close(chiefs, [np.linspace(*ends, len(weight)) for weight in chiefs], rtol=2**-7)
    for weights, _ in others:
        assert_close(weights, chiefs, rtol=0, atol=0)


@everywhere
@pytest.mark.sampled(3)
def test_a_large_result_is_not_overwritten_by_later_ones(job):
    def work(strategy):
        workers = strategy.extended._team.workers
        total = tf.function(lambda x: workers.sum("a sum", [x])[0])
        ramp = tf.range(300_007.0)
        kept = [total(ramp * (index + workers.rank)) for index in range(4)]
        return [result.numpy()[[1, 150_000, -1]] for result in kept]

    ranks = np.arange(job.workers)
    for results in job(work):
        assert_close(results, [np.array([1, 150_000, 300_006]) * sum(ranks + i) for i in range(4)])


@on_two
def test_workers_with_other_settings_are_refused(job):
    def work(strategy):
        with pytest.raises(mirrorflow.errors.ClusterError, match="=bfloat16 on worker 1"):
            tuned(strategy, compression=["off", "bf16"][worker(strategy)])

    job(work)
