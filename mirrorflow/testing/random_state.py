"""Puts back the global state that building and running a model draws on."""

import contextlib
import copy
import random
from collections.abc import Iterator

import numpy as np

from mirrorflow._tf.seeds import global_seed_preserved
from mirrorflow.keras.internals import thread_settings


@contextlib.contextmanager
def preserved() -> Iterator[None]:
    """Two blocks in a row see the same seeds, and give layers and metrics the same names."""
    settings = thread_settings.get()
    with global_seed_preserved(), contextlib.ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state(legacy=False))
        for name in ("global_random_seed", "global_seed_generator", "object_name_uids"):
            value = getattr(settings, name, None)
            undo.callback(setattr, settings, name, value)
            # Keras makes another generator when it needs one, so the user's does not advance.
            stand_in = None if name == "global_seed_generator" else copy.copy(value)
            setattr(settings, name, stand_in)
        yield
