"""When XLA compiles between a step's collectives: with `jit_compile=True`, or in a long run."""

import weakref
from collections.abc import Callable
from typing import Any

from mirrorflow.core import devices
from mirrorflow.keras import optimizer_state
from mirrorflow.keras.hooks import Hook, is_ours
from mirrorflow.parameter_server.strategy import ParameterServerStrategy
from mirrorflow.strategy.base import team_of
from mirrorflow.variables import heap

#: Compiling costs about what it saves in this many steps, since both grow with the ops.
LONG_RUN = 200


class LongRun:
    """It goes by the optimizer's count, which all workers share and a checkpoint holds.

    XLA rounds in its own way, so a resumed run must compile the same steps as an undisturbed one.
    """

    def __init__(self, model: Any) -> None:
        self._model, self._team = model, team_of(model.distribute_strategy)
        self._on_cpus = devices.type_of(self._team.devices[0]) == "CPU"
        #: Reading the count takes time, so an answer that will not change is kept for an iterator.
        self._settled: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()

    def has_begun(self, iterator: Any) -> bool:
        """Whether the next training step on this iterator is worth compiling."""
        if self._on_cpus and iterator not in self._settled:
            count = getattr(self._model.optimizer, "iterations", None)
            if count is not None and count.numpy() >= LONG_RUN:
                heap.keep_freed_memory()  # A small model may have large activations too.
                weights = self._model.trainable_weights
                self._settled[iterator] = optimizer_state.gains(self._team, weights)
        return self._settled.get(iterator, False)


def _refuses_xla(original: Callable[..., bool], model: Any) -> bool:
    """Keras would turn it off for several replicas, since it would compile the collectives too."""
    return not is_ours(model) and original(model)


def _supports_xla(original: Callable[..., bool], model: Any) -> bool:
    """If not, Keras warns and turns it off. XLA cannot reach a variable on a server."""
    return not isinstance(model.distribute_strategy, ParameterServerStrategy) and original(model)


HOOKS = (
    Hook("trainers.trainer", "_uses_multi_replica_tf_distribute", _refuses_xla),
    Hook("trainers.trainer", "model_supports_jit", _supports_xla),
)
