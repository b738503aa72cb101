"""When XLA compiles between a step's collectives: with `jit_compile=True`, or in a long run."""

import functools
from collections.abc import Callable
from typing import Any

from mirrorflow.core import devices
from mirrorflow.keras import optimizer_state
from mirrorflow.keras.hooks import Hook, is_ours
from mirrorflow.parameter_server.strategy import ParameterServerStrategy
from mirrorflow.strategy.base import team_of

#: Compiling costs about what it saves in this many steps, since both grow with the ops.
LONG_RUN = 200


def long_run_test(model: Any) -> Callable[[], bool]:
    """It goes by the optimizer's count, which all workers share and a checkpoint holds.

    XLA rounds in its own way, so a resumed run must compile the same steps as an undisturbed one.
    """
    team = team_of(model.distribute_strategy)
    on_cpus = devices.type_of(team.devices[0]) == "CPU"
    gains = functools.cache(lambda: optimizer_state.gains(team, model.trainable_weights))

    def has_run_long() -> bool:
        count = getattr(model.optimizer, "iterations", None) if on_cpus else None
        return count is not None and int(count.numpy()) >= LONG_RUN and gains()

    return has_run_long


def _refuses_xla(original: Callable[..., bool], model: Any) -> bool:
    """Keras then warns, and turns it off. XLA cannot reach a variable on a server."""
    if not is_ours(model):
        return original(model)
    return isinstance(model.distribute_strategy, ParameterServerStrategy)


HOOKS = (Hook("trainers.trainer", "_uses_multi_replica_tf_distribute", _refuses_xla),)
