"""Wherever `tf.distribute` gives a value, we give the same one."""

import numpy as np
import pytest
import tensorflow as tf

import mirrorflow
from tests.support import central, devices, local, mirrored
from tests.variables.support import (
    ASSIGNMENTS,
    CONTEXTS,
    ON_READ,
    ON_WRITE,
    SCATTERS,
    Aggregation,
    make,
    write,
)

WHOLE, PER_REPLICA = 0, 1
START = [2.0, 4.0, 8.0]
DENSE = [([1.0, 3.0, 16.0], None), ([5.0, 1.0, 2.0], None)]
SPARSE = [([1.0, 16.0], [0, 2]), ([6.0], [1])]


@pytest.fixture(scope="module", params=["mirrored", "central"])
def rivals(request):
    if request.param == "mirrored":
        return mirrored(2), tf.distribute.MirroredStrategy(
            devices(2), tf.distribute.ReductionToOneDevice()
        )
    return central(2), tf.distribute.experimental.CentralStorageStrategy(devices(2))


def outcome(strategy, synchronization, aggregation, method, context, traced):
    """What a write leaves: as read by all, and as read by each replica."""
    variable = make(strategy, START, synchronization, aggregation, trainable=False)
    write(strategy, variable, method, context, SPARSE if method in SCATTERS else DENSE, traced)
    unreadable = synchronization == ON_READ and aggregation == Aggregation.NONE
    whole = None if unreadable else variable.numpy()
    return whole, local(strategy, strategy.run(lambda: tf.identity(variable)))


@pytest.mark.sampled(8)
@pytest.mark.parametrize("traced", [False, True], ids=["eager", "traced"])
@pytest.mark.parametrize("context", CONTEXTS)
@pytest.mark.parametrize("aggregation", Aggregation, ids=lambda a: a.name)
@pytest.mark.parametrize("synchronization", [ON_WRITE, ON_READ], ids=lambda s: s.name)
def test_write(rivals, synchronization, aggregation, context, traced):
    ours, theirs = rivals
    refused = set()
    for method in ASSIGNMENTS + SCATTERS:
        case = synchronization, aggregation, method, context, traced
        try:
            want = outcome(theirs, *case)
        except (NotImplementedError, ValueError, TypeError, AttributeError):
            want = None
        try:
            got = outcome(ours, *case)
        except ValueError:
            refused.add(method)
            assert want is None, method
            continue
        if want is not None:
            for part in comparable_parts(ours, *case[:-1]):
                np.testing.assert_array_equal(got[part], want[part], err_msg=method)
    shared_write = is_central(ours) and (synchronization, context) == (ON_WRITE, "replica")
    ambiguous = shared_write and aggregation == Aggregation.NONE
    assert refused == (set(ASSIGNMENTS) if ambiguous else set())


def is_central(strategy):
    return isinstance(strategy, mirrorflow.experimental.CentralStorageStrategy)


def comparable_parts(strategy, synchronization, aggregation, method, context):
    """tf.distribute's central storage ignores ON_READ, and the aggregation of a scatter.

    `test_against_numpy.py` covers those cases.
    """
    if not is_central(strategy):
        return [WHOLE, PER_REPLICA]
    scatter_in_replica = method in SCATTERS and context == "replica"
    if synchronization == ON_READ:
        return [] if scatter_in_replica or context == "update" else [WHOLE]
    if scatter_in_replica and aggregation in (Aggregation.MEAN, Aggregation.ONLY_FIRST_REPLICA):
        return []
    return [WHOLE, PER_REPLICA]


def test_a_tensor_that_replicas_share_counts_once_for_each(rivals):
    """As the manual's list of differences says."""
    shared = tf.constant([3.0])

    def results(strategy):
        def step():
            replica = tf.distribute.get_replica_context()
            return replica.all_reduce("SUM", shared), replica.all_gather(shared, 0)

        return [
            one.numpy().tolist()
            for one in strategy.experimental_local_results(strategy.run(step))[0]
        ]

    assert [*map(results, rivals)] == [[[6], [3, 3]], [[3], [3]]]
