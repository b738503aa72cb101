"""Reads, copies and compiles `tf.function` objects, and sets how they are optimized."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context, def_function, lift_to_graph
from tensorflow.python.eager.polymorphic_function import concrete_function
from tensorflow.python.ops import control_flow_util, op_selector

from mirrorflow._tf import graphs, op_graphs

#: The attribute of a function's graph that holds what follows each call.
_AFTER_CALL = "_mirrorflow_after_call"


def is_plain_function(fn: Any) -> bool:
    """Whether `fn` is a `tf.function` that adds nothing but tracing to its Python body."""
    # A function without required parameters may report an empty signature that it was not given.
    return type(fn) is def_function.Function and not fn.input_signature


def is_compiled(fn: Any) -> bool:
    return isinstance(fn, def_function.Function) and bool(fn._jit_compile)


def body_of(fn: Any) -> Callable[..., Any]:
    """The Python body of a `tf.function`, converted by AutoGraph if the function would be."""
    body: Callable[..., Any] = fn.python_function
    if not fn._autograph:
        return tf.autograph.experimental.do_not_convert(body)  # type: ignore[no-any-return]
    return body


def traced_like(fn: Any, body: Callable[..., Any]) -> Callable[..., Any]:
    """A new, uncompiled `tf.function` of `body` with the tracing settings of `fn`."""
    traced: Callable[..., Any] = tf.function(
        body,
        autograph=fn._autograph,
        reduce_retracing=fn._reduce_retracing,
        experimental_autograph_options=fn._experimental_autograph_options,
    )
    return traced


def tracer(body: Callable[..., Any], *, autograph: bool) -> Any:
    """A `tf.function` that is only traced. A new variable may start from any eager tensor."""
    function = tf.function(body, autograph=autograph, reduce_retracing=True)
    function._initialize_uninitialized_variables = _initialize
    return function


def _initialize(pairs: Sequence[tuple[tf.Variable, tf.Tensor]]) -> None:
    pending = [(variable, value) for variable, value in pairs if not variable.is_initialized()]
    if not pending:
        return
    source = pending[0][1].graph
    arguments = source.inputs[: len(source.inputs) - len(source.internal_captures)]

    def assign() -> None:
        lifted = lift_to_graph.lift_to_graph(
            [value for _, value in pending],
            tf.compat.v1.get_default_graph(),
            disallowed_placeholders={tensor.op for tensor in arguments},
            add_sources=True,
            handle_captures=True,
            base_graph=source,
        )
        for variable, value in pending:
            variable.assign(lifted[value], read_value=False)

    try:
        tf.function(assign, autograph=False).get_concrete_function()()
    except op_selector.UnliftableError as error:
        raise NotImplementedError(
            "Expected variables that do not start from the batch, received one that the first step "
            "makes from its input. Create it before the step, and assign to it there."
        ) from error


def compiled_here(body: Callable[..., Any], arguments: Sequence[Any]) -> Callable[..., Any]:
    """`body` under XLA on the current device, or as it is if it uses another device's variable."""
    function = tf.function(body, jit_compile=True, autograph=False)
    concrete: Callable[..., Any] = function.get_concrete_function(*arguments)
    resources = [t for t in concrete.captured_inputs if t.dtype == tf.resource]  # type: ignore[attr-defined]
    here = tf.DeviceSpec.from_string(graphs.current_device())
    places = (tf.DeviceSpec.from_string(resource.device) for resource in resources)
    return concrete if all(place.make_merged_spec(here) == place for place in places) else body


def once_outside_xla(key: Hashable, action: Callable[[], None]) -> None:
    """Has `action` follow each call of the compiled function being traced, once for each `key`."""
    if not tf.inside_function():
        action()
        return
    graph = graphs.current_function()
    _watch_calls()
    setattr(graph, _AFTER_CALL, {**getattr(graph, _AFTER_CALL, {}), key: action})


@functools.cache
def _watch_calls() -> None:
    original = concrete_function.ConcreteFunction._call_flat

    @functools.wraps(original)
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        results = original(self, *args, **kwargs)
        for key, action in getattr(self.graph, _AFTER_CALL, {}).items():
            if _has_compiled_caller(self):
                once_outside_xla(key, action)
            else:
                action()
        return results

    concrete_function.ConcreteFunction._call_flat = call


def _has_compiled_caller(function: Any) -> bool:
    if not tf.inside_function():
        return False
    graph: Any = graphs.current_graph()
    # For the length of its call, a compiled `tf.function` marks the caller's graph as compiled.
    graph = graph.outer_graph if op_graphs.asks_for_xla(function.function_def.attr) else graph
    return bool(control_flow_util.GraphOrParentsInXlaContext(graph))


@contextlib.contextmanager
def optimized_briefly() -> Iterator[None]:
    """Functions first called here get one pass of the graph optimizer, and none meant for GPUs.

    Its time grows with the replicas, and a second pass finds next to nothing in a training step.
    """
    runtime = context.context()
    usual = runtime.function_call_options
    brief = _brief(usual.executor_type, usual.config_proto_serialized)
    runtime.function_call_options = brief
    try:
        yield
    finally:
        if runtime.function_call_options is brief:
            runtime.function_call_options = usual


@functools.lru_cache(maxsize=4)
def _brief(executor_type: str | None, serialized: bytes) -> Any:
    config = tf.compat.v1.ConfigProto.FromString(serialized)
    options = config.graph_options.rewrite_options
    options.meta_optimizer_iterations = options.meta_optimizer_iterations or options.ONE
    if not tf.config.get_visible_devices("GPU"):
        options.memory_optimization = options.memory_optimization or options.NO_MEM_OPT
        options.layout_optimizer = options.layout_optimizer or options.OFF
    return context.FunctionCallOptions(executor_type, config)
