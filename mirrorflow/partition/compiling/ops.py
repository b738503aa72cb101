"""The ops that XLA computes no slower than TensorFlow on CPUs, and alike but for rounding.

`special_values` sees to NaNs and bad labels. The other ops keep their kernels: XLA's convolutions
are slower, its lookups accept ids that are out of range, and its draws give other numbers.
"""

import tensorflow as tf

from mirrorflow.partition.graph.nodes import Node, Value
from mirrorflow.partition.rules.base import Choice

PRODUCTS = frozenset({"BatchMatMul", "BatchMatMulV2", "Einsum", "MatMul"})
#: TensorFlow's kernels only hand on the buffer, which XLA would have to copy.
FREE = frozenset(
    {"AssignVariableOp", "ExpandDims", "Identity", "Reshape", "Squeeze", "StopGradient"}
)
_OTHERS = frozenset(
    """Abs AddN AddV2 BiasAdd BiasAddGrad BroadcastTo Cast ConcatV2 DivNoNan Equal Erf Erfc Exp Fill
    Greater GreaterEqual Less LessEqual LogicalAnd LogicalNot LogicalOr Maximum Mean Minimum Mul Neg
    NotEqual Pack Pad Pow RealDiv Reciprocal Relu ReluGrad Rsqrt RsqrtGrad SelectV2 Sigmoid
    SigmoidGrad Sign Slice Softmax Split SplitV Sqrt SqrtGrad Square SquaredDifference StridedSlice
    Sub Sum Tanh TanhGrad Tile Transpose Unpack ZerosLike
    """.split()  # noqa: SIM905
)
SPARSE_LOSS = "SparseSoftmaxCrossEntropyWithLogits"
OPS = PRODUCTS | FREE | _OTHERS | {SPARSE_LOSS}
#: XLA would keep more digits of half precision between two ops than one device does.
_DTYPES = (tf.float32, tf.float64, tf.bool)


def is_static(value: Value) -> bool:
    """XLA compiles anew for each shape."""
    return value.shape is not None and all(isinstance(size, int) for size in value.shape)


def is_plain_access(node: Node) -> bool:
    """Whether it reads or writes a replica's own variable as that is stored."""
    storage = node.inputs[0].storage if node.op in ("ReadVariableOp", "AssignVariableOp") else None
    if storage is None or storage.is_shared or storage.read_as != storage.written_as:
        return False
    return bool(storage.variable.shape.is_fully_defined())  # XLA cannot change a variable's shape.


def can_compile(node: Node, choice: Choice) -> bool:
    """Sizes and axes must be constants, or XLA would compile anew for each value."""
    is_write = node.op == "AssignVariableOp"
    if node.op not in OPS or node.on_host or node.compiled or choice.once_per_process:
        return False
    if (is_write and not is_plain_access(node)) or any(0 in (v.shape or ()) for v in node.outputs):
        return False
    if node.op == "Einsum" and not _is_plain_product(node.get("equation")):
        return False
    numbers = node.inputs[:1] if node.op == SPARSE_LOSS else node.inputs[is_write:]
    given = [value for value in numbers if value.node is None or value.node.op != "Const"]
    return all(value.dtype in _DTYPES and is_static(value) for value in given + node.outputs)


def _is_plain_product(equation: str) -> bool:
    """Two operands, with no diagonal and nothing to broadcast."""
    terms = equation.replace("->", ",").split(",")
    return len(terms) == 3 and all(len({*term}) == len(term) for term in terms)
