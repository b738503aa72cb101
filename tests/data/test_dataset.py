"""Distributed datasets, on every strategy."""

import tensorflow as tf

from tests.support import device_index, local, mirrored


def steps(strategy, distributed):
    return [local(strategy, step) for step in distributed]


def test_every_row_arrives_once_and_in_order(strategy):
    distributed = strategy.experimental_distribute_dataset(tf.data.Dataset.range(11).batch(5))
    for _ in range(2):
        rows = [strategy.gather(step, 0).numpy().tolist() for step in distributed]
        assert rows == [[0, 1, 2, 3, 4], [5, 6, 7, 8, 9], [10]]


def test_batches_are_split_evenly_onto_the_devices():
    strategy = mirrored(3)
    distributed = strategy.experimental_distribute_dataset(tf.data.Dataset.range(7).batch(5))
    assert steps(strategy, distributed) == [[[0, 1], [2, 3], [4]], [[5], [6], []]]
    assert [device_index(share) for share in next(iter(distributed)).values] == [0, 1, 2]
