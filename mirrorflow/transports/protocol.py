"""What a transport does."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np
import tensorflow as tf

Array: TypeAlias = np.ndarray[Any, Any]
#: Called now and then during a wait, which it may end by raising.
Patience = Callable[[], None]
#: Waits until a transfer has ended, and returns what this worker received.
Finish = Callable[[Patience], Array]

#: The dtypes that every transport can sum.
SUMMED = tuple(map(np.dtype, ("float32", "float64", "int32", "int64")))
#: `sum` also takes these, and sends them as they are. Partial sums may be rounded.
COMPRESSED = {dtype.name: np.dtype(dtype.as_numpy_dtype) for dtype in (tf.bfloat16, tf.float16)}
#: A group keeps the devices of its first collective, so a worker always brings the same one.
NCCL_DEVICE = "GPU:0"


def rounded_up(count: int) -> int:
    """One of few sizes for an array to send: TensorFlow keeps a record for each size."""
    step = 1 << max(count.bit_length() - 4, 0)
    return -(-count // step) * step


class Transport(Protocol):
    """Every worker makes the same calls in the same order, one at a time, with equal sizes.

    Nothing checks that here. Arrays are flat, contiguous and not empty, and are left unchanged.
    """

    rank: int
    size: int

    def gather(self, words: Array, patience: Patience) -> Array:
        """One row of int64 words for each worker."""

    def broadcast(self, words: Array, root: int, patience: Patience) -> Array:
        """The root's int64 words."""

    def sum(self, values: Array, patience: Patience) -> Array:
        """The sum, equal to the last bit on every worker."""

    def start_sum(self, values: Array) -> Finish:
        """Like `sum`, while the caller goes on. Only other such sums may come before the finish."""

    def reduce_scatter(self, values: Array, patience: Patience) -> Array:
        """This worker's chunk of the sum, of `size` equal ones. Half precision adds as float32."""

    def start_scatter(self, messages: Sequence[Array] | None, size: int) -> Finish:
        """Starts sending worker 0's `messages`, one array of bytes for each worker.

        The others give None, and the `size` of their own. Other calls may come before the finish.
        """
