"""Gives a loss that a `train_step` computes by hand the gradient of the global batch.

Gradients are summed over the replicas, which is right for a sum over rows. A mean over rows, or
a penalty on the weights, must count by each replica's share instead.
"""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from mirrorflow._tf import graphs
from mirrorflow.keras import differences
from mirrorflow.keras.hooks import Hook, others
from mirrorflow.keras.step import Step
from mirrorflow.keras.terms import ARITHMETIC, Kind


def _gradient(
    original: Callable[..., Any], self: Any, target: Any, *args: Any, **kwargs: Any
) -> Any:
    step = Step.current()
    is_loss = isinstance(target, tf.Tensor) and target.shape.rank == 0
    # Code that has asked for the number of replicas does its own scaling.
    if step is not None and others() is not None and is_loss and not step.peers.size_was_read:
        with graphs.recording_on(self):
            target = _of_global_batch(step, target)
    return original(self, target, *args, **kwargs)


def _of_global_batch(step: Step, loss: tf.Tensor) -> tf.Tensor:
    if not (step.terms.is_traced(loss) and step.peers.can_merge()):
        if not step.has_keras_loss:
            differences.warn_once(differences.HAND_WRITTEN_LOSS)
        return loss
    if step.kind(loss) in (Kind.GLOBAL, Kind.SUM):
        return loss
    value = None if step.largest(_may_be_scaled(step, loss)) else step.recomputed(loss)
    if value is None:
        differences.warn_once(differences.HAND_WRITTEN_LOSS)
    return loss if value is None else value


def _may_be_scaled(step: Step, loss: tf.Tensor) -> bool:
    """Whether a mean or penalty is divided by what may be a replica count, stored earlier."""
    pending = [loss.op]
    while pending:
        op = pending.pop()
        by_count = op.type == "RealDiv" and tf.get_static_value(op.inputs[1]) == step.peers.size
        if by_count and step.terms.kind(op.inputs[0]) not in (Kind.GLOBAL, Kind.SUM):
            return True
        if op.type in (*ARITHMETIC, "Cast"):
            pending += [operand.op for operand in op.inputs if operand.shape.rank == 0]
    return False


HOOKS = (Hook("", "GradientTape.gradient", _gradient, package="tensorflow"),)
