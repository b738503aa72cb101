"""Every change that mirrorflow makes to Keras. `docs/keras.md` explains each."""

import keras

from mirrorflow.core import adapters
from mirrorflow.keras import (
    callbacks,
    compilation,
    hooks,
    inputs,
    layer_state,
    losses,
    metrics,
    normalization,
    optimizers,
    seeds,
    sharding,
    tapes,
    template,
    thread_state,
    trainer,
)

_PARTS = (
    trainer,
    compilation,
    inputs,
    losses,
    tapes,
    metrics,
    optimizers,
    sharding,
    layer_state,
    normalization,
    seeds,
    template,
    callbacks,
)
HOOKS = tuple(hook for part in _PARTS for hook in part.HOOKS)


def install() -> None:
    if keras.backend.backend() != "tensorflow":
        return
    hooks.attach(HOOKS)
    adapters.state_carriers += [
        thread_state.carry,
        template.carry,
        lambda: layer_state.of_one_replica,
    ]
    adapters.resume_callbacks.append(layer_state.put_back)
