"""Halves the start-up of the processes that tests start, which have this folder on their path.

They import TensorFlow and Keras as if the optional packages of those were not installed, and keep
the garbage collector away from the million objects that this makes.
"""

import gc
import sys

_OPTIONAL = {"pandas", "scipy", "sklearn"}


class QuickImports:
    @staticmethod
    def find_spec(name, *_):
        if name == "tensorflow":
            gc.disable()
        elif any(map(_is_being_imported, ("tensorflow", "keras"))):
            if name in _OPTIONAL:
                raise ModuleNotFoundError(f"No module named {name!r}", name=name)
        elif "tensorflow" in sys.modules and not gc.isenabled():
            gc.freeze()
            gc.enable()


def _is_being_imported(name):
    return name in sys.modules and getattr(sys.modules[name].__spec__, "_initializing", False)


sys.meta_path.insert(0, QuickImports)
