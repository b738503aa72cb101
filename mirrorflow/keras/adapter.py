"""Every change that mirrorflow makes to Keras. `docs/architecture.md` explains each."""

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
    resume,
    saved_state,
    seeds,
    server_steps,
    server_variables,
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
    server_variables,
    server_steps,
    resume,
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
    adapters.variable_listers.append(saved_state.variables_of)
    adapters.random_states["keras"] = saved_state.global_seed, saved_state.set_global_seed
