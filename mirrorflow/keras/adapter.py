"""Every change that mirrorflow makes to Keras. `docs/keras.md` explains each."""

import keras

from mirrorflow.core import adapters
from mirrorflow.keras import hooks, inputs, normalization, optimizers, seeds, thread_state

HOOKS = (*inputs.HOOKS, *optimizers.HOOKS, *normalization.HOOKS, *seeds.HOOKS)


def install() -> None:
    if keras.backend.backend() != "tensorflow":
        return
    hooks.attach(HOOKS)
    adapters.state_carriers.append(thread_state.carry)
