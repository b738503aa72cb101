"""Sends a Keras model to another process, with the user's own classes and functions.

Keras's pickle holds only their names, and cannot be opened unless they are registered.
"""

import inspect
import os
import shutil
import sys
import tempfile
import uuid
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from mirrorflow.errors import MirrorflowError

_LIBRARIES = ("keras", "tensorflow", "mirrorflow")


def is_model(value: Any) -> bool:
    """A model that has its own way to be pickled keeps that."""
    kind = getattr(sys.modules.get("keras"), "Model", None)
    return bool(
        kind and issubclass(type(value), kind) and type(value).__reduce__ is kind.__reduce__
    )


def reduced(model: Any, folder: Path, can_pickle: Callable[[Any], bool], rescues: bool) -> Any:
    """With `rescues`, a model that Keras cannot make again arrives as the path of its weights."""
    import keras

    path = folder / f"{uuid.uuid4().hex}.keras"
    try:
        keras.saving.save_model(model, path)
    except Exception as error:
        if not rescues or isinstance(error, OSError | MirrorflowError):
            raise
        model.built = True  # Or Keras refuses one that trains only its parts, as a GAN does.
        model.save_weights(weights := path.with_suffix(".weights.h5"))
        return _rescued, (weights, str(error))
    own = filter(can_pickle, _own_definitions(model))
    return _loaded, (path, {keras.saving.get_registered_name(one): one for one in own}, rescues)


def registered(definitions: Sequence[Any]) -> dict[str, Any]:
    """The entries of Keras's registry that no import would make in another process."""
    if (keras := sys.modules.get("keras")) is None:
        return {}
    sent = {*map(id, definitions)}
    return {
        key: one
        for key, one in keras.saving.get_custom_objects().items()
        if id(one) in sent or getattr(one, "__module__", None) == "__main__"
    }


def register(entries: dict[str, Any]) -> None:
    for key, one in entries.items():
        import keras

        if ">" in key:  # As the decorator made it, which also sets the name that a save writes.
            keras.saving.register_keras_serializable(*key.split(">", 1))(one)
        keras.saving.get_custom_objects()[key] = one


def _own_definitions(model: Any) -> Iterator[Any]:
    """Of its layers, losses, metrics, activations and so on, at any depth."""
    seen, waiting = set(), [model]
    while waiting:
        if id(value := waiting.pop()) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, dict | list | tuple | set):
            waiting += value.values() if isinstance(value, dict) else value
        elif inspect.isfunction(value) or inspect.isclass(value):
            if str(value.__module__).partition(".")[0] not in _LIBRARIES:
                yield value
        elif any(str(base.__module__).startswith("keras.") for base in type(value).__mro__):
            waiting += [type(value), *getattr(value, "__dict__", {}).values()]


def _loaded(path: Path, definitions: dict[str, Any], rescues: bool) -> Any:
    import keras

    try:
        # It comes from the user's own program, as the pickle around it does.
        return keras.saving.load_model(path, definitions, safe_mode=False)
    except Exception as error:
        if not rescues:
            raise
        return _rescued(path, str(error))


def _rescued(path: Path, reason: str) -> Path:
    """Hours of training must not be lost to a missing `get_config`."""
    descriptor, kept = tempfile.mkstemp("".join(path.suffixes), "mirrorflow-model-")
    os.close(descriptor)
    shutil.move(path, kept)
    warnings.warn(
        f"Expected a model that Keras can save and load, so the result holds the path {kept} in "
        "its place. Build the model here (if it has no `call`, set `model.built = True`), and "
        f"give that path to `load_weights`. Keras said: {reason.strip()}",
        stacklevel=1,
    )
    return Path(kept)
