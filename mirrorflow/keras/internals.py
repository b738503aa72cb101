"""Keras's private names. Each is looked up when it is used, so its absence harms nothing else."""

import dataclasses
import functools
import importlib
import sys
from typing import Any

from mirrorflow import versions
from mirrorflow.errors import CompatibilityError
from mirrorflow.keras import releases


@dataclasses.dataclass(frozen=True)
class Internal:
    """A function, class or value, by its place in the newest release. A call goes through to it."""

    module: str
    path: str
    package: str = dataclasses.field(default="keras.src", kw_only=True)

    def __str__(self) -> str:
        return ".".join(filter(None, (self.package, self.module, self.path)))

    def locate(self) -> tuple[Any, str]:
        """The class or module that holds it, and its name there."""
        for module, path in releases.places(self.module, self.path):
            *owners, name = path.split(".")
            try:
                found = importlib.import_module(f"{self.package}.{module}".rstrip("."))
                owner = functools.reduce(getattr, owners, found)
            except (ImportError, AttributeError):
                continue
            if name in vars(owner):
                return owner, name
        raise unexpected(f"`{self}`", "no such name", self.package)

    def exists(self) -> bool:
        try:
            self.locate()
        except CompatibilityError:
            return False
        return True

    def get(self) -> Any:
        return getattr(*self._place)

    @functools.cached_property
    def _place(self) -> tuple[Any, str]:
        return self.locate()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.get()(*args, **kwargs)


def unexpected(expected: str, received: str, package: str = "keras") -> CompatibilityError:
    if package.startswith("tf_keras"):
        release = "`tf_keras`. Install the release that has TensorFlow's version number"
    else:
        version = getattr(sys.modules.get("keras"), "__version__", "of an unknown version")
        release = f"Keras {version}. Install keras{versions.specifier('Keras')}"
    return CompatibilityError(f"Expected {expected}, received {received} in {release}.")


def require_attributes(owner: Any, *names: str) -> None:
    """For those that we set on an object. If Keras no longer had one, that would do nothing."""
    for name in names:
        if not hasattr(owner, name):
            raise unexpected(f"`{type(owner).__name__}.{name}`", "no such attribute")


_ADAPTERS = "trainers.data_adapters"
ArrayDataAdapter = Internal(f"{_ADAPTERS}.array_data_adapter", "ArrayDataAdapter")
MonitorCallback = Internal("callbacks.monitor_callback", "MonitorCallback")
PyDatasetAdapter = Internal(f"{_ADAPTERS}.py_dataset_adapter", "PyDatasetAdapter")
TFDatasetAdapter = Internal(f"{_ADAPTERS}.tf_dataset_adapter", "TFDatasetAdapter")
can_convert_arrays = Internal(f"{_ADAPTERS}.array_data_adapter", "can_convert_arrays")
compute_fans = Internal("initializers.random_initializers", "compute_fans")
concat = Internal("backend.tensorflow.trainer", "concat")
convert_to_sliceable = Internal(f"{_ADAPTERS}.array_slicing", "convert_to_sliceable")
get_data_adapter = Internal(_ADAPTERS, "get_data_adapter")
global_seed_generator = Internal("random.seed_generator", "global_seed_generator")
in_stateless_scope = Internal("backend.common.stateless_scope", "in_stateless_scope")
model_supports_jit = Internal("trainers.trainer", "model_supports_jit")
#: An object whose attributes are Keras's settings for the calling thread.
thread_settings = Internal("backend.common.global_state", "GLOBAL_STATE_TRACKER")
