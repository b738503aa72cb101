"""Sums the gradients first, so that all the rest of an optimizer acts as on one device."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from mirrorflow._tf import graphs
from mirrorflow._tf.strategies import StrategyBase, strategy_of
from mirrorflow.collectives import combine
from mirrorflow.collectives.all_reduce import BalancedAllReduce
from mirrorflow.core import context
from mirrorflow.core.protocols import Peers
from mirrorflow.errors import ContextError
from mirrorflow.keras import accumulation, differences, sharding, update
from mirrorflow.keras.adoption import adopt
from mirrorflow.keras.hooks import Hook, others
from mirrorflow.keras.sharding import storage_of
from mirrorflow.keras.step import Step
from mirrorflow.keras.terms import Kind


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
    if context.peers() is not None:
        _move_into(self, context.frame().strategy)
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
        is_central = frame.strategy._team.shares_variables  # Then the others are waiting.
        token = _current.set(_Application(frame.peers if is_central else peers, summed))
        try:
            return apply(own)
        finally:
            _current.reset(token)

    return peers.agreed(alone)


def _checked(grads: Sequence[Any], variables: Sequence[Any]) -> list[Any]:
    """The gradients that are not None."""
    strategy = context.frame().strategy
    for variable in variables:
        if strategy_of(storage_of(variable)) is not strategy:
            raise ContextError(
                f"Expected variables created in the scope of {strategy!r} to train, received "
                f"{getattr(variable, 'path', variable.name)!r}, which was not. Create or load the "
                "model inside `with strategy.scope():`."
            )
    present = [combine.as_operand(grad) for grad in grads if grad is not None]
    step = Step.current()
    if step is not None:
        is_own_step = getattr(step.model.train_step, "__func__", None) is not keras.Model.train_step
        if is_own_step and any(map(step.terms.was_clipped, present)):
            differences.warn_once(differences.HAND_CLIPPED)
        present = step.rows.zero_unless_real(present)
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
    if type(optimizer) not in sharding.KNOWN or not variables:
        return False
    if not optimizer.built:
        with peers.alone():
            build(optimizer, variables)
    if any(map(optimizer._overwrite_variable_with_gradient, variables)):
        return False
    if optimizer.gradient_accumulation_steps:
        # Accumulators are dense, so a sparse gradient is cheaper to send at once.
        if not peers.spans_workers or not all(isinstance(grad, tf.Tensor) for grad in grads):
            return False
        return accumulation.spread(optimizer)
    return (
        sharding.is_sharded(optimizer)
        and not (optimizer.clipnorm or optimizer.global_clipnorm or optimizer.clipvalue)
        and isinstance(context.frame().strategy._team.cross_device_ops, BalancedAllReduce)
        and peers.can_merge()
        and not peers.spans_workers
    )


def build(optimizer: Any, variables: Sequence[Any]) -> None:
    """As its first step would."""
    with keras.name_scope(optimizer.name, caller=optimizer):
        optimizer.build(list(variables))


def _accumulate(
    original: Callable[..., Any], self: Any, grads: Any, trainable_variables: Any
) -> Any:
    application = _current.get()
    if not accumulation.is_spread(self):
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


def _update(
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
    elif sharding.is_sharded(self) and not graphs.is_saving():
        update.apply_to_whole(self, grads, trainable_variables, learning_rate)
    else:
        original(self, grads, trainable_variables, learning_rate)


def _move_into(optimizer: Any, strategy: Any) -> None:
    adopt(optimizer.variables, strategy)
    if optimizer._distribution_strategy is not strategy:
        optimizer._distribution_strategy = strategy


def _add_slot(
    original: Callable[..., Any], self: Any, reference_variable: Any, *args: Any, **kwargs: Any
) -> Any:
    """A slot belongs in its variable's strategy, wherever the optimizer was made or is built."""
    strategy = strategy_of(storage_of(reference_variable))
    if not isinstance(strategy, StrategyBase):
        return original(self, reference_variable, *args, **kwargs)
    with contextlib.nullcontext() if context.frame().strategy is strategy else strategy.scope():
        if self._distribution_strategy is not strategy:
            _move_into(self, strategy)
        with sharding.for_slot(self, reference_variable):
            slot = original(self, reference_variable, *args, **kwargs)
    if (slots := sharding.slots_of(self, reference_variable)) is not None:
        slots.append(slot)
    return slot


def _assign(original: Callable[..., Any], self: Any, value: Any) -> Any:
    """A central weight that all replicas compute alike from weights is written once."""
    peers, step = others(), Step.current()
    if peers is None or step is None or self.aggregation != "none":
        return original(self, value)
    strategy = context.frame().strategy
    is_ours = strategy_of(self._value) is strategy
    is_central = is_ours and len(strategy.experimental_local_results(self._value)) == 1
    if is_central and step.kind(value) is Kind.FIXED:
        return peers.agreed(lambda: original(self, value))
    return original(self, value)


HOOKS = (
    Hook("optimizers.base_optimizer", "BaseOptimizer.apply", _apply),
    Hook("optimizers.loss_scale_optimizer", "LossScaleOptimizer.apply", _apply),
    Hook("optimizers.multi_optimizer", "MultiOptimizer.apply", _apply),
    Hook("optimizers.base_optimizer", "BaseOptimizer.apply_gradients", _apply_gradients),
    Hook("optimizers.base_optimizer", "BaseOptimizer._backend_apply_gradients", _accumulate),
    Hook("optimizers.base_optimizer", "BaseOptimizer._clip_gradients", _clip),
    Hook("backend.tensorflow.optimizer", "TFOptimizer._apply_weight_decay", _decay),
    Hook("backend.tensorflow.optimizer", "TFOptimizer._backend_update_step", _update),
    Hook("backend.tensorflow.optimizer", "TFOptimizer.add_variable_from_reference", _add_slot),
    Hook("backend.tensorflow.ops.core", "Variable._direct_assign", _assign),
)
