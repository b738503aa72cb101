"""Questions about the objects that a checkpoint holds."""

from typing import Any

import tensorflow as tf

from mirrorflow._tf import checkpoints
from mirrorflow._tf.strategies import StrategyBase, strategy_of, workers_of
from mirrorflow.core.protocols import Workers
from mirrorflow.errors import CheckpointError
from mirrorflow.variables.layouts import Addends
from mirrorflow.variables.spread import SpreadPolicy

#: Starts the keys of the arrays that belong to no object.
ARRAYS = "mirrorflow/arrays/"


def _stored(root: Any) -> list[Any]:
    """A Keras variable keeps TensorFlow's in `_value`."""
    return [getattr(one, "_value", one) for one in checkpoints.objects_in(root)]


def _strategies(root: Any) -> list[StrategyBase]:
    """That of the current scope, and then the objects' own."""
    owners = [tf.distribute.get_strategy(), *map(strategy_of, _stored(root))]
    return [*{id(one): one for one in owners if isinstance(one, StrategyBase)}.values()]


def workers_among(root: Any) -> Workers | None:
    return next(filter(None, map(workers_of, _strategies(root))), None)


def at_rest(root: tf.train.Checkpoint) -> tf.train.Checkpoint:
    """Waits for steps that a coordinator has scheduled."""
    for strategy in _strategies(root):
        strategy._finish_steps()
    return root


def is_settled(root: Any) -> bool:
    """False while replicas hold terms of a sum, which after a restore would round otherwise."""
    policies = [getattr(one, "policy", None) for one in _stored(root)]
    layouts = [policy.parts.layout for policy in policies if isinstance(policy, SpreadPolicy)]
    return all(layout.is_mirrored() for layout in layouts if isinstance(layout, Addends))


def require_match(root: tf.train.Checkpoint, prefix: str, directory: str) -> None:
    """Before anything is restored."""
    saved = tf.train.load_checkpoint(prefix).get_variable_to_shape_map()
    found = {key: shape for key, shape in saved.items() if not key.startswith(ARRAYS)}
    differences = []
    for entry in {entry.key: entry for entry in checkpoints.entries_of(root)}.values():
        name = getattr(entry.owner, "path", None) or _short(entry.key)
        shape, expected = found.pop(entry.key, None), getattr(entry.owner, "shape", None)
        if shape is None:
            differences.append(f"no value for {name!r}")
        elif isinstance(expected, tf.TensorShape) and not expected.is_compatible_with(shape):
            differences.append(f"shape {shape} for {name!r}, whose shape is {list(expected)}")
    differences += [f"a value {_short(key)!r} that nothing here takes" for key in sorted(found)]
    if differences:
        raise CheckpointError(
            f"Expected a checkpoint of this model in {directory!r}, received one with "
            f"{differences[0]}. Build the model and its optimizer as they were, or use another "
            "directory."
        )


def _short(key: str) -> str:
    return key.partition("/.ATTRIBUTES")[0]
