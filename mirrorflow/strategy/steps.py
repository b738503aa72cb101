"""The graph-mode training loop behind `experimental_run_steps_on_iterator`."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from mirrorflow._tf.autograph import unconverted
from mirrorflow._tf.sessions import metrics_outside_loop
from mirrorflow.core import context


@unconverted
class MultiStepContext:
    """Collects what the last of several steps produced."""

    def __init__(self, strategy: Any) -> None:
        self._strategy = strategy
        self.last_step_outputs: dict[str, Any] = {}
        self.non_tensor_outputs: dict[str, Any] = {}
        self.run_op: tf.Operation | None = None

    def set_last_step_output(self, name: str, output: Any, reduce_op: Any = None) -> None:
        """Keeps `output`, reduced if `reduce_op` is given. Valid in either context."""

        def keep(strategy: Any, value: Any) -> None:
            reduced = value if reduce_op is None else strategy.reduce(reduce_op, value, None)
            self.last_step_outputs[name] = reduced

        self._merged(keep, output)

    def set_non_tensor_output(self, name: str, output: Any) -> None:
        in_replica = context.peers() is not None

        def keep(strategy: Any, value: Any) -> None:
            results = strategy.experimental_local_results(value) if in_replica else value
            self.non_tensor_outputs[name] = results

        self._merged(keep, output)

    def _merged(self, keep: Callable[[Any, Any], None], output: Any) -> None:
        peers = context.peers()
        if peers is None:
            keep(self._strategy, output)
        else:
            peers.merge(keep, (output,), {})


def run_steps(
    strategy: Any, fn: Callable[..., Any], iterator: Any, iterations: int, initial_values: Any
) -> MultiStepContext:
    """`initial_values` holds a tensor for each replica of each output, in `tf.nest` order."""
    steps = MultiStepContext(strategy)

    def body(index: tf.Tensor, _: Any) -> Any:
        result = fn(steps, iterator.get_next())
        done = strategy.experimental_local_results(result) if result is not None else []
        with tf.control_dependencies(tf.nest.flatten(done)):
            outputs = tf.nest.flatten(steps.last_step_outputs, expand_composites=True)
            return index + 1, [tf.identity(output) for output in outputs]

    start = tf.constant(0), tf.nest.flatten(initial_values or [], expand_composites=True)
    with metrics_outside_loop(strategy.extended):
        count, outputs = tf.while_loop(
            lambda i, _: i < iterations, body, start, parallel_iterations=1
        )
    steps.run_op = tf.group(count, outputs)
    steps.last_step_outputs = tf.nest.pack_sequence_as(
        steps.last_step_outputs, outputs, expand_composites=True
    )
    return steps
