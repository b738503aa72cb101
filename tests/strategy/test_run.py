import collections

import numpy as np
import pytest
import tensorflow as tf

import mirrorflow
from tests.support import (
    as_lists,
    device,
    device_index,
    local,
    mirrored,
    per_replica,
    rank,
    replica,
    replica_id,
)

Point = collections.namedtuple("Point", "x y")


def test_run_hands_out_parts_and_regroups(strategy, mode):
    count = strategy.num_replicas_in_sync
    values = per_replica(strategy, 1, 2, 3)
    result = mode(
        lambda v: strategy.run(
            lambda a, b: {"p": Point(a + b["k"], [replica_id()])}, (v,), {"b": {"k": v}}
        ),
        values,
    )
    assert local(strategy, result) == [{"p": Point(2 * i + 2, [i])} for i in range(count)]


def test_replicas_compute_on_their_devices():
    strategy = mirrorflow.MirroredStrategy(["CPU:2", "CPU:1"])
    assert [device_index(v) for v in strategy.run(lambda: tf.ones(2) * 2).values] == [2, 1]


def test_values_that_replicas_share_stay_unwrapped(pair):
    with pair.scope():
        variable = tf.Variable(1.0)
    marker = object()
    assert pair.run(lambda: None) is None
    assert pair.run(lambda: marker) is marker
    assert pair.run(lambda v: v, (variable,)) is variable


def test_replicas_take_turns_in_order(pair):
    log = []

    def step():
        log.append(("before", rank()))
        replica().merge_call(lambda _: log.append("merge"))
        log.append(("after", rank()))

    pair.run(step)
    assert log == [("before", 0), ("before", 1), "merge", ("after", 0), ("after", 1)]


def test_merge_call_carries_values_both_ways(strategy, mode):
    count = strategy.num_replicas_in_sync

    def merge(s, value, scale):
        return s.reduce("SUM", value, None) * scale, value

    def step():
        return replica().merge_call(merge, (replica_id() + 1,), {"scale": 10})

    total = 5 * count * (count + 1)
    assert local(strategy, mode(lambda: strategy.run(step))) == [
        (total, i + 1) for i in range(count)
    ]


def test_tf_function_given_to_run_can_merge_and_is_traced_once(pair, mode):
    traces = []

    @tf.function
    def step(x):
        traces.append(rank())
        if x > 1:
            x = -x
        return replica().merge_call(lambda s, v: s.reduce("SUM", v, None), (x,))

    for _ in range(2):
        assert local(pair, mode(lambda: pair.run(step, (per_replica(pair, 1, 5),)))) == [-4]
    assert traces == [0, 1]


def test_python_values_per_replica(pair):
    values = pair.experimental_distribute_values_from_function(
        lambda c: c.replica_id_in_sync_group + c.num_replicas_in_sync
    )
    assert local(pair, tf.function(lambda v: pair.run(tf.square, (v,)))(values)) == [4, 9]
    assert int(pair.reduce("SUM", values, None)) == 5


def test_autograph_converts_the_replica_function(pair):
    def step(x):
        while x < 10:
            x *= 2
        return x

    assert local(pair, tf.function(lambda: pair.run(step, (per_replica(pair, 1, 3),)))()) == [
        16,
        12,
    ]


@pytest.mark.needs_xla
def test_compiled_function_is_compiled_per_replica(pair, mode):
    with pair.scope():
        weight = tf.Variable(3.0)
    compiled = []

    @tf.function(jit_compile=True)
    def step(x):
        compiled.append(tf.__internal__.get_enclosing_xla_context() is not None)
        return weight * x

    assert local(pair, mode(lambda: pair.run(step, (per_replica(pair, 1.0, 2.0),)))) == [3, 6]
    assert compiled == [True, True]


def test_compiled_function_with_a_collective_is_compiled_in_stretches(pair, mode):
    marked = []

    @tf.function(jit_compile=True)
    def step(x):
        total = replica().all_reduce("SUM", x) * 1
        marked.append(total.op.get_attr("_XlaCompile"))
        return total

    assert local(pair, mode(lambda: pair.run(step, (per_replica(pair, 1.0, 2.0),)))) == [3, 3]
    assert marked == [True, True]


def test_one_function_serves_every_replica_and_strategy(mode):
    """TensorFlow's own cache key cannot tell these calls apart."""
    inner = tf.function(lambda: replica_id() + 10 * replica().num_replicas_in_sync)
    outer = tf.function(lambda: inner())

    def step():
        with tf.device("CPU:0"):
            return outer()

    for count in (2, 3):
        s = mirrored(count)
        assert local(s, mode(lambda s=s: s.run(step))) == [10 * count + i for i in range(count)]


def test_variables_made_in_run_are_shared(pair, mode):
    made = {}

    def step():
        if rank() not in made:
            made[rank()] = tf.Variable(tf.random.normal([3]), name="w")
        return made[rank()] + 0

    first, second = local(pair, mode(lambda: pair.run(step)))
    assert made[0] is made[1]
    assert first == second != [0, 0, 0]


def test_gradient_tape_in_each_context(strategy, mode):
    with strategy.scope():
        weight = tf.Variable(3.0)

    def gradient(x):
        with tf.GradientTape() as tape:
            loss = x * weight * weight
        return tape.gradient(loss, weight)

    result = mode(lambda: strategy.run(gradient, (per_replica(strategy, 1.0, 2.0, 3.0),)))
    assert local(strategy, result) == [6, 12, 18][: strategy.num_replicas_in_sync]
    assert float(mode(gradient, 1.0)) == 6
    with strategy.scope():
        assert float(mode(gradient, 1.0)) == 6


@pytest.mark.parametrize("axis", [None, 0, -1, (0, 1)])
@pytest.mark.parametrize("op", ["SUM", "mean"])
def test_reduce(strategy, mode, op, axis):
    count = strategy.num_replicas_in_sync
    rows = [2, 0, 3] if axis in (0, (0, 1)) else [2, 2, 2]
    parts = [np.arange(2.0 * n).reshape(n, 2) + i for i, n in enumerate(rows[:count])]
    value = {"a": [per_replica(strategy, *parts)]}
    got = mode(lambda v: strategy.reduce(op, v, axis), value)["a"][0]
    axes = (0,) if axis is None else (0, *(np.atleast_1d(axis) % 2 + 1))
    whole = np.concatenate(parts)[None] if axis in (0, (0, 1)) else np.stack(parts)
    np.testing.assert_allclose(got, getattr(np, op.lower())(whole, axes))


def test_reduce_errors(pair):
    uneven = per_replica(pair, [1.0], [1.0, 2.0])
    with pytest.raises(ValueError, match=r"same dtype and shape.*axis=0"):
        pair.reduce("SUM", uneven, None)
    with pytest.raises(ValueError, match="rank 1, received"):
        pair.reduce("SUM", uneven, 1)
    with pytest.raises(ValueError, match="SUM, MEAN"):
        pair.reduce("max", uneven, 0)
    with pytest.raises(ValueError, match="reduced already"):
        pair.reduce("SUM", tf.constant(1.0), None)
    assert float(pair.reduce("MEAN", tf.constant(2.0), None)) == 2
    with pytest.raises(ValueError, match=r"strategy\.reduce"):
        tf.square(uneven)


def test_gather(strategy, mode):
    parts = [[[1, 2]], [[3]], [[4, 5, 6]]][: strategy.num_replicas_in_sync]
    got = mode(lambda v: strategy.gather({"a": v}, axis=1), per_replica(strategy, *parts))
    assert as_lists(got) == {"a": np.concatenate(parts, 1).tolist()}


def test_reduce_to_and_batch_reduce_to(pair, mode):
    value = per_replica(pair, 1.0, 3.0)
    with pair.scope():
        variable = tf.Variable(0.0)

    def reduce():
        everywhere = pair.extended.reduce_to("SUM", value, variable)
        one, both = pair.extended.batch_reduce_to("MEAN", [(value, "CPU:3"), (value, value)])
        assert [device_index(v) for v in (*everywhere.values, one, *both.values)] == [0, 1, 3, 0, 1]
        return everywhere.values, one, both * 2

    assert as_lists(mode(reduce)) == ((4, 4), 2, 4)


def test_update_and_colocation(strategy, mode):
    with strategy.scope():
        variable = tf.Variable(1.0)
        with strategy.extended.colocate_vars_with(variable):
            slot = tf.Variable(10.0)

    def change(component, delta):
        slot.assign_add(delta)
        return component.assign_add(slot)

    def step():
        return replica().merge_call(lambda s: s.extended.update(variable, change, (1.0,)))

    assert set(local(strategy, mode(lambda: strategy.run(step)))) == {12}
    mode(lambda: strategy.run(lambda: strategy.extended.update(variable, change, (1.0,))))
    ungrouped = mode(lambda: strategy.extended.update(variable, change, (1.0,), group=False))
    assert set(as_lists(ungrouped)) == set(local(strategy, variable)) == {37}
    assert set(local(strategy, slot)) == {13}
    assert float(strategy.extended.read_var(variable)) == 37


def test_colocation_needs_a_variable_of_the_strategy(pair):
    stranger = tf.Variable(1.0)
    with pytest.raises(RuntimeError, match=r"with strategy\.scope"):
        pair.extended.colocate_vars_with(stranger)
    with pair.scope(), pytest.raises(ValueError, match="created in the scope"):
        pair.extended.colocate_vars_with(stranger)


def test_older_spellings(strategy):
    count = strategy.num_replicas_in_sync
    ids = list(range(count))
    assert as_lists(list(strategy.unwrap(strategy.experimental_run_v2(replica_id)))) == ids
    assert local(strategy, strategy.extended.call_for_each_replica(replica_id)) == ids
    dataset = strategy.extended.experimental_make_numpy_dataset(np.arange(count)).batch(count)
    result = strategy.experimental_run(tf.reduce_sum, strategy.make_dataset_iterator(dataset))
    assert local(strategy, result) == ids
    assert strategy.group(result) is None
    with strategy.scope():
        variable = tf.Variable(0)
        where = strategy.extended.non_slot_devices([variable])
        strategy.extended.update_non_slot(where, lambda: variable.assign_add(1))
        copies = strategy.extended.broadcast_to(tf.constant(7), variable)
    assert set(local(strategy, variable)) == {1}
    assert set(local(strategy, copies)) == {7}


def test_run_steps_on_iterator(pair):
    def step(context, batch):
        total = pair.run(tf.reduce_sum, (batch,))
        context.set_last_step_output("sum", total, "SUM")
        return {"total": total}

    @tf.function
    def steps(iterator):
        start = {"sum": tf.constant(0, tf.int64)}
        done = pair.extended.experimental_run_steps_on_iterator(step, iterator, 2, start)
        return done.last_step_outputs

    iterator = pair.make_dataset_iterator(tf.data.Dataset.range(12).batch(4))
    assert as_lists(steps(iterator)) == {"sum": 22}


def test_args_must_be_a_sequence(pair):
    with pytest.raises(ValueError, match=r"args=\(x,\)"):
        pair.run(print, tf.ones(2))


def test_tf_function_without_parameters_can_merge(pair, mode):
    step = tf.function(lambda: replica().merge_call(lambda s: s.num_replicas_in_sync))
    assert local(pair, mode(lambda: pair.run(step))) == [2]


def test_decorated_function_is_converted_after_an_eager_run(pair):
    def plain(x):
        if x < 0:
            x = -x
        return x

    def absolute(x):
        return absolute.__wrapped__(x)

    tf.__internal__.decorator.make_decorator(plain, absolute)
    values = per_replica(pair, -1.0, 2.0)
    assert local(pair, pair.run(absolute, (values,))) == [1, 2]
    assert local(pair, tf.function(lambda v: pair.run(absolute, (v,)))(values)) == [1, 2]


def test_one_device_hands_over_the_callers_containers():
    strategy = mirrorflow.OneDeviceStrategy(device(1))
    log, unordered = [], {1: "a", "b": 2}
    strategy.run(lambda log, table: log.append(table), (log,), {"table": unordered})
    assert log[0] is unordered


def test_each_of_several_replicas_may_edit_its_arguments(pair):
    batch = {"label": per_replica(pair, 1, 2)}
    assert local(pair, pair.run(lambda batch: batch.pop("label"), (batch,))) == [1, 2]


def test_reduce_ragged_and_sparse_rows(pair, mode):
    def parts(*values):
        return pair.experimental_distribute_values_from_function(
            lambda context: values[context.replica_id_in_sync_group]
        )

    ragged = parts(tf.ragged.constant([[1.0], [2.0, 3.0]]), tf.ragged.constant([[4.0, 5.0]]))
    sparse = parts(*map(tf.sparse.from_dense, ([[0.0, 3.0]], [[6.0, 0.0], [0.0, 0.0]])))
    assert as_lists(mode(lambda v: pair.reduce("SUM", v, np.array([0, 1])), ragged)) == 15
    assert as_lists(mode(lambda v: pair.reduce("MEAN", v, (0, 1)), ragged)) == 3
    assert as_lists(mode(lambda v: pair.reduce("MEAN", v, 0), sparse)) == [2, 1]


def test_mean_of_many_half_precision_rows(strategy, mode):
    rows = strategy.run(lambda: tf.fill([70_000], tf.constant(1.5, tf.float16)))
    mean = mode(lambda v: strategy.reduce("MEAN", v, 0), rows)
    assert (mean.dtype, float(mean)) == (tf.float16, 1.5)


def test_reduce_a_variable_along_an_axis(strategy):
    with strategy.scope():
        variable = tf.Variable([1.0, 2.0])
    assert float(strategy.reduce("SUM", variable, 0)) == 3 * strategy.num_replicas_in_sync


def test_older_input_spellings(strategy):
    def rows(context):
        return strategy.experimental_make_numpy_dataset(np.arange(6)).batch(1)

    expected = [[i] for i in range(strategy.num_replicas_in_sync)]
    dataset = strategy.experimental_distribute_datasets_from_function(rows)
    assert local(strategy, next(iter(dataset))) == expected
    assert local(strategy, strategy.make_input_fn_iterator(rows).get_next()) == expected


def test_session_configuration(pair):
    config = tf.compat.v1.ConfigProto()
    assert not mirrorflow.get_strategy().update_config_proto(config).isolate_session_state
    assert pair.update_config_proto(config).isolate_session_state
    assert not config.isolate_session_state
    pair.configure(config)
    assert config.isolate_session_state
    with pytest.raises(ValueError, match="no `cluster_spec`"):
        pair.configure(cluster_spec={"worker": []})


def test_describes_itself(pair):
    devices = pair.extended.worker_devices
    with pair.scope():
        variable = tf.Variable(1.0)
        with pair.colocate_vars_with(variable):
            assert tuple(part.device for part in tf.Variable(1.0).values) == devices
    assert pair.cluster_resolver is None
    assert pair.extended.experimental_enable_get_next_as_optional
    assert pair.extended.worker_devices_by_replica == [[device] for device in devices]
    assert pair.extended.value_container(variable.values[1]) is variable
    assert pair.unwrap(pair.run(lambda: replica().devices[0])) == devices


def test_step_outputs_set_in_replicas(pair):
    def step(context, batch):
        def on_replica(rows):
            context.set_non_tensor_output("rank", rank())
            context.set_last_step_output("sum", tf.reduce_sum(rows), "SUM")

        pair.run(on_replica, (batch,))

    iterator = pair.make_dataset_iterator(tf.data.Dataset.range(8).batch(4))
    start = {"sum": tf.constant(0, tf.int64)}
    done = pair.extended.experimental_run_steps_on_iterator(step, iterator, 2, start)
    assert as_lists(done.last_step_outputs) == {"sum": 22}
    assert done.non_tensor_outputs == {"rank": (0, 1)}
