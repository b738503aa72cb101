"""Code written for replicas can be unit-tested with no set-up: `pytest examples`."""

import tensorflow as tf

import mirrorflow


def centre(x: tf.Tensor) -> tf.Tensor:
    """The code under test: subtracts the mean of the global batch."""
    replica = mirrorflow.get_replica_context()
    total, rows = replica.all_reduce("SUM", [tf.reduce_sum(x), tf.cast(tf.size(x), x.dtype)])
    return x - total / rows


def test_outside_any_scope_there_is_one_replica():
    assert centre(tf.constant([1.0, 2.0, 6.0])).numpy().tolist() == [-2, -1, 3]


def test_the_default_strategy_runs_a_whole_loop():
    strategy = mirrorflow.get_strategy()
    dataset = tf.data.Dataset.from_tensor_slices([1.0, 3.0, 10.0, 20.0]).batch(2)
    results = [
        strategy.gather(strategy.run(centre, args=(batch,)), axis=0).numpy().tolist()
        for batch in strategy.experimental_distribute_dataset(dataset)
    ]
    assert results == [[-1, 1], [-5, 5]]
