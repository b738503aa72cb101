"""All-reduce and all-gather in replica context, with gradients that cross the replicas."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from mirrorflow._tf import graphs
from mirrorflow.collectives import combine, naming
from mirrorflow.core import context
from mirrorflow.core.options import ReduceOp
from mirrorflow.core.protocols import Peers
from mirrorflow.errors import ContextError

#: Maps the gradients of the results at some indices to those of the operands there.
Backward = Callable[[Peers, list[int], list[tf.Tensor]], Sequence[tf.Tensor]]


def all_reduce(
    peers: Peers, reduce_op: Any, values: Sequence[Any], options: Any = None
) -> list[Any]:
    operands = [combine.as_operand(value) for value in values]
    if peers.size == 1:
        return operands
    with graphs.unrecorded():
        results = peers.reduce(reduce_op, operands, options)
    return _differentiated(
        peers, results, operands, lambda now, _, upstream: all_reduce(now, reduce_op, upstream)
    )


def all_gather(peers: Peers, values: Sequence[Any], axis: int, options: Any = None) -> list[Any]:
    operands = [combine.as_operand(value) for value in values]
    axis = combine.parse_axis(axis)
    for operand in operands:
        combine.require_gatherable(operand, axis)
    if peers.size == 1:
        return operands
    with graphs.unrecorded(), naming.scope("all-gather"):
        columns = peers.collect(operands, options)
        results = [combine.concatenate(column, axis) for column in columns]

    def backward(now: Peers, indices: list[int], upstream: list[tf.Tensor]) -> list[tf.Tensor]:
        own_parts = []
        for index, summed in zip(indices, all_reduce(now, ReduceOp.SUM, upstream), strict=True):
            sizes = [tf.shape(part)[axis] for part in columns[index]]
            own_parts.append(tf.split(summed, sizes, axis)[now.rank])
        return own_parts

    return _differentiated(peers, results, operands, backward)


def _differentiated(
    peers: Peers, results: Sequence[Any], operands: Sequence[Any], backward: Backward
) -> list[Any]:
    indices = [
        index
        for index, operand in enumerate(operands)
        if isinstance(operand, tf.Tensor)
        and (operand.dtype.is_floating or operand.dtype.is_complex)
    ]
    outputs = [results[index] for index in indices]
    made_of_plain_ops = not (tf.executing_eagerly() or peers.spans_workers) and peers.can_merge()

    def gradient(upstream: Sequence[Any]) -> Sequence[tf.Tensor] | None:
        # A cached trace may be differentiated in a later `run` than the one that made it.
        now = context.peers()
        if now is None and made_of_plain_ops:
            return None
        if now is None:
            raise ContextError(
                "Expected replica context for the gradient of `all_reduce` or `all_gather`, but "
                f"this is {context.describe()}. Take it inside the function given to `run`."
            )
        dense = [
            tf.zeros_like(output) if part is None else tf.convert_to_tensor(part)
            for part, output in zip(upstream, outputs, strict=True)
        ]
        return backward(now, indices, dense)

    linked = graphs.with_gradient(outputs, [operands[index] for index in indices], gradient)
    replaced = dict(zip(indices, linked, strict=True))
    return [replaced.get(index, result) for index, result in enumerate(results)]
