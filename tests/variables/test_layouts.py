"""Any shapes are shared out evenly, and their parts join to the whole again."""

import math

import numpy as np
import pytest
import tensorflow as tf

from mirrorflow.variables import layouts


def random_case(seed):
    rng = np.random.default_rng(seed)
    shapes = [tuple(map(int, rng.integers(0, 12, rng.integers(5)))) for _ in range(rng.integers(6))]
    return rng, [*shapes, (3, 3, 8, int(rng.integers(20, 60)))], int(rng.integers(2, 9))


@pytest.mark.parametrize("seed", range(25))
def test_parts_are_even_and_join_again(seed):
    rng, shapes, replicas = random_case(seed)
    load = np.zeros(replicas)
    for plan in (layouts.deal_whole, layouts.cut_evenly):
        load[:] = 0
        for shape, pieces in zip(shapes, plan(shapes, replicas), strict=True):
            whole = tf.constant(rng.normal(size=shape))
            parts = [pieces.part(whole, replica) for replica in range(replicas)]
            assert len({part.shape.rank for part in parts}) == 1
            np.testing.assert_array_equal(pieces.joined(parts), whole, strict=True)
            load += [part.shape.num_elements() for part in parts]
    assert load.max() <= 1.2 / replicas * sum(map(math.prod, shapes))


@pytest.mark.parametrize("seed", range(5))
def test_a_sparse_part_is_the_part_of_the_dense_value(seed):
    rng, shapes, replicas = random_case(seed)
    shape, pieces = shapes[-1], layouts.cut_evenly(shapes[-1:], replicas)[0]
    values = tf.constant(rng.normal(size=(4, *shape[1:])))
    slices = tf.IndexedSlices(values, tf.constant(rng.integers(3, size=4)), tf.constant(shape))
    for owner in pieces.owners:
        np.testing.assert_allclose(
            tf.convert_to_tensor(pieces.part(slices, owner)),
            pieces.part(tf.convert_to_tensor(slices), owner),
        )
