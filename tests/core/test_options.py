"""An option is honoured or refused."""

import pickle

import pytest
import tensorflow as tf

import mirrorflow
from tests.support import replica

BATCHES = tf.data.Dataset.range(4).batch(2)


@pytest.mark.parametrize("library", [mirrorflow, tf.distribute])
def test_run_takes_only_the_default_options(strategy, library):
    assert strategy.run(lambda: 1, options=library.RunOptions()) == 1
    for options in library.RunOptions(experimental_bucketizing_dynamic_shape=True), "fast":
        with pytest.raises(ValueError, match="Its fields concern TPUs"):
            strategy.run(lambda: 1, options=options)


def test_input_options_are_a_named_tuple():
    options = mirrorflow.InputOptions()._replace(experimental_per_replica_buffer_size=3)
    assert options == tf.distribute.InputOptions(experimental_per_replica_buffer_size=3)
    assert pickle.loads(pickle.dumps(options)) == options


def test_every_strategy_checks_input_options(strategy):
    per_replica = mirrorflow.InputOptions(experimental_replication_mode="PER_REPLICA")
    with pytest.raises(NotImplementedError, match="received PER_REPLICA"):
        strategy.experimental_distribute_dataset(BATCHES, per_replica)
    with pytest.raises(TypeError, match="Expected `InputOptions`"):
        strategy.distribute_datasets_from_function(lambda _: BATCHES, tf.data.Options())


def test_the_default_strategy_prefetches_if_asked():
    options = mirrorflow.InputOptions(experimental_per_replica_buffer_size=3)
    dataset = mirrorflow.get_strategy().experimental_distribute_dataset(BATCHES, options)
    assert int(dataset._buffer_size) == 3


def test_every_strategy_checks_the_options_of_a_collective(strategy):
    with pytest.raises(TypeError, match="Expected `CommunicationOptions` as `options`"):
        strategy.run(lambda: replica().all_reduce("SUM", 1.0, options="ring"))
    with pytest.raises(TypeError, match="Expected `CommunicationOptions` as `options`"):
        strategy.extended.reduce_to("MEAN", 1.0, "CPU:0", options="ring")


def test_a_shared_name_is_refused(pair):
    with pytest.raises(NotImplementedError, match="`shared_name`"):
        pair.experimental_distribute_dataset(BATCHES).make_initializable_iterator("input")
