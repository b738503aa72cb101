"""A distributed variable serves wherever a `tf.Variable` does."""

import tensorflow as tf

from tests.support import device_index, local, mirrored, replica_id


def test_mirrored_copies_start_equal_on_their_devices():
    strategy = mirrored(3)
    with strategy.scope():
        variable = tf.Variable(lambda: tf.random.normal([4]))
    assert isinstance(variable, tf.Variable)
    assert local(strategy, variable) == [variable.numpy().tolist()] * 3
    assert [device_index(component) for component in variable.values] == [0, 1, 2]


def test_sync_on_read_copies_are_summed_when_read(strategy, mode):
    with strategy.scope():
        count = tf.Variable(
            0,
            synchronization=tf.VariableSynchronization.ON_READ,
            aggregation=tf.VariableAggregation.SUM,
        )
    mode(lambda: strategy.run(lambda: count.assign_add(replica_id() + 1)))
    assert int(count) == sum(range(strategy.num_replicas_in_sync + 1))
