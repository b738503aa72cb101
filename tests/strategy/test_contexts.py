import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import tensorflow as tf

import mirrorflow
from tests.support import device, devices, local, mirrored, replica

DEFAULT = mirrorflow.get_strategy()
DEFAULT_REPLICA = mirrorflow.get_replica_context()


def state():
    return (
        mirrorflow.get_strategy(),
        mirrorflow.has_strategy(),
        mirrorflow.get_replica_context(),
        mirrorflow.get_cross_replica_context(),
        mirrorflow.in_cross_replica_context(),
    )


OUTSIDE = (DEFAULT, False, DEFAULT_REPLICA, None, False)


def test_default_state():
    assert state() == OUTSIDE
    assert isinstance(DEFAULT, tf.distribute.Strategy)
    assert DEFAULT.num_replicas_in_sync == DEFAULT_REPLICA.num_replicas_in_sync == 1
    assert DEFAULT_REPLICA.replica_id_in_sync_group == 0
    assert DEFAULT_REPLICA.strategy is DEFAULT


def test_default_merge_call():
    def merge(strategy, text, suffix):
        assert strategy is DEFAULT
        assert state() == (DEFAULT, False, None, DEFAULT, True)
        assert tf.distribute.in_cross_replica_context()
        assert not tf.distribute.has_strategy()
        assert strategy.run(state) == OUTSIDE
        return text + suffix

    assert DEFAULT_REPLICA.merge_call(merge, args=("a",), kwargs={"suffix": "b"}) == "ab"
    assert state() == OUTSIDE


def test_default_scope_changes_nothing_and_refuses_mixing(pair):
    def check():
        assert state() == OUTSIDE
        mixing = pytest.raises(RuntimeError, match=r"Mixing different tf\.distribute\.Strategy obj")
        with pair.scope(), mixing:
            tf.Variable(1.0)
        assert state() == OUTSIDE

    scope = DEFAULT.scope()
    with scope:
        check()
        with scope:
            check()
        check()
        assert DEFAULT.extended.variable_created_in_scope(tf.Variable(1.0))
    with pair.scope():
        assert len(tf.Variable(1.0).values) == 2


def test_default_strategy_passes_input_through():
    dataset = tf.data.Dataset.range(4).batch(2)
    assert DEFAULT.experimental_distribute_dataset(dataset) is dataset
    made = DEFAULT.distribute_datasets_from_function(
        lambda context: tf.data.Dataset.range(4).batch(context.get_per_replica_batch_size(4))
    )
    assert [DEFAULT.run(tf.square, (x,)).numpy().tolist() for x in made] == [[0, 1, 4, 9]]


def test_scope_run_and_merge_call_contexts(pair):
    def merge(strategy):
        assert state() == (pair, True, None, pair, True)

    def step():
        assert state() == (pair, True, tf.distribute.get_replica_context(), None, False)
        replica().merge_call(merge)
        return replica().devices[0]

    with pair.scope() as entered:
        assert entered is pair is tf.distribute.get_strategy()
        with pair.scope():
            assert state() == (pair, True, None, pair, True)
        assert pair.run(step).values == pair.extended.worker_devices
    assert state() == OUTSIDE


def test_contexts_are_per_thread(pair):
    with pair.scope(), ThreadPoolExecutor(1) as pool:
        assert pool.submit(state).result() == OUTSIDE
        assert pool.submit(lambda: type(tf.Variable(1.0))).result().__name__ == "ResourceVariable"


def test_strategies_run_on_several_threads_at_once():
    def job(count):
        strategy = mirrored(count)
        step = lambda: replica().all_reduce("SUM", 1)  # noqa: E731
        return [local(strategy, strategy.run(step)) for _ in range(10)]

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(job, [2, 3, 4])) == [[[n] * n] * 10 for n in (2, 3, 4)]


def test_set_strategy(pair):
    other = mirrored(3)
    mirrorflow.experimental_set_strategy(pair)
    assert len(tf.Variable(0).values) == 2
    mirrorflow.experimental_set_strategy(other)
    assert len(tf.Variable(0).values) == 3
    mirrorflow.experimental_set_strategy(None)
    assert state() == OUTSIDE
    with pair.scope(), pytest.raises(RuntimeError, match="Must not be called inside"):
        mirrorflow.experimental_set_strategy(other)


def test_scopes_of_different_strategies_do_not_nest(pair):
    with pair.scope():
        with pytest.raises(RuntimeError, match="Mixing different"), mirrored().scope():
            pass
        with pytest.raises(RuntimeError, match="Must not nest"), DEFAULT.scope():
            pass
        assert mirrorflow.get_strategy() is pair


@pytest.mark.parametrize(
    ("call", "remedy"),
    [
        (lambda s: s.reduce("SUM", 1.0, None), "all_reduce"),
        (lambda s: s.gather(tf.ones(1), 0), "all_gather"),
        (lambda s: s.run(int), "cannot be nested"),
        (lambda s: s.extended.reduce_to("SUM", 1.0, "CPU:0"), "all_reduce"),
    ],
)
def test_cross_replica_call_in_a_replica(pair, call, remedy):
    with pytest.raises(RuntimeError, match=f"Expected cross-replica context.*{remedy}"):
        pair.run(lambda: call(pair))


def test_replica_context_used_after_its_run(pair):
    stale = pair.run(replica).values[1]
    with pytest.raises(mirrorflow.errors.ContextError, match="context of replica 1"):
        stale.all_reduce("SUM", 1.0)
    with pair.scope(), pytest.raises(RuntimeError, match="cross-replica context"):
        DEFAULT_REPLICA.merge_call(print)


def test_copying_keeps_the_strategy(strategy):
    assert copy.deepcopy({"s": strategy})["s"] is strategy


def test_beside_tf_distribute(pair):
    theirs = tf.distribute.MirroredStrategy(devices(3), tf.distribute.ReductionToOneDevice())
    for strategy in (pair, theirs, pair):
        summed = strategy.run(lambda: replica().all_reduce("SUM", tf.constant(1.0)))
        count = strategy.num_replicas_in_sync
        assert local(strategy, summed) == [count] * count
    with theirs.scope():
        assert mirrorflow.get_strategy() is theirs
    with pytest.raises(ValueError, match="this strategy's 2 replicas"):
        pair.run(print, (theirs.run(lambda: tf.ones(1)),))


def test_refused_set_strategy_changes_nothing():
    strategy = mirrorflow.OneDeviceStrategy(device(1))
    mirrorflow.experimental_set_strategy(strategy)
    try:
        with pytest.raises(TypeError, match="Expected a strategy or None"):
            mirrorflow.experimental_set_strategy(mirrorflow.MirroredStrategy)
        with pytest.raises(RuntimeError, match="Must not be called inside"):
            strategy.run(mirrorflow.experimental_set_strategy, (None,))
        assert mirrorflow.get_cross_replica_context() is strategy
    finally:
        mirrorflow.experimental_set_strategy(None)
