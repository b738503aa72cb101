"""An independent implementation of the `tf.distribute` API."""

import importlib
from typing import TYPE_CHECKING, Any

from mirrorflow.core import adapters as _adapters

__version__ = "0.1.0"

if TYPE_CHECKING:
    from mirrorflow._api import *  # noqa: F403
else:
    # The launcher needs no TensorFlow, whose import takes seconds and prints.
    def __getattr__(name: str) -> Any:
        if name in _SUBMODULES:
            return importlib.import_module(f"mirrorflow.{name}")
        if name == "__all__" or not name.startswith("_"):
            api = importlib.import_module("mirrorflow._api")
            if name == "__all__" or name in api.__all__:
                return globals().setdefault(name, getattr(api, name))
        raise AttributeError(f"module 'mirrorflow' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__getattr__("__all__")})


_SUBMODULES = (
    "checkpoint",
    "cluster_resolver",
    "coordinator",
    "data",
    "errors",
    "experimental",
    "keras",
    "testing",
    "v1",
)

_adapters.register(lambda: importlib.import_module("mirrorflow.keras.adapter").install())
