"""Every change that mirrorflow makes to Keras. `docs/architecture.md` explains each."""

import keras

from mirrorflow.core import adapters
from mirrorflow.keras import adapted, hooks, optimizer_state
from mirrorflow.keras.fit import callbacks, compilation, inputs, on_gpus, trainer, writers
from mirrorflow.keras.in_run import layer_state, normalization, optimizers, seeds, thread_state
from mirrorflow.keras.resume import saved_state
from mirrorflow.keras.servers import metric_state, server_steps, server_variables
from mirrorflow.parameter_server.programs import metric_uses

#: The last two act only while an optimizer, or the global seed generator, is being made.
FOR_FIT = tuple(
    hook
    for part in (trainer, compilation, on_gpus, inputs, callbacks, writers, optimizer_state, seeds)
    for hook in part.HOOKS
)
_FOR_RUN = (*optimizers.HOOKS, *layer_state.HOOKS, *normalization.HOOKS)
HOOKS = (
    *FOR_FIT,
    *adapted.hooks_in("keras.src"),
    *_FOR_RUN,
    *server_variables.HOOKS,
    *server_steps.HOOKS,
    *metric_state.HOOKS,
)


def install() -> None:
    if keras.backend.backend() != "tensorflow":
        return
    hooks.attach(HOOKS)
    adapters.state_carriers += [
        thread_state.carry,
        lambda: layer_state.of_one_replica,
    ]
    adapters.resume_callbacks.append(layer_state.put_back)
    metric_uses.listers.append(metric_state.variables)
    adapters.variable_listers.append(saved_state.variables_of)
    adapters.random_states["keras"] = saved_state.global_seed, saved_state.set_global_seed
