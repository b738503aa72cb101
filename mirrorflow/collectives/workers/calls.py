"""Describes a collective for the other workers, and runs it eagerly or as an op in its turn."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import tensorflow as tf

from mirrorflow._tf import call_stacks, graphs, session_runs, source_lines
from mirrorflow.collectives import combine, naming
from mirrorflow.collectives.sequence import CallSequence
from mirrorflow.collectives.workers.callers import stack_when_run
from mirrorflow.collectives.workers.stamps import for_this_graph, stamped
from mirrorflow.collectives.workers.turns import Call
from mirrorflow.core.options import parse_communication_options
from mirrorflow.core.protocols import COLLECTIVE, SharedState
from mirrorflow.errors import ContextError

T = TypeVar("T")
#: Takes the arrays of a collective's tensors, and returns those of its results.
OnArrays = Callable[[list[Any]], Sequence[Any]]


@dataclasses.dataclass
class Calls:
    """Those of one strategy."""

    sequence: CallSequence
    transport: str
    timeout: float
    state: Callable[[], SharedState | None]

    def described(self, purpose: str, timeout: float | None = None, **wording: Any) -> Call:
        timeout = timeout or self.timeout
        return Call(purpose, timeout=timeout, line=source_lines.of_caller(), **wording)

    def checked(self, purpose: str, options: Any = None, **wording: str) -> Call:
        """It refuses where no collective can run."""
        if graphs.is_compiling():
            raise ContextError(
                f"Expected uncompiled code for {purpose}, but this is inside a function with "
                "`jit_compile=True`, which cannot reach other workers. Compile only the work "
                "between collectives."
            )
        graphs.mark_unsaveable(
            f"This function was traced to wait for other workers at {purpose}, and a SavedModel "
            "runs on one replica. Save the function that each replica runs instead."
        )
        if graphs.uses_sessions():  # Two that look alike may start in either order.
            graph = graphs.current_graph()
            made = graph.get_collection_ref((id(self.sequence), "collectives")) if graph else []
            made.append(None)
            purpose += f", the graph's collective number {len(made)}"
        options = parse_communication_options(options)
        if (asked := options.implementation.name.lower()) not in ("auto", self.transport):
            raise ValueError(
                f"Expected the strategy's transport, {self.transport}, in the `options` of "
                f"{purpose}, received {asked}. Give it to the strategy's constructor instead."
            )
        return self.described(purpose, options.timeout_seconds, **wording)

    def compared(self, purpose: str, options: Any = None, **wording: str) -> Call:
        """For values that a like call could get instead, if the user's program swaps the two."""
        call = self.checked(purpose, options, **wording)
        if call_stacks.is_ignored():
            return call
        return dataclasses.replace(call, stack=stack_when_run(self.sequence), kind=purpose)

    def stamped(self, collective: Callable[..., T], call: Call, *args: Any, **kwargs: Any) -> T:
        return stamped(self.state(), collective, call, *args, **kwargs)

    def run(
        self,
        purpose: str,
        fn: OnArrays,
        tensors: Sequence[tf.Tensor],
        dtypes: Sequence[tf.DType],
        strand: Hashable = None,
        label: str = COLLECTIVE,
    ) -> list[tf.Tensor]:
        with graphs.unrecorded(), naming.scope(purpose), session_runs.labelled(label):
            return self.sequence.call(for_this_graph(fn), tensors, dtypes, strand=strand)

    def run_alike(
        self,
        purpose: str,
        fn: OnArrays,
        tensors: Sequence[tf.Tensor],
        strand: Hashable = None,
        label: str = COLLECTIVE,
    ) -> list[tf.Tensor]:
        """Each result has the dtype and shape of its tensor."""
        if not tensors:
            return []
        results = self.run(purpose, fn, tensors, sent_dtypes(tensors), strand, label)
        return [*map(combine.shaped_like, results, tensors)]


def sent_dtypes(tensors: Sequence[tf.Tensor]) -> list[tf.DType]:
    for tensor in tensors:
        if not tensor.dtype.is_numpy_compatible:
            raise TypeError(
                f"Expected numbers, booleans or strings to send to other workers, received "
                f"dtype {tensor.dtype.name}, which has a meaning in one process only. Send "
                "the values that it holds."
            )
    return [tensor.dtype for tensor in tensors]
