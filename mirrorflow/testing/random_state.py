"""Puts back the global state that building and running a model draws on."""

import contextlib
import copy
import random
from collections.abc import Iterator

import numpy as np
from keras.src.backend.common import global_state

from mirrorflow._tf.seeds import global_seed_preserved


@contextlib.contextmanager
def preserved() -> Iterator[None]:
    """Two blocks in a row see the same seeds, and give layers and metrics the same names."""
    with global_seed_preserved(), contextlib.ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state(legacy=False))
        for name in ("global_random_seed", "global_seed_generator", "object_name_uids"):
            value = global_state.get_global_attribute(name)
            undo.callback(global_state.set_global_attribute, name, value)
            # Keras makes another generator when it needs one, so the user's does not advance.
            stand_in = None if name == "global_seed_generator" else copy.copy(value)
            global_state.set_global_attribute(name, stand_in)
        yield
