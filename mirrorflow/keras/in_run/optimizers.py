"""In `strategy.run`: sums the gradients first, so that an optimizer acts as on one device."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from mirrorflow._tf import graphs
from mirrorflow.collectives import combine
from mirrorflow.collectives.local.all_reduce import BalancedAllReduce
from mirrorflow.core import context
from mirrorflow.core.protocols import Peers
from mirrorflow.errors import ContextError
from mirrorflow.keras import accumulation, optimizer_state, releases
from mirrorflow.keras.hooks import Hook, others
from mirrorflow.keras.in_run import update
from mirrorflow.strategy.base import team_of


@dataclasses.dataclass
class _Application:
    """An optimizer's step on one replica, which acts alone meanwhile."""

    peers: Peers
    #: Whether the gradients are the replicas' sum, and not this replica's own.
    summed: bool
    #: Whether the weight decay has been left to the update.
    decays: bool = False


_current: contextvars.ContextVar[_Application | None] = contextvars.ContextVar(
    "application", default=None
)


def _apply(
    original: Callable[..., Any], self: Any, grads: Any, trainable_variables: Any = None
) -> Any:
    peers = others()
    if peers is None:
        return original(self, grads, trainable_variables)
    variables = self._trainable_variables if trainable_variables is None else trainable_variables
    return _step(
        peers, self, grads, list(variables), lambda own: original(self, own, trainable_variables)
    )


def _apply_gradients(original: Callable[..., Any], self: Any, grads_and_vars: Any) -> Any:
    """Hooked as well as `apply`, which a subclass may override."""
    peers = others()
    if peers is None:
        return original(self, grads_and_vars)
    grads, variables = zip(*grads_and_vars, strict=True)
    return _step(
        peers, self, grads, variables, lambda own: original(self, zip(own, variables, strict=True))
    )


def _step(
    peers: Peers,
    optimizer: Any,
    grads: Sequence[Any],
    variables: Sequence[Any],
    apply: Callable[[list[Any]], Any],
) -> Any:
    present = _checked(grads, variables)
    summed = not (present and _can_put_off_sum(peers, optimizer, present, variables))
    remaining = iter(peers.sum_gradients(present) if summed else present)
    own = [None if grad is None else next(remaining) for grad in grads]

    def alone() -> Any:
        frame = context.frame()
        is_central = team_of(frame.strategy).shares_variables  # Then the others are waiting.
        token = _current.set(_Application(frame.peers if is_central else peers, summed))
        try:
            with _after_all(own if summed and peers.spans_workers else []):
                return apply(own)
        finally:
            _current.reset(token)

    return peers.agreed(alone)


def _after_all(sums: Sequence[Any]) -> contextlib.AbstractContextManager[Any]:
    """A worker that is lost in any bucket of the sums then leaves no half step.

    Sharded weights are lost with it anyway, and their gradients should not pile up.
    """
    traced = [one for one in tf.nest.flatten(sums, True) if tf.is_symbolic_tensor(one)]
    if not traced or team_of(context.frame().strategy).shards_weights:
        return contextlib.nullcontext()
    waiting: contextlib.AbstractContextManager[Any] = tf.control_dependencies([tf.group(traced)])
    return waiting


def _checked(grads: Sequence[Any], variables: Sequence[Any]) -> list[Any]:
    """The gradients that are not None."""
    optimizer_state.require_in_scope(variables, context.frame().strategy)
    present = [combine.as_operand(grad) for grad in grads if grad is not None]
    weights = [v for grad, v in zip(grads, variables, strict=False) if grad is not None]
    for grad, weight in zip(present, weights, strict=False):
        # Buckets are planned by size, which every worker's trace must know alike.
        if tf.is_symbolic_tensor(grad) and grad.shape.is_compatible_with(weight.shape):
            grad.set_shape(weight.shape)
    return present


def _can_put_off_sum(
    peers: Peers, optimizer: Any, grads: Sequence[Any], variables: Sequence[Any]
) -> bool:
    """Whether nothing looks at the gradients before their owner, or the last of several steps."""
    if type(optimizer) not in optimizer_state.KNOWN or not variables:
        return False
    if not optimizer.built:
        with peers.alone():
            optimizer_state.build(optimizer, variables)
    if any(map(optimizer._overwrite_variable_with_gradient, variables)):
        return False
    if optimizer.gradient_accumulation_steps:
        # Accumulators are dense, so a sparse gradient is cheaper to send at once.
        if not peers.spans_workers or not all(isinstance(grad, tf.Tensor) for grad in grads):
            return False
        return accumulation.spread(optimizer, context.frame().strategy)
    return (
        optimizer_state.is_sharded(optimizer)
        and not (optimizer.clipnorm or optimizer.global_clipnorm or optimizer.clipvalue)
        and isinstance(team_of(context.frame().strategy).cross_device_ops, BalancedAllReduce)
        and peers.can_merge()
        and not peers.spans_workers
    )


def _accumulate(
    original: Callable[..., Any], self: Any, grads: Any, trainable_variables: Any
) -> Any:
    application = _current.get()
    if not accumulation.is_spread(self) or context.frame().is_whole_step:
        return original(self, grads, trainable_variables)
    if application is None:
        raise ContextError(
            f"Expected `strategy.run` for a step of {self.name!r}, whose replicas each accumulate "
            f"their own gradients, but this is {context.describe()}. Move the step, or set "
            "MIRRORFLOW_SHARD_OPTIMIZER=off."
        )
    add = lambda own: original(self, own, trainable_variables)  # noqa: E731
    return accumulation.step(application.peers, self, grads, add, summed=application.summed)


def _clip(original: Callable[..., Any], self: Any, grads: Any) -> Any:
    """The first thing that Keras does with the accumulated gradients."""
    application = _current.get()
    if application is not None and accumulation.is_spread(self):
        grads = application.peers.sum_gradients([*map(tf.convert_to_tensor, grads)])
        application.summed = True
    return original(self, grads)


def _decay(original: Callable[..., Any], self: Any, variables: Any) -> None:
    application = _current.get()
    each_once = len({id(variable) for variable in variables}) == len(variables)
    if application is not None and update.improves(self) and each_once:
        application.decays = self.weight_decay is not None
    else:
        original(self, variables)


def update_in_run(
    original: Callable[..., Any],
    self: Any,
    grads: Any,
    trainable_variables: Any,
    learning_rate: Any,
) -> None:
    application = _current.get()
    if application is not None and update.improves(self):
        decays, application.decays = application.decays, False
        how = {"summed": application.summed, "decays": decays}
        update.apply(application.peers, self, grads, trainable_variables, learning_rate, **how)
    elif optimizer_state.is_sharded(self) and not (
        graphs.is_saving() or context.frame().is_whole_step
    ):
        update.apply_to_whole(self, grads, trainable_variables, learning_rate)
    else:
        original(self, grads, trainable_variables, learning_rate)


HOOKS = (
    Hook("optimizers.base_optimizer", "BaseOptimizer.apply", _apply),
    Hook("optimizers.loss_scale_optimizer", "LossScaleOptimizer.apply", _apply),
    *(
        Hook("optimizers.multi_optimizer", "MultiOptimizer.apply", _apply)
        for _ in releases.if_present(keras.optimizers, "MultiOptimizer")
    ),
    Hook("optimizers.base_optimizer", "BaseOptimizer.apply_gradients", _apply_gradients),
    Hook("optimizers.base_optimizer", "BaseOptimizer._backend_apply_gradients", _accumulate),
    Hook("optimizers.base_optimizer", "BaseOptimizer._clip_gradients", _clip),
    Hook("backend.tensorflow.optimizer", "TFOptimizer._apply_weight_decay", _decay),
)
