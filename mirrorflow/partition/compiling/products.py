"""Quicker forms of the products that give a weight's gradient, for steps that XLA compiles."""

import math
from typing import Any

import numpy as np
import tensorflow as tf

from mirrorflow._tf import op_graphs
from mirrorflow._tf.op_graphs import Attribute
from mirrorflow.partition.compiling import ops
from mirrorflow.partition.graph.nodes import Graph, Node, Value, constant, type_attribute
from mirrorflow.partition.rules.base import Call


def merge_sums(graph: Graph) -> None:
    """A sum of one product for each example becomes one product. It comes after `shapes`.

    That is the gradient of a matrix that was broadcast, as in attention's projections.
    """

    def change(node: Node) -> list[Node]:
        product = node.inputs[0].node if node.op == "Sum" else None
        if product is None or not _sums_products(node, product):
            return [node]
        shapes: list[Any] = [value.shape for value in product.inputs]
        nodes = [
            _reshaped(product, value, (math.prod(shape[:-1]), shape[-1]))
            for value, shape in zip(product.inputs, shapes, strict=True)
        ]
        attributes = {"T": product.attributes["T"], "transpose_a": Attribute(b=True)}
        attributes["transpose_b"] = Attribute(b=False)
        operands = [made[-1].outputs[0] for made in nodes]
        merged = Node("MatMul", product.name, attributes, operands, origin=product.origin)
        matrix = _output(merged, node.outputs[0].dtype, (shapes[0][-1], shapes[1][-1]))
        last = _reshaped(product, matrix, node.outputs[0].shape)
        node.outputs[0].replaced_by = last[-1].outputs[0]
        return [*nodes[0], *nodes[1], merged, *last]

    graph.rewrite(change)


def _sums_products(total: Node, product: Node) -> bool:
    if product.op != "BatchMatMulV2" or not product.get("adj_x") or product.get("adj_y"):
        return False
    first, second = product.inputs
    if not all(map(ops.is_static, (first, second, *total.outputs))) or total.waits or product.waits:
        return False
    rows, axes = (first.shape or ())[:-1], total.inputs[1].numbers()
    is_plain = first.dtype in (tf.float32, tf.float64) and rows == (second.shape or ())[:-1]
    return is_plain and axes == [*range(len(rows) - 1)]


def _output(node: Node, dtype: tf.DType, shape: Any) -> Value:
    value = node.add_output(dtype, shape)
    value.shape, value.elements = tuple(shape), math.prod(shape)
    return value


def _reshaped(like: Node, value: Value, shape: Any) -> list[Node]:
    sizes = constant(np.array(shape, np.int32), tf.int32, like.name)
    sizes.outputs[0].shape, sizes.outputs[0].content = (len(shape),), np.array(shape, object)
    attributes = {"T": type_attribute(value.dtype), "Tshape": type_attribute(tf.int32)}
    node = Node("Reshape", like.name, attributes, [value, *sizes.outputs], origin=like.origin)
    _output(node, value.dtype, shape)
    return [sizes, node]


def narrow_first(call: Call) -> list[tf.Tensor]:
    """XLA is slow to read the transposed first operand of a `MatMul`, so it gets the narrower."""
    if not call.node.get("transpose_a") or call.node.get("transpose_b"):
        return call.copy()
    (rows, first), (_, second) = (tensor.shape.with_rank(2) for tensor in call.inputs)
    # The result must then be transposed, which has to cost less than is saved.
    if None in (rows, first, second) or (first - second) * rows <= 2 * first * second:
        return call.copy()
    return [tf.transpose(op_graphs.hidden_from_xla(call.copy(call.inputs[::-1])[0]))]
