"""Has compiled ops treat NaNs, infinities and bad labels as TensorFlow's kernels do."""

import tensorflow as tf

from mirrorflow.partition.graph.nodes import Node
from mirrorflow.partition.planning.plan import Plan
from mirrorflow.partition.rules.base import Call, Choice, Lowering


def _extreme(call: Call) -> list[tf.Tensor]:
    """XLA's may drop a NaN."""
    first, second = call.inputs
    wins = second > first if call.node.op == "Maximum" else second < first
    return [tf.where(wins | tf.math.is_nan(second), second, first)]


def _relu(call: Call) -> list[tf.Tensor]:
    (features,) = call.inputs
    return [tf.where(features < 0, tf.zeros([], features.dtype), features)]


def _relu_gradient(call: Call) -> list[tf.Tensor]:
    """XLA's would hide a gradient that is not finite."""
    gradient, features = call.inputs
    return [tf.where(features > 0, gradient, gradient * 0)]


def _root_gradient(call: Call) -> list[tf.Tensor]:
    """A gradient of zero stays zero, even at the root of zero."""
    gradient = call.inputs[1]
    return [tf.where(gradient == 0, gradient, call.copy()[0])]


LOWERINGS: dict[str, Lowering] = {
    "Maximum": _extreme,
    "Minimum": _extreme,
    "Relu": _relu,
    "ReluGrad": _relu_gradient,
    "RsqrtGrad": _root_gradient,
    "SqrtGrad": _root_gradient,
}


def label_check(plan: Plan, loss: Node) -> Node:
    """A node that must come before `loss`, and now gives it its labels.

    XLA's sparse loss is NaN for a label that is out of range, where TensorFlow's raises.
    """
    (logits, labels), choice = loss.inputs, plan.choices[loss]

    def lowering(call: Call) -> list[tf.Tensor]:
        (own,) = call.inputs
        ends = tf.stack([tf.reduce_min(own), tf.reduce_max(own)])
        zeros = tf.zeros([2, (logits.shape or ())[-1]])
        losses, _ = tf.raw_ops.SparseSoftmaxCrossEntropyWithLogits(features=zeros, labels=ends)
        return [tf.where(tf.math.is_nan(losses[0]), ends[0], own)]  # Unused, it would not run.

    check = Node("Identity", loss.name, {}, [labels], waits=[*loss.waits])
    loss.inputs[1] = checked = check.add_output(labels.dtype, labels.declared)
    checked.shape = labels.shape
    plan.choices[check] = Choice(choice.needs[1:], choice.yields[:1], lowering, choice.owner)
    plan.graph.nodes.insert(plan.graph.nodes.index(loss), check)
    return check
