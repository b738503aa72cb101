"""Sums the gradients first, so that all the rest of an optimizer acts as on one device."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import keras

from mirrorflow._tf.strategies import StrategyBase, strategy_of
from mirrorflow.collectives import combine
from mirrorflow.core import context
from mirrorflow.core.options import ReduceOp
from mirrorflow.core.protocols import Peers
from mirrorflow.errors import ContextError
from mirrorflow.keras import differences
from mirrorflow.keras.adoption import adopt
from mirrorflow.keras.hooks import Hook, others
from mirrorflow.keras.step import Step
from mirrorflow.keras.terms import Kind


def _apply(
    original: Callable[..., Any], self: Any, grads: Any, trainable_variables: Any = None
) -> Any:
    if context.peers() is not None:
        _move_into(self, context.frame().strategy)
    peers = others()
    if peers is None:
        return original(self, grads, trainable_variables)
    variables = self._trainable_variables if trainable_variables is None else trainable_variables
    summed = _summed(peers, grads, variables)
    return peers.agreed(lambda: original(self, summed, trainable_variables))


def _apply_gradients(original: Callable[..., Any], self: Any, grads_and_vars: Any) -> Any:
    """Hooked as well as `apply`, which a subclass may override."""
    peers = others()
    if peers is None:
        return original(self, grads_and_vars)
    grads, variables = zip(*grads_and_vars, strict=True)
    summed = _summed(peers, grads, variables)
    return peers.agreed(lambda: original(self, zip(summed, variables, strict=True)))


def _summed(peers: Peers, grads: Sequence[Any], variables: Sequence[Any]) -> list[Any]:
    strategy = context.frame().strategy
    for variable in variables:
        if strategy_of(_storage(variable)) is not strategy:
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
    summed = iter(peers.reduce(ReduceOp.SUM, present))
    return [None if grad is None else next(summed) for grad in grads]


def _move_into(optimizer: Any, strategy: Any) -> None:
    adopt(optimizer.variables, strategy)
    if optimizer._distribution_strategy is not strategy:
        optimizer._distribution_strategy = strategy


def _add_slot(
    original: Callable[..., Any], self: Any, reference_variable: Any, *args: Any, **kwargs: Any
) -> Any:
    """A slot belongs in its variable's strategy, wherever the optimizer was made or is built."""
    strategy = strategy_of(_storage(reference_variable))
    if not isinstance(strategy, StrategyBase):
        return original(self, reference_variable, *args, **kwargs)
    with contextlib.nullcontext() if context.frame().strategy is strategy else strategy.scope():
        if self._distribution_strategy is not strategy:
            _move_into(self, strategy)
        return original(self, reference_variable, *args, **kwargs)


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


def _storage(variable: Any) -> Any:
    return variable._value if isinstance(variable, keras.Variable) else variable


HOOKS = (
    Hook("optimizers.base_optimizer", "BaseOptimizer.apply", _apply),
    Hook("optimizers.loss_scale_optimizer", "LossScaleOptimizer.apply", _apply),
    Hook("optimizers.multi_optimizer", "MultiOptimizer.apply", _apply),
    Hook("optimizers.base_optimizer", "BaseOptimizer.apply_gradients", _apply_gradients),
    Hook("backend.tensorflow.optimizer", "TFOptimizer.add_variable_from_reference", _add_slot),
    Hook("backend.tensorflow.ops.core", "Variable._direct_assign", _assign),
)
