"""Questions about the objects that a checkpoint holds."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf

from mirrorflow._tf import checkpoints
from mirrorflow._tf.host_copies import Copier, is_large
from mirrorflow._tf.strategies import StrategyBase, stored_in, strategy_of, workers_of
from mirrorflow.checkpoint.storage.pieces import OwnPieces
from mirrorflow.core.protocols import Workers
from mirrorflow.errors import CheckpointError
from mirrorflow.variables.layouts import Addends, Pieces
from mirrorflow.variables.spread import SpreadPolicy, SpreadVariable

#: Starts the keys of the arrays that belong to no object.
ARRAYS = "mirrorflow/arrays/"


def _stored(root: Any) -> list[Any]:
    return [*map(stored_in, checkpoints.objects_in(root))]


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


def entries_of(root: tf.train.Checkpoint, copier: Copier | None = None) -> list[checkpoints.Entry]:
    """Variables that are sharded to save memory stay in pieces. Else a `copier` copies them."""
    if any(isinstance(one, SpreadVariable) and one.saves_memory for one in _stored(root)):
        return checkpoints.entries_of(root, lambda owner, read: _pieces_of(owner) or read())
    if copier is None or tf.config.list_logical_devices("GPU"):
        return checkpoints.entries_of(root)
    return _copied_entries(root, copier)


def _pieces_of(owner: Any) -> OwnPieces | None:
    variable = stored_in(owner)
    if not (isinstance(variable, SpreadVariable) and isinstance(variable.parts.layout, Pieces)):
        return None
    parts = variable.parts
    return OwnPieces(variable.parts.layout, dict(zip(parts.replicas, parts.read(), strict=True)))


def _copied_entries(root: tf.train.Checkpoint, copier: Copier) -> list[checkpoints.Entry]:
    """For a save that training goes on beside.

    A step would copy what it changes anyway, but more slowly. Frozen weights need no copy, and
    what comes from a GPU is one.
    """
    layers = [one for one in checkpoints.objects_in(root) if hasattr(type(one), "add_weight")]
    frozen = {id(one) for layer in layers for one in getattr(layer, "non_trainable_weights", ())}

    def take(owner: Any, read: Callable[[], Any]) -> Any:
        if (own := _pieces_of(owner)) is not None and is_large(owner):
            return copier.join([own.tensors[r] for r in own.layout.owners], own.layout.axis or 0)
        tensor = read()
        if tensor is None or id(owner) in frozen or checkpoints.is_on_server(tensor):
            return tensor
        return copier.join([tensor], 0) if is_large(tensor) else tensor

    return checkpoints.entries_of(root, take)


def optimizers_of(root: Any) -> list[Any]:
    return [one for one in checkpoints.objects_in(root) if hasattr(one, "apply_gradients")]


def optimizers_in(root: Any) -> list[str]:
    """Their classes, since some differ in nothing that they store."""
    return sorted(type(one).__name__ for one in optimizers_of(root))


def require_match(
    root: tf.train.Checkpoint,
    entries: Sequence[checkpoints.Entry],
    listing: Mapping[str, checkpoints.Stored],
    state: Mapping[str, Any],
    folder: str,
) -> None:
    """Before anything is restored. `entries` are the root's, and the rest the checkpoint's."""
    if "optimizers" in state:
        saved, present = state["optimizers"], optimizers_in(root)
    else:  # Version 1 tells only the names of their variables.
        saved = _owners_of_counters(one.name for one in listing.values())
        present = _owners_of_counters(getattr(one.owner, "path", "") for one in entries)
    if saved and present and saved != present:
        raise CheckpointError(
            f"Expected a checkpoint of the optimizer {' and '.join(present)} in {folder!r}, "
            f"received one of {' and '.join(saved)}. Use the optimizer that it had, or load the "
            "weights alone and train in another directory."
        )
    if difference := next(_differences(entries, listing), None):
        raise CheckpointError(
            f"Expected a checkpoint of this model in {folder!r}, received one with {difference}. "
            "Build the model and its optimizer as they were, or use another directory."
        )


def _owners_of_counters(paths: Iterable[str]) -> list[str]:
    matches = (re.search(r"([^/]+?)(_\d+)?/iteration$", str(path)) for path in paths)
    return sorted({match[1] for match in matches if match})


def _differences(
    entries: Sequence[checkpoints.Entry], listing: Mapping[str, checkpoints.Stored]
) -> Iterator[str]:
    found = {key: stored for key, stored in listing.items() if not key.startswith(ARRAYS)}
    for entry in {entry.key: entry for entry in entries}.values():
        name = getattr(entry.owner, "path", None) or _short(entry.key)
        stored, shape = found.pop(entry.key, None), getattr(entry.owner, "shape", None)
        if stored is None:
            yield f"no value for {name!r}"
        elif isinstance(shape, tf.TensorShape) and not shape.is_compatible_with(stored.shape):
            yield f"shape {stored.shape} for {name!r}, whose shape is {list(shape)}"
        elif stored.dtype != (dtype := entry.tensor.dtype):
            yield f"dtype {stored.dtype.name} for {name!r}, whose dtype is {dtype.name}"
    for key in sorted(found):
        yield f"a value {_short(key)!r} that nothing here takes"


def _short(key: str) -> str:
    return key.partition("/.ATTRIBUTES")[0]
