"""Leaves the callbacks that write files to the chief."""

from collections.abc import Callable
from typing import Any

import keras

from mirrorflow._tf.strategies import strategy_of, workers_of
from mirrorflow.keras import optimizer_state, releases
from mirrorflow.keras.fit import relay
from mirrorflow.keras.hooks import Hook
from mirrorflow.variables.broadcast import broadcast_variables

RESTORERS = (
    keras.callbacks.BackupAndRestore,
    *releases.if_present(keras.callbacks, "OrbaxCheckpoint"),
)
_WRITERS = (
    *RESTORERS,
    keras.callbacks.CSVLogger,
    keras.callbacks.ModelCheckpoint,
    keras.callbacks.ProgbarLogger,
    keras.callbacks.RemoteMonitor,
    keras.callbacks.TensorBoard,
)


def _workers(model: Any) -> Any:
    return workers_of(getattr(model, "distribute_strategy", None))


def chief_only(
    kinds: tuple[type, ...], stand_in: Callable[[Any], Any] = lambda writer: None
) -> Callable[..., None]:
    """`stand_in` may give a callback that the other workers run in place of a writer."""

    def set_model(original: Callable[..., Any], self: Any, model: Any) -> None:
        workers = _workers(model)
        if workers is None or relay.is_attached(self):
            original(self, model)
            return
        writers = [one for one in self.callbacks if isinstance(one, kinds)]
        relay.attach(self, workers, writers)
        if workers.rank:
            running = [stand_in(one) if isinstance(one, kinds) else one for one in self.callbacks]
            self.callbacks = [one for one in running if one is not None]
        original(self, model)

    return set_model


def refuse_weights_of_workers(model: Any) -> None:
    """For a model without their strategy, with which each worker would train its own copies."""
    # `tf_keras` refuses to list the weights of a model that is not built.
    built = [model] if model.built else [one for one in model._flatten_layers() if one.built]
    for weight in (weight for layer in built for weight in layer.trainable_weights):
        if workers_of(strategy_of(optimizer_state.storage_of(weight))) is not None:
            raise optimizer_state.made_outside(weight)


def begin_training(callbacks: Any, start: Callable[[], None]) -> None:
    """What the chief restores goes to all, so they need no shared disk."""
    model, workers = callbacks.model, _workers(callbacks.model)
    if workers is None:
        start()
        return
    restores = any(isinstance(callback, RESTORERS) for callback in callbacks.callbacks)
    restores = workers.share("the start of `fit`", restores)[0] and model.built
    if restores and model.optimizer is not None and not model.optimizer.built:
        with model.distribute_strategy.scope():
            model.optimizer.build(model.trainable_variables)
    start()
    if restores:  # Sharded state, which the chief's restore writes, is served on the way.
        broadcast_variables([model.variables, getattr(model.optimizer, "variables", [])])
        model._initial_epoch = workers.share("the start of `fit`", model._initial_epoch)[0]


HOOKS = (Hook("callbacks.callback_list", "CallbackList.set_model", chief_only(_WRITERS)),)
