"""Random sequences of writes, against a NumPy model of each policy."""

import numpy as np
import pytest

from tests.support import central, local, mirrored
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

ROWS = 4
UFUNCS = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "min": np.minimum,
    "max": np.maximum,
}


def applied(array, method, values, indices):
    """The write on one plain array."""
    result, effect = array.copy(), method.partition("_")[2]
    if effect in UFUNCS:
        UFUNCS[effect].at(result, indices, values)
    else:
        result[indices] = values
    return result


def aggregated(array, method, operands, aggregation):
    """The write that results when each replica gives its own operand."""
    if aggregation == Aggregation.ONLY_FIRST_REPLICA:
        return applied(array, method, *operands[0])
    values, indices = map(np.concatenate, zip(*operands, strict=True))
    if method in ("assign", "scatter_update") and aggregation != Aggregation.NONE:
        combine = np.mean if aggregation == Aggregation.MEAN else np.sum
        values = np.array([combine(values[indices == row], 0) for row in indices])
    elif aggregation == Aggregation.MEAN and method not in ("scatter_min", "scatter_max"):
        values = values / len(operands)
    return applied(array, method, values, indices)


def whole(copies, aggregation):
    combine = {Aggregation.SUM: np.sum, Aggregation.MEAN: np.mean}.get(aggregation)
    return copies[0] if combine is None else combine(copies, 0)


def random_operands(rng, method, replicas):
    def operand():
        count = rng.integers(ROWS + 1)
        indices = rng.permutation(ROWS)[:count] if method in SCATTERS else np.arange(ROWS)
        return rng.uniform(0.5, 2, (len(indices), 2)), indices

    return [operand() for _ in range(replicas)]


@pytest.mark.sampled(6, gpus=6)
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("aggregation", Aggregation, ids=lambda a: a.name)
@pytest.mark.parametrize("kind", ["mirrored", "on_read", "central", "central_on_read"])
def test_random_writes(kind, aggregation, seed):
    rng = np.random.default_rng([seed, aggregation.value, len(kind)])
    replicas = 2 + seed
    strategy = (central if "central" in kind else mirrored)(replicas)
    on_read = "on_read" in kind
    start = rng.normal(size=(ROWS, 2))
    variable = make(strategy, start, ON_READ if on_read else ON_WRITE, aggregation, trainable=False)
    if kind == "central_on_read" and aggregation == Aggregation.SUM:
        start = start / replicas
    copies = [start] * (1 if kind == "central" else replicas)

    for _ in range(25):
        method, context = rng.choice(ASSIGNMENTS + SCATTERS), rng.choice(CONTEXTS)
        if (kind, aggregation, context) == ("central", Aggregation.NONE, "replica"):
            method = rng.choice(SCATTERS)
        operands = random_operands(rng, method, replicas)
        write(strategy, variable, method, context, operands, traced=rng.random() < 0.2)
        actual = np.array(local(strategy, variable))
        step = f"{method} in {context}"
        if context == "replica":
            if on_read or (kind, aggregation) == ("mirrored", Aggregation.NONE):
                copies = [applied(c, method, *o) for c, o in zip(copies, operands, strict=True)]
            else:
                copies = [aggregated(copy, method, operands, aggregation) for copy in copies]
        elif on_read and context != "update" and aggregation.name in ("SUM", "MEAN"):
            # Only the aggregate is specified, and not how it is spread over the copies.
            want = applied(whole(copies, aggregation), method, *operands[0])
            np.testing.assert_allclose(whole(actual, aggregation), want, 1e-9, 1e-9, err_msg=step)
            copies = list(actual)
        else:
            copies = [applied(copy, method, *operands[0]) for copy in copies]
        np.testing.assert_allclose(actual, copies, 1e-9, 1e-9, err_msg=step)
        if aggregation != Aggregation.NONE:
            want = whole(copies, aggregation) if on_read else copies[0]
            np.testing.assert_allclose(variable.numpy(), want, 1e-9, 1e-9, err_msg=step)
