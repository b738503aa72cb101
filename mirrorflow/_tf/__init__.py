"""The bridge: the only code that uses TensorFlow's private modules, attributes and hooks."""

import contextlib
import importlib.metadata
import warnings

import tensorflow as tf

from mirrorflow import versions
from mirrorflow.errors import CompatibilityWarning


def installed_versions() -> dict[str, str]:
    found = {"Python": versions.PYTHON, "TensorFlow": tf.__version__}
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        found["Keras"] = importlib.metadata.version("keras")
    return found


# Before any private name is imported, which may fail on another release.
if _objection := versions.objection(installed_versions()):
    warnings.warn(_objection, CompatibilityWarning, stacklevel=1)
