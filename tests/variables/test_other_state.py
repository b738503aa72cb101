"""Random generators, lookup tables and summaries."""

import numpy as np
import pytest
import tensorflow as tf

from tests.support import as_lists, central, devices, local, mirrored, replica_id


def generator(strategy, seed=5, algorithm="philox"):
    with strategy.scope():
        return tf.random.Generator.from_seed(seed, algorithm)


def draw(strategy, rng, mode=lambda fn: fn()):
    return local(strategy, mode(lambda: strategy.run(lambda: rng.uniform_full_int([3]))))


@pytest.mark.sampled(1)
@pytest.mark.parametrize("strategy_of", [mirrored, central])
def test_streams_are_independent_and_equal_to_tf_distributes(strategy_of, mode):
    def draws(strategy):
        rng = generator(strategy)
        return [draw(strategy, rng, mode) for _ in range(3)]

    ours = draws(strategy_of(3))
    assert len(np.unique(np.array(ours, "uint64"))) == 27
    assert ours == draws(tf.distribute.MirroredStrategy(devices(3)))


@pytest.mark.sampled(6)
@pytest.mark.parametrize("in_replica", [False, True])
def test_skipping_equals_drawing(strategy, in_replica, mode):
    drawn, skipped = generator(strategy), generator(strategy)

    def act(action):
        if in_replica:
            mode(lambda: strategy.run(action))
        else:
            with strategy.scope():
                mode(action)

    act(lambda: drawn.normal([7]))
    act(lambda: skipped.skip(7))
    assert local(strategy, skipped.state) == local(strategy, drawn.state)
    assert len(set(map(tuple, local(strategy, drawn.state)))) == 1
    assert as_lists(drawn.state) != as_lists(generator(strategy).state)
    assert draw(strategy, skipped) == draw(strategy, drawn)


def test_generator_survives_a_checkpoint_onto_more_replicas(pair, tmp_path):
    rng, wider = generator(pair), mirrored(3)
    draw(pair, rng)
    path = tf.train.Checkpoint(rng=rng).write(tmp_path / "ckpt")
    restored = generator(wider, seed=0)
    tf.train.Checkpoint(rng=restored).read(path).assert_consumed()
    assert draw(wider, restored)[:2] == draw(pair, rng)


def test_generator_survives_a_saved_model(strategy, tmp_path):
    module = tf.Module()
    module.rng = generator(strategy)
    module.draw = tf.function(lambda: module.rng.uniform_full_int([3]), [])
    draw(strategy, module.rng)
    tf.saved_model.save(module, tmp_path)
    loaded = tf.saved_model.load(tmp_path)
    assert [as_lists(loaded.draw()) for _ in "12"] == [as_lists(module.draw()) for _ in "12"]


@pytest.mark.sampled(1)
def test_tables_work_and_share_nothing_by_name(strategy, mode, tmp_path):
    def table(value):
        pairs = tf.lookup.KeyValueTensorInitializer(["a"], [value])
        return tf.lookup.StaticHashTable(pairs, -1, name="same")

    module = tf.Module()
    with strategy.scope():
        module.tables = [table(1), table(2)]
        module.tables += [
            tf.lookup.experimental.MutableHashTable(tf.string, tf.int32, -1, name="same")
            for _ in "12"
        ]
    module.tables[2].insert("a", 3)
    module.look = tf.function(lambda: [t.lookup(tf.constant("a")) for t in module.tables], [])
    want = [[1, 2, 3, -1]] * strategy.num_replicas_in_sync
    assert local(strategy, mode(lambda: strategy.run(module.look))) == want
    tf.saved_model.save(module, tmp_path)
    with strategy.scope():
        loaded = tf.saved_model.load(tmp_path)
    assert local(strategy, mode(lambda: strategy.run(loaded.look))) == want


@pytest.mark.sampled(6)
@pytest.mark.parametrize("nested", [False, True])
def test_only_replica_0_writes_summaries(strategy, mode, nested, tmp_path):
    writer = tf.summary.create_file_writer(str(tmp_path))
    log = lambda: tf.summary.write("id", replica_id() + 10, step=1)  # noqa: E731
    inner = tf.function(log) if nested else log
    with writer.as_default():
        mode(lambda: strategy.run(lambda: inner()))
        tf.summary.write("after", 0, step=2)
    writer.close()
    events = tf.compat.v1.train.summary_iterator(str(next(tmp_path.iterdir())))
    values = [int(tf.make_ndarray(v.tensor)) for event in events for v in event.summary.value]
    assert values == [10, 0]
