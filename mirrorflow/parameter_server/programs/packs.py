"""Sends several tensors from one task to another as one, bit for bit."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from mirrorflow._tf import dataset_nodes as nodes
from mirrorflow._tf import function_edits as edits
from mirrorflow._tf.dataset_nodes import Body

#: A partial name, which each worker completes. What it sends passes through its host anyway.
WORKER = "/device:CPU:0"
_PACKED_TYPES = {tf.float32, tf.float64, tf.int32, tf.int64, tf.uint32, tf.uint64, tf.complex64}


def size_of(tensor: tf.Tensor, rows: float) -> float:
    """In bytes, with `rows` for an unknown first axis. Infinite for what cannot be packed."""
    if tensor.dtype not in _PACKED_TYPES or tensor.shape.rank is None:
        return math.inf
    first, *rest = tensor.shape.as_list() or [1]
    if first == 0 or not all(rest):
        return math.inf
    return float((first or rows) * math.prod(rest) * tensor.dtype.size)


class _Ops:
    """Adds ops on one device."""

    def __init__(self, body: Body, device: str) -> None:
        self._body, self._device = body, device

    def add(self, op: str, *inputs: str, **attributes: Any) -> str:
        reference = self._body.add(op, inputs, **attributes)
        self._body.nodes[nodes.name_in(reference)].device = self._device
        return reference

    def constant(self, value: int | Sequence[int]) -> str:
        return self.add("Const", value=tf.make_tensor_proto(value, tf.int32), dtype=tf.int32)

    def reshape(self, value: str, dtype: tf.DType, shape: Sequence[int]) -> str:
        return self.add("Reshape", value, self.constant(shape), T=dtype, Tshape=tf.int32)

    def bitcast(self, value: str, dtype: tf.DType, wanted: tf.DType) -> str:
        return value if dtype == wanted else self.add("Bitcast", value, T=dtype, type=wanted)


def send(body: Body, tensors: Mapping[str, tf.Tensor], source: str, target: str) -> dict[str, str]:
    """Takes references with their traced tensors, and returns each one's stand-in on `target`.

    A pack is a vector. If several parts have unknown lengths, it begins with a header of all
    lengths, its own included.
    """
    sender, receiver = _Ops(body, source), _Ops(body, target)
    shapes = [tensor.shape for tensor in tensors.values()]
    has_header = sum(not shape.is_fully_defined() for shape in shapes) > 1
    dtypes = {tensor.dtype for tensor in tensors.values()}
    # Mixed types go as integers, since the runtime may round a constant's tiny floats to zero.
    word = tf.int32 if has_header or len(dtypes) > 1 else dtypes.pop()
    parts = [
        sender.reshape(sender.bitcast(reference, tensor.dtype, word), word, [-1])
        for reference, tensor in tensors.items()
    ]
    count = len(parts) + has_header
    if has_header:
        sizes = [sender.add("Size", part, T=word, out_type=tf.int32) for part in parts]
        parts.insert(0, sender.add("Pack", sender.constant(count), *sizes, N=count, T=word))
    pack = sender.add("ConcatV2", *parts, sender.constant(0), N=count, T=word, Tidx=tf.int32)

    layouts = [
        [size or -1 for size in tensor.shape.as_list()] + [2] * (tensor.dtype.size > word.size)
        for tensor in tensors.values()
    ]
    if has_header:
        span = receiver.constant([0]), receiver.constant([count])
        lengths = receiver.add("Slice", pack, *span, T=word, Index=tf.int32)
    else:
        lengths = receiver.constant([max(math.prod(layout), -1) for layout in layouts])
    split = receiver.add(
        "SplitV", pack, lengths, receiver.constant(0), num_split=count, T=word, Tlen=tf.int32
    )
    pieces = edits.outputs(body.nodes[nodes.name_in(split)])[has_header:]
    return {
        reference: receiver.bitcast(receiver.reshape(piece, word, layout), word, tensor.dtype)
        for (reference, tensor), piece, layout in zip(tensors.items(), pieces, layouts, strict=True)
    }
