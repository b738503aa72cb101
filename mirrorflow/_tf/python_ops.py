"""The ops that call Python, and a cheaper `tf.numpy_function` for those of every step."""

import ctypes
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.ops import script_ops

PYTHON_OPS = frozenset({"PyFunc", "PyFuncStateless", "EagerPyFunc"})
_thread = threading.local()


class _Direct(script_ops.EagerFunc):
    """TensorFlow leaves this class's results alone. For others it parses NumPy's version first."""

    def __init__(self, fn: Callable[..., Sequence[Any]], dtypes: Sequence[tf.DType]) -> None:
        super().__init__(fn, dtypes, False)

    def __call__(self, device: Any, token: str, arguments: Sequence[Any]) -> list[Any]:
        if not vars(_thread):
            # Unless it is held, Python makes and frees this thread's state for each call.
            _thread.state = ctypes.pythonapi.PyGILState_Ensure()
        return [
            one if _is_ready(one) else script_ops.FuncRegistry._convert(one)
            for one in self._func(*arguments)
        ]


def _is_ready(result: Any) -> bool:
    return (
        type(result) is np.ndarray and result.flags.c_contiguous and result.dtype.kind not in "SU"
    )


def numpy_function(
    fn: Callable[..., Sequence[Any]], tensors: Sequence[tf.Tensor], dtypes: Sequence[tf.DType]
) -> list[tf.Tensor]:
    """While tracing. `fn` returns a sequence."""
    results: list[tf.Tensor] = tf.numpy_function(fn, tensors, dtypes)
    if isinstance(results, list) and results:
        registry, token = script_ops._py_funcs._funcs, results[0].op.get_attr("token").decode()
        # The registry is weak, and the graph keeps only what was registered first.
        registry[token].direct = direct = _Direct(fn, dtypes)
        registry[token] = direct
    return results
