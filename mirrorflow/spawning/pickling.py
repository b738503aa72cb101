"""Pickles a call for the workers, and their answers for the caller.

It loads TensorFlow or Keras only in a process that has them already.
"""

import contextlib
import copyreg
import importlib.machinery
import inspect
import linecache
import marshal
import os
import pickle
import sys
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

import cloudpickle

from mirrorflow.spawning import keras_models


class Call(NamedTuple):
    fn: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]


class Parcel(NamedTuple):
    value: Any
    #: The classes and functions whose code came with it, since they cannot be imported.
    definitions: list[Any]


def dump_call(call: Call, path: Path) -> list[Any]:
    """Returns the definitions that went with it."""
    with _sent_whole(sys.modules.get(getattr(call.fn, "__module__", None) or "")):
        try:
            return dump(call, path)
        except (OSError, MemoryError):
            raise
        except Exception as error:
            names = [name for name, one in _inputs(call).items() if not _can_pickle(one, path)]
            cause = f"`{names[0]}` cannot be ({error})" if names else error
            raise TypeError(
                f"Expected a function and arguments that can be pickled, but {cause}. Make "
                "strategies, models and datasets inside the function."
            ) from error


def dump(value: Any, path: Path, known: Sequence[Any] = (), *, rescues: bool = False) -> list[Any]:
    """Arrays go to the file without a copy. Returns the definitions that went with `value`.

    Args:
      known: the definitions that came from the reader, which go back by their number. A class that
        went back whole would replace the methods of the reader's own.
      rescues: as for `keras_models.reduced`.
    """
    with path.open("wb") as file:
        pickler = _Pickler(file, path, known, rescues)
        pickler.dump(value)
        registered = keras_models.registered([*known, *pickler.definitions])
        pickler.dump({key: one for key, one in registered.items() if pickler.can_pickle(one)})
        definitions = [*pickler.definitions]
        pickler.dump((definitions, pickler.sources))
    return definitions


def load(path: Path, known: Sequence[Any] = ()) -> Parcel:
    with path.open("rb") as file:
        unpickler = _Unpickler(file, known)
        value, registered, (definitions, sources) = (unpickler.load() for _ in range(3))
    keras_models.register(registered)
    for name, lines in sources.items():  # Tracebacks and AutoGraph read them there.
        linecache.cache.setdefault(name, (sum(map(len, lines)), None, lines, name))
    return Parcel(value, definitions)


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: IO[bytes], path: Path, known: Sequence[Any], rescues: bool) -> None:
        super().__init__(file)
        self._path, self._known, self._rescues = path, known, rescues
        self._numbers = {id(one): number for number, one in enumerate(known)}
        self.definitions: list[Any] = []
        #: The lines of code that is in no file, such as a notebook's cells.
        self.sources: dict[str, list[str]] = {}

    def can_pickle(self, value: Any) -> bool:
        return _can_pickle(value, self._path, self._known)

    def reducer_override(self, value: Any) -> Any:
        if id(value) in self._numbers:
            return _known_definition, (self._numbers[id(value)],)
        if (reduced := super().reducer_override(value)) is not NotImplemented:
            self.definitions.append(value)
            return reduced
        if type(value) is types.CodeType:
            name = value.co_filename
            if not os.path.exists(name) and (lines := linecache.getlines(name)):
                self.sources[name] = lines
            return marshal.loads, (marshal.dumps(value),)  # cloudpickle drops the file's name.
        if _is_plain_exception(type(value)):
            # It is made again from its message, which its constructor may word a second time.
            return *value.__reduce__()[:2], vars(value) | {"args": value.args}
        if keras_models.is_model(value):
            return keras_models.reduced(value, self._path.parent, self.can_pickle, self._rescues)
        if "tensorflow" in sys.modules:
            from mirrorflow._tf import transfer

            return transfer.reduced_function(value)
        return NotImplemented


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], known: Sequence[Any]) -> None:
        super().__init__(file)
        self._known = known

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self._known.__getitem__ if found is _known_definition else found


def _known_definition(number: int) -> Any:
    """Only its name is pickled. `_Unpickler` answers in its place."""
    raise pickle.UnpicklingError(f"Expected the caller's definition {number}, which `load` gives.")


def _is_plain_exception(kind: Any) -> bool:
    """One that has its own way to be pickled keeps that."""
    return (
        kind.__reduce__ in (BaseException.__reduce__, OSError.__reduce__)
        and kind.__reduce_ex__ is object.__reduce_ex__
        and kind not in copyreg.dispatch_table
    )


def _can_pickle(value: Any, path: Path, known: Sequence[Any] = ()) -> bool:
    try:
        with open(os.devnull, "wb") as nowhere:
            _Pickler(nowhere, path, known, False).dump(value)
    except Exception:
        return False
    return True


def _inputs(call: Call) -> dict[str, Any]:
    """By name, to tell the user which of them is at fault."""
    found = {f"args[{index}]": one for index, one in enumerate(call.args)} | dict(call.kwargs)
    with contextlib.suppress(TypeError, ValueError):  # It is no plain function.
        used = inspect.getclosurevars(call.fn)
        found |= {**used.globals, **used.nonlocals}
    return found


@contextlib.contextmanager
def _sent_whole(module: Any) -> Iterator[None]:
    """A worker could not import every test module, and would lose pytest's rewritten asserts."""
    with contextlib.ExitStack() as undo:
        if module is not None and ("@pytest_ar" in vars(module) or not _is_importable(module)):
            cloudpickle.register_pickle_by_value(module)
            undo.callback(cloudpickle.unregister_pickle_by_value, module)
        yield


def _is_importable(module: Any) -> bool:
    if module.__name__ in sys.builtin_module_names:
        return True
    package, *parts = module.__name__.split(".")
    on_path = importlib.machinery.PathFinder
    # `pip install -e` may leave a finder in place of an entry in `sys.path`.
    finders: list[Any] = [on_path, *(one for one in sys.meta_path if hasattr(one, "find_spec"))]
    spec = next(filter(None, (finder.find_spec(package, None) for finder in finders)), None)
    for part in parts:
        spec = spec and on_path.find_spec(part, [*(spec.submodule_search_locations or ())])
    return spec is not None and spec.origin == getattr(module, "__file__", None)
