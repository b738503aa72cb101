"""`all_reduce` and `all_gather`, at the top level and in nested graphs."""

import numpy as np
import pytest
import tensorflow as tf

from tests.support import central, local, mirrored, per_replica, rank, replica, replica_id


def in_loop(fn, x):
    result = tf.while_loop(
        lambda i, _: i < 2,
        lambda i, _: (i + 1, fn(x)),
        (0, tf.zeros_like(x)),
        shape_invariants=(tf.TensorShape([]), tf.TensorShape(None)),
    )
    return result[1]


PLACES = {
    "top": lambda fn, x: fn(x),
    "function": lambda fn, x: tf.function(fn)(x),
    "two_functions": lambda fn, x: tf.function(lambda y: tf.function(fn)(y))(x),
    "cond": lambda fn, x: tf.cond(tf.random.uniform([]) < 2, lambda: fn(x), lambda: x),
    "loop": in_loop,
    "cond_in_loop": lambda fn, x: in_loop(lambda y: PLACES["cond"](fn, y), x),
    "cond_in_function": lambda fn, x: tf.function(lambda y: PLACES["cond"](fn, y))(x),
    "loop_in_function": lambda fn, x: tf.function(lambda y: in_loop(fn, y))(x),
}


@pytest.fixture(params=list(PLACES))
def place(request):
    return PLACES[request.param]


def total(x):
    return replica().all_reduce("SUM", x)


def test_all_reduce(strategy, mode):
    count = strategy.num_replicas_in_sync

    def step():
        value = tf.cast(replica_id(), tf.float32)
        return total({"i": replica_id(), "f": [value]}), replica().all_reduce("MEAN", value)

    ids = sum(range(count))
    want = ({"i": ids, "f": [ids]}, ids / count)
    assert local(strategy, mode(lambda: strategy.run(step))) == [want] * count


@pytest.mark.sampled(1, gpus=2)
def test_all_reduce_and_its_gradient(place, mode):
    strategy = mirrored(3)

    def step(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            summed = place(lambda y: total(y * y), x)
            loss = summed * x
        return summed, tape.gradient(loss, x)

    got = mode(lambda: strategy.run(step, (per_replica(strategy, 1.0, 2.0, 3.0),)))
    assert local(strategy, got) == [(14, 14 + 12 * x) for x in (1, 2, 3)]


@pytest.mark.sampled(2)
def test_uneven_all_gather_and_its_gradient(place, mode):
    strategy = mirrored(3)

    def step(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            gathered = place(lambda y: replica().all_gather(y, axis=0), x)
            loss = tf.reduce_sum(gathered * [1.0, 2.0, 3.0]) * (rank() + 1)
        return gathered, tape.gradient(loss, x)

    got = mode(lambda: strategy.run(step, (per_replica(strategy, [5.0, 6.0], [], [7.0]),)))
    assert local(strategy, got) == [([5, 6, 7], g) for g in ([6, 12], [], [18])]


def test_second_derivative(pair, mode):
    def step(x):
        with tf.GradientTape() as outer:
            outer.watch(x)
            with tf.GradientTape() as inner:
                inner.watch(x)
                y = total(x) ** 2
            first = inner.gradient(y, x)
        return outer.gradient(first, x)

    assert local(pair, mode(lambda: pair.run(step, (per_replica(pair, 1.0, 2.0),)))) == [8, 8]


@pytest.mark.sampled(gpus=1)
def test_gradient_of_a_whole_traced_step(pair):
    @tf.function
    def step(x):
        return pair.reduce("SUM", pair.run(lambda: total(x * x)), None)

    x = tf.constant(3.0)
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = step(x)
    assert float(tape.gradient(y, x)) == 24


@pytest.mark.parametrize("nested", [False, True])
def test_sparse_stays_sparse_and_any_dtype_is_gathered(pair, mode, nested):
    def collect():
        slices = tf.IndexedSlices(tf.fill([1, 2], 4.0), replica_id()[None], tf.constant([3, 2]))
        mean = replica().all_reduce("MEAN", slices)
        assert isinstance(mean, tf.IndexedSlices)
        words = tf.strings.as_string(replica_id())[None]
        return tf.convert_to_tensor(mean), replica().all_gather((words, words == "1"), 0)

    got = mode(lambda: pair.run(lambda: tf.function(collect)() if nested else collect()))
    assert local(pair, got) == [([[2, 2], [2, 2], [0, 0]], ([b"0", b"1"], [False, True]))] * 2


def test_nested_function_retraced_on_one_replica_only(pair):
    count = tf.function(lambda x: total(tf.size(x)))
    for sizes in ((2, 2), (2, 1), (2, 2)):
        batch = per_replica(pair, *(np.ones(n) for n in sizes))
        assert local(pair, pair.run(lambda x: count(x), (batch,))) == [sum(sizes)] * 2


def test_nested_collective_in_a_loop_around_run(pair):
    nested = tf.function(total)

    @tf.function
    def steps():
        result = 0
        for i in tf.range(3):
            result += pair.reduce("SUM", pair.run(lambda i: nested(i), (i,)), None)
        return result

    assert int(steps()) == 12


def test_shared_state_around_a_nested_collective_does_not_deadlock():
    strategy = central(3)
    counter = tf.Variable(0)
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer([1, 3], [1, 30]), -1)

    @tf.function
    def nested(x):
        counter.assign_add(1)
        return total(x)

    def step():
        tf.debugging.Assert(tf.random.uniform([]) < 2, [0])
        return table.lookup(nested(table.lookup(tf.constant(1))))

    @tf.function
    def whole():
        counter.assign(10)
        return strategy.run(step), counter + 0

    looked_up, count = whole()
    assert (local(strategy, looked_up), int(count)) == ([30] * 3, 13)


@pytest.mark.parametrize("skipper", [0, 1])
def test_skipped_nested_collective_is_an_error_and_leaves_nothing_behind(pair, mode, skipper):
    @tf.function
    def nested(x):
        return total(x) if x > 0 else x

    step = lambda x: pair.run(lambda x: nested(x), (x,))  # noqa: E731
    values = [100.0, 100.0]
    values[skipper] = -1.0
    for _ in range(2):
        with pytest.raises(tf.errors.InvalidArgumentError, match="same collective calls"):
            mode(step, per_replica(pair, *values))
        assert local(pair, mode(step, per_replica(pair, 1.0, 2.0))) == [3, 3]


def test_failure_beside_a_nested_collective(pair, mode):
    nested = tf.function(lambda x: total(tf.debugging.check_numerics(x, "bad input")))
    step = lambda x: pair.run(lambda x: nested(x), (x,))  # noqa: E731
    with pytest.raises(tf.errors.InvalidArgumentError, match="bad input"):
        mode(step, per_replica(pair, 100.0, np.nan))
    assert local(pair, mode(step, per_replica(pair, 1.0, 2.0))) == [3, 3]


def test_gather_errors(pair):
    with pytest.raises(ValueError, match="rank 0"):
        pair.run(lambda: replica().all_gather(1.0, 0))
    with pytest.raises(NotImplementedError, match="IndexedSlices"):
        pair.run(lambda: replica().all_gather(tf.IndexedSlices(tf.ones(1), tf.constant([0])), 0))
    with pytest.raises(ValueError, match="received None"):
        pair.run(lambda: total([None]))


def test_failed_traced_step_leaves_nothing_for_an_eager_one(pair):
    @tf.function
    def uneven():
        for _ in tf.range(replica_id() + 1):
            total(100.0)

    with pytest.raises(tf.errors.InvalidArgumentError, match="same collective calls"):
        tf.function(lambda: pair.run(uneven))()
    nested = tf.function(lambda: total(1.0))
    assert local(pair, pair.run(lambda: nested())) == [2, 2]


@pytest.mark.parametrize("place", ["top", "function"])
def test_ragged_and_sparse_tensors(pair, mode, place):
    def step():
        rows = tf.ragged.constant([[1.0] * (rank() + 1)] * (rank() + 1))
        sparse = tf.SparseTensor([[0, rank()]], [2.0], [1, 2])

        def combined(values):
            rows, sparse = values
            gathered = replica().all_gather([rows, sparse], 0)
            mean = replica().all_reduce("MEAN", sparse)
            return gathered[0].to_tensor(), *map(tf.sparse.to_dense, (gathered[1], mean))

        return PLACES[place](combined, (rows, sparse))

    expected = ([[1, 0], [1, 1], [1, 1]], [[2, 0], [0, 2]], [[1, 1]])
    assert local(pair, mode(lambda: pair.run(step))) == [expected] * 2


def test_gradient_after_only_one_replicas_shape_has_changed(pair):
    def gradient(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            rows = replica().all_reduce("SUM", tf.reduce_sum(tf.ones_like(x)))
            mean = replica().all_reduce("SUM", tf.reduce_sum(x)) / rows
        return tape.gradient(mean, x)

    step = tf.function(lambda x: pair.run(gradient, (x,)), reduce_retracing=True)
    step(per_replica(pair, [1.0] * 3, [1.0] * 3))
    assert local(pair, step(per_replica(pair, [1.0] * 3, [1.0]))) == [[0.5] * 3, [0.5]]
