"""The line of the user's program from which a call comes."""

import functools
import sys
from types import FrameType

from tensorflow.python.util import tf_stack

_LIBRARIES = frozenset(
    {"mirrorflow", "tensorflow", "keras", "tf_keras", "contextlib", "threading", "concurrent"}
)
#: A trace serves later calls from other lines, so its own caller says nothing.
_TRACER = "tensorflow.python.eager.polymorphic_function.tracing_compilation"


def of_caller() -> str:
    """As `path:line`, or empty if only libraries are involved."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        module = frame.f_globals.get("__name__")
        if module == _TRACER:
            break
        if not _is_library(module):
            return _described(frame.f_code.co_filename, frame.f_lineno)
        frame = frame.f_back
    return ""


@functools.cache
def _is_library(module: str | None) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES


def _described(path: str, line: int) -> str:
    if "__autograph_generated_file" in path:  # Its name differs in each process.
        mappers = tf_stack._source_mapper_stacks[tf_stack._get_thread_key()]
        origin = mappers[-1].get_effective_source_map().get((path, line))
        return f"{origin[0]}:{origin[1]}" if origin else ""
    return f"{path}:{line}"
