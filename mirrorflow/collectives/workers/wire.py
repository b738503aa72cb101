"""Lays arrays out as int64 words, and in the few dtypes that a transport can sum."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from mirrorflow.transports.protocol import SUMMED, Array, rounded_up

WORD = 8


def words_for(size_in_bytes: int) -> int:
    return -(-size_in_bytes // WORD)


def encode(arrays: Sequence[Array]) -> Array:
    """Shapes and contents. The receiver knows the dtypes. Object arrays hold byte strings."""
    pieces: list[Any] = []
    for array in arrays:
        pieces.append(np.array([array.ndim, *array.shape], np.int64))
        if array.dtype == object:
            pieces.append(np.array([len(text) for text in array.flat], np.int64))
            pieces.append(np.frombuffer(b"".join(array.flat), np.uint8))
        else:
            pieces.append(np.ascontiguousarray(array).reshape(-1))
    words = np.zeros(sum(words_for(piece.nbytes) for piece in pieces), np.int64)
    start = 0
    for piece in pieces:
        words[start:].view(np.uint8)[: piece.nbytes] = piece.view(np.uint8)
        start += words_for(piece.nbytes)
    return words


def decode(words: Array, dtypes: Sequence[Any]) -> list[Array]:
    position = 0

    def take(count: int, dtype: Any) -> Array:
        nonlocal position
        taken = np.frombuffer(words, dtype, count, position * WORD)
        position += words_for(taken.nbytes)
        return taken

    arrays = []
    for dtype in dtypes:
        shape = take(int(take(1, np.int64)[0]), np.int64).tolist()
        if dtype == np.dtype(object):
            lengths = take(math.prod(shape), np.int64)
            text = take(int(lengths.sum()), np.uint8).tobytes()
            ends = np.cumsum(lengths)
            flat = np.array([text[a:b] for a, b in zip(ends - lengths, ends, strict=True)], object)
        else:
            flat = take(math.prod(shape), dtype)
        arrays.append(flat.reshape(shape))
    return arrays


def padded(words: Array, count: int) -> Array:
    """At least `count` words."""
    result = np.zeros(rounded_up(count), np.int64)
    result[: len(words)] = words
    return result


def summable(array: Array) -> Array:
    """Flat, in a dtype whose sum `restored` can turn into that of the array's own."""
    flat = np.ascontiguousarray(array).reshape(-1)
    if flat.dtype in SUMMED:
        return flat
    if flat.dtype.kind == "c":
        return flat.view(flat.real.dtype)
    if flat.dtype.kind in "biu":  # Wrapping around gives the same bits at any width.
        return flat.astype(np.int64 if flat.itemsize == WORD else np.int32)
    return flat.astype(np.float32)


def restored(flat: Array, dtype: np.dtype[Any], shape: Sequence[int]) -> Array:
    return (flat.view(dtype) if dtype.kind == "c" else flat.astype(dtype, copy=False)).reshape(
        shape
    )


@functools.cache  # NumPy works a name out anew each time.
def name_of(dtype: Any) -> str:
    return "string" if dtype == object else str(dtype.name)  # noqa: E721


def outline(arrays: Sequence[Any], most_fused: int = 0) -> str:
    """What workers compare of the values of a collective."""
    packing = f", in packs of {most_fused} bytes" if most_fused else ""
    return "; ".join(f"{name_of(array.dtype)} {list(array.shape)}" for array in arrays) + packing
