"""NCCL between the GPUs of one process. The simulated one fails where the real one would hang."""

import functools

import keras
import numpy as np
import pytest
import tensorflow as tf

import mirrorflow
from mirrorflow.collectives.local import nccl
from mirrorflow.core.devices import are_separate_cards
from tests import simulated_gpu
from tests.gpu.support import simulated_only
from tests.hardware import ON_GPUS
from tests.keras.support import assert_close, build, network, regression, train
from tests.support import as_lists, devices, local, mirrored, per_replica, rank, replica

pytestmark = pytest.mark.skipif(
    ON_GPUS and not are_separate_cards(devices(2)), reason="needs two GPUs"
)


def total(value):
    return replica().all_reduce("SUM", value)


def one_and_two():
    return total(tf.fill([2], rank() + 1.0))


@simulated_only
def test_it_is_the_default_and_sums_the_gradients_of_fit(pair):
    def make():
        return network(keras.layers.Dense(300, "tanh"))

    before = simulated_gpu.nccl_bytes()
    model = build(pair, make)
    result = train(model, *regression(15), batch_size=8)
    assert simulated_gpu.nccl_bytes() - before >= 2 * 2 * 4 * model.count_params()
    assert_close(result, train(build(None, make), *regression(15), batch_size=8))


@pytest.mark.sampled(gpus=1)
@pytest.mark.parametrize("in_fit", [False, True])
def test_the_last_layers_bucket_does_not_wait_for_the_backward_pass(pair, in_fit, monkeypatch):
    monkeypatch.setattr(nccl, "BUCKET_BYTES", 8)
    model, (x, y), sums = build(pair), regression(8), []
    monkeypatch.setattr(nccl, "_start", functools.partial(spy_on, nccl._start, sums))

    def step():
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(model(x))
        model.optimizer.apply(tape.gradient(loss, model.weights), model.weights)

    @functools.cache
    def waits(op):
        sources = [*op.control_inputs, *(tensor.op for tensor in op.inputs)]
        return op.type == "TanhGrad" or any(map(waits, sources))

    if in_fit:
        assert_close(train(model, x, y), train(build(None), x, y))
    else:
        tf.function(lambda: pair.run(step)).get_concrete_function()
    assert not waits(sums[0][0].op)
    assert waits(sums[-1][0].op)


def spy_on(function, results, *arguments):
    results.append(function(*arguments))
    return results[-1]


@pytest.mark.parametrize("used", [0, 1])
def test_one_replicas_result_is_enough(pair, used):
    step = tf.function(lambda: pair.run(one_and_two).values[used])
    assert as_lists(step()) == [3, 3]


@pytest.mark.parametrize("in_function", [False, True])
def test_a_session_may_fetch_one_replicas_result(in_function):
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        strategy = mirrored(2)
        run = lambda: strategy.run(one_and_two).values[1]  # noqa: E731
        assert session.run(tf.function(run)() if in_function else run()).tolist() == [3, 3]


def test_calls_of_one_function_do_not_meet_each_other(pair):
    """They share a key, and each replica is slow in every other one."""
    step = tf.function(lambda value: pair.run(total, (value,)))

    def slowly(number):
        size = (300, 1)[(number + rank()) % 2]
        square = tf.random.normal([size, size])
        return tf.reduce_sum(square @ square) * 0 + number

    @tf.function
    def steps():
        return [step(pair.run(slowly, (number,))) for number in range(6)]

    for _ in range(5):
        assert local(pair, steps()) == [[0, 2, 4, 6, 8, 10]] * 2


def test_a_replica_that_fails_leaves_no_other_waiting(pair):
    def slow_check(value):
        return tf.debugging.check_numerics(value + tf.reduce_sum(tf.eye(200) @ tf.eye(200)), "bad")

    step = tf.function(lambda values: pair.run(lambda v: total(slow_check(v)), (values,)))
    before = simulated_gpu.nccl_bytes() if simulated_gpu.is_loaded() else None
    with pytest.raises(tf.errors.InvalidArgumentError, match="bad"):
        step(per_replica(pair, 1.0, np.nan))
    assert before is None or simulated_gpu.nccl_bytes() == before
    assert local(pair, step(per_replica(pair, 1.0, 2.0))) == [403, 403]


def test_sizes_that_differ_at_run_time_never_reach_it(pair):
    step = tf.function(lambda sizes: pair.run(lambda n: total(tf.ones([n])), (sizes,)))
    graph = step.get_concrete_function(per_replica(pair, 2, 2)).graph
    assert "NcclAllReduce" not in {op.type for op in graph.get_operations()}
    assert local(pair, step(per_replica(pair, 2, 2))) == [[2, 2]] * 2
    with pytest.raises(tf.errors.InvalidArgumentError, match="same size and shape"):
        step(per_replica(pair, 2, 3))


def test_every_dtype_and_empty_tensors(pair):
    names = ["float16", "bfloat16", "float32", "float64", "int32", "int64", "complex64"]
    cases = [(name, size) for name in names for size in (0, 3)]
    step = tf.function(lambda: pair.run(lambda: total([tf.ones([n], t) for t, n in cases])))
    assert local(pair, step()) == [[[2] * size for _, size in cases]] * 2


def test_gradients_inside_run_and_around_it(pair):
    def gradient(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = total(x * x)
        return tape.gradient(y, x)

    x = tf.constant(3.0)
    assert local(pair, tf.function(lambda x: pair.run(gradient, (x,)))(x)) == [12, 12]
    whole = tf.function(lambda x: tf.gradients(pair.run(total, (x * x,)).values[0], x))
    assert as_lists(whole(x)) == [12]


def test_parts_of_one_card_do_not_use_it(monkeypatch):
    parts = [tf.config.LogicalDeviceConfiguration(100)] * 2
    monkeypatch.setattr(tf.config, "get_logical_device_configuration", lambda _: parts)
    assert are_separate_cards(["GPU:1", "GPU:2"])
    for algorithm in None, mirrorflow.NcclAllReduce():
        strategy = mirrored(2, cross_device_ops=algorithm)
        step = tf.function(lambda strategy=strategy: strategy.run(one_and_two))
        assert "NcclAllReduce" not in str(step.get_concrete_function().graph.as_graph_def())
        assert local(strategy, step()) == [[3, 3]] * 2
