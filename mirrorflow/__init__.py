"""An independent implementation of the `tf.distribute` API."""

import importlib.util
import os
import sys
from typing import TYPE_CHECKING, Any

from mirrorflow.cluster.mpi import library as _mpi_library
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
    "versions",
)


def _adapt(adapter: str, package: str) -> None:
    features = importlib.import_module("mirrorflow.keras.features")
    features.load(f"mirrorflow.keras.{adapter}", package)


def _uses_tf_keras() -> bool:
    """`tf.keras` is imported when it is first used, which may be inside a scope."""
    is_default = os.environ.get("TF_USE_LEGACY_KERAS") in ("true", "True", "1")
    return "tf_keras" in sys.modules or (is_default and bool(importlib.util.find_spec("tf_keras")))


_mpi_library.prefer_launchers()  # Now, since the program may import mpi4py itself.
_adapters.register(lambda: importlib.import_module("mirrorflow.keras.servers.tapes").install())
_adapters.register(lambda: _adapt("adapter", "keras"))
_adapters.register(lambda: _adapt("fit.legacy", "tf_keras"), _uses_tf_keras)
