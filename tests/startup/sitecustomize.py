"""Halves the start-up of the processes that tests start, which have this folder on their path.

They import TensorFlow and Keras as if the optional packages of those were not installed.
"""

import gc
import sys

_OPTIONAL = {"pandas", "scipy", "sklearn"}


class HideOptionalPackages:
    @staticmethod
    def find_spec(name, *_):
        if name in _OPTIONAL and any(map(_is_being_imported, ("tensorflow", "keras"))):
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)


def _is_being_imported(name):
    return name in sys.modules and getattr(sys.modules[name].__spec__, "_initializing", False)


sys.meta_path.insert(0, HideOptionalPackages)
# Imports make a million objects and next to no garbage.
gc.set_threshold(200_000)
