"""Gives `jit_compile="auto"` on several GPUs the meaning that Keras gives it on one."""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from mirrorflow.core import devices
from mirrorflow.keras.hooks import Hook, is_replicated
from mirrorflow.keras.internals import model_supports_jit
from mirrorflow.parameter_server.strategy import ParameterServerStrategy
from mirrorflow.strategy.base import team_of


@functools.cache
def has_xla(device: str) -> bool:
    """A plugin's GPU may have no compiler, and a CUDA installation may lack its parts."""
    exponential = tf.function(tf.exp, jit_compile=True, autograph=False)  # It needs libdevice.
    try:
        with tf.init_scope(), tf.device(device):
            return exponential(tf.zeros([2])).numpy().tolist() == [1, 1]  # type: ignore[no-any-return]
    except tf.errors.OpError:
        return False


def _resolve_auto(original: Callable[..., bool], self: Any) -> bool:
    """Keras turns XLA off under any strategy, since it would compile the collectives too."""
    if not is_replicated(self) or isinstance(self.distribute_strategy, ParameterServerStrategy):
        return original(self)
    team = team_of(self.distribute_strategy)
    # A stretch would hold all its sharded weights whole, and cannot reach central ones.
    is_mirrored = not (team.shards_weights or team.shares_variables)
    is_wanted = devices.type_of(team.devices[0]) == "GPU" and is_mirrored
    is_wanted = is_wanted and model_supports_jit.exists()
    return (is_wanted and model_supports_jit(self) and has_xla(team.devices[0])) or original(self)


HOOKS = (Hook("trainers.trainer", "BaseTrainer._resolve_auto_jit_compile", _resolve_auto),)
