"""Finds mirrored variables whose copies are no longer equal."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from mirrorflow._tf.strategies import workers_of
from mirrorflow.variables.policies import OnWritePolicy


def drifted(variables: Sequence[Any], purpose: str) -> dict[int, int]:
    """For the index of each such variable, the first replica whose copy is not replica 0's.

    Eagerly, on all workers. Copies are compared bit for bit.
    """
    mirrored = {
        index: variable
        for index, variable in enumerate(variables)
        if isinstance(getattr(variable, "policy", None), OnWritePolicy)
    }
    if not mirrored:
        return {}
    own = [[*map(_fingerprint, variable.values)] for variable in mirrored.values()]
    workers = workers_of(next(iter(mirrored.values())).distribute_strategy)
    everyones = [own] if workers is None else workers.share(purpose, own)
    found = {}
    for index, *by_worker in zip(mirrored, *everyones, strict=True):
        prints = [one for of_worker in by_worker for one in of_worker]
        if others := [replica for replica, one in enumerate(prints) if one != prints[0]]:
            found[index] = others[0]
    return found


def report(named: Sequence[tuple[str, Any]], purpose: str) -> str:
    """The message for the first of the named variables that has drifted, if any has."""
    found = drifted([variable for _, variable in named], purpose)
    if not found:
        return ""
    index, replica = next(iter(found.items()))
    more = f", as do those of {len(found) - 1} more variables" if len(found) > 1 else ""
    return (
        f"Expected equal copies of variable {named[index][0]!r}, but those of replicas 0 and "
        f"{replica} differ{more}. Assign the same value on every worker, or give a variable that "
        "replicas write an `aggregation`. `mirrorflow.broadcast_variables` makes them equal again."
    )


def _fingerprint(variable: tf.Variable) -> str:
    with tf.device("/device:CPU:0"):
        flat = tf.reshape(variable.value(), [1, -1])
        return str(tf.fingerprint(flat).numpy().tobytes().hex()) if tf.size(flat) else ""


def named_variables(owner: Any) -> list[tuple[str, Any]]:
    """Of a model and its optimizer, of a module, or of a list. Each comes with its name."""
    listed = [*getattr(owner, "variables", owner)]
    listed += getattr(getattr(owner, "optimizer", None), "variables", [])
    # A Keras variable keeps TensorFlow's in `value`.
    return [(v.name, v) if isinstance(v, tf.Variable) else (v.path, v.value) for v in listed]
