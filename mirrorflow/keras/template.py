"""Traces a model's forward pass once, as a pure function that every replica calls.

The function gets the inputs, the weights' values and the replica's id as arguments. A trace that
turns out to need anything else is dropped, and each replica traces the model for itself.
"""

import collections
import contextlib
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf
from keras.src.backend.common.stateless_scope import in_stateless_scope

from mirrorflow._tf import functions, graphs, stack
from mirrorflow._tf.strategies import strategy_of
from mirrorflow.core import context
from mirrorflow.keras import layer_state
from mirrorflow.keras.hooks import Hook, others
from mirrorflow.strategy.replica_context import ReplicaContext

#: With fewer, making and inlining the function costs more than tracing again.
_FEWEST_REPLICAS = 3
_FEWEST_LAYERS = 12


class _Replica(threading.local):
    #: Shared by the replicas of one `run`. None stands for a pass that cannot be shared.
    templates: dict[Hashable, "Template | None"]
    calls: collections.Counter[int]
    tracing: "Template | None" = None


_replica = _Replica()


def carry() -> Callable[[], contextlib.AbstractContextManager[None]]:
    templates: dict[Hashable, Template | None] = {}

    @contextlib.contextmanager
    def entered() -> Iterator[None]:
        _replica.templates, _replica.calls = templates, collections.Counter()
        yield

    return entered


def being_traced() -> "Template | None":
    return _replica.tracing


class _NotShareableError(Exception):
    """The pass does something that belongs to one replica."""


class _AnyReplica:
    """Stands for the peers, of which only the number is the same for every replica."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.size_was_read = False

    def __getattr__(self, name: str) -> Any:
        raise _NotShareableError


class _AnyReplicaContext(ReplicaContext):
    def _refuse(self) -> Any:
        raise _NotShareableError

    replica_id_in_sync_group = devices = property(_refuse)


class Template:
    #: While tracing: the id of whichever replica will call the function.
    rank: tf.Tensor

    def __init__(
        self, model: Any, forward: Callable[[Any], Any], arguments: Any, size: int
    ) -> None:
        self._variables = model.variables
        self._written: list[Any] = []
        self._effects: dict[int, Callable[..., Any]] = {}
        self._operands: list[Any] = []
        frame, peers = context.frame(), _AnyReplica(size)
        anyone = frame._replace(
            replica_context=_AnyReplicaContext(frame.strategy, 0), peers=peers, trace_key=object()
        )

        def pure(inputs: Any, values: Sequence[tf.Tensor], rank: tf.Tensor) -> Any:
            self.rank = rank
            state = [*zip(self._variables, values, strict=True)]
            with (
                stack.pushed(anyone),
                keras.StatelessScope(
                    state, collect_losses=True, initialize_variables=False
                ) as scope,
            ):
                before = dict(scope.state_mapping)
                output = forward(inputs)
            if scope.losses or len(scope.state_mapping) > len(before):
                raise _NotShareableError
            self._written = [
                v for v in self._variables if scope.get_current_value(v) is not before[id(v)]
            ]
            extras = [*map(scope.get_current_value, self._written)], self._operands
            mask = getattr(output, "_keras_mask", None)
            return output, mask, tf.nest.map_structure(tf.stop_gradient, extras)

        kept = layer_state.kept_tensors()
        _replica.tracing = self
        try:
            traced = tf.function(pure, autograph=False)
            self._function = traced.get_concrete_function(*arguments)
        finally:
            _replica.tracing = None
        output, rows = self._function.structured_outputs[0], tf.nest.flatten(arguments)[0].shape[:1]
        if not (
            # Of several outputs, an unused one would give zero gradients in place of None.
            isinstance(output, tf.Tensor)
            and output.shape.rank
            and output.shape[:1] == rows
            and functions.is_pure(self._function)
            # A real write would cut the gradient, as `SpectralNormalization` relies on.
            and all(v.aggregation == "none" and v._value.dtype.is_integer for v in self._written)
            and layer_state.kept_tensors() == kept
            and not peers.size_was_read
        ):
            raise _NotShareableError
        functions.prepare_gradient(self._function)

    def afterwards(self, layer: Any, effect: Callable[..., Any], *operands: Any) -> None:
        """While tracing: has each replica call `effect` with its own values of `operands`."""
        if id(layer) in self._effects:  # Its second call would need the effect of the first.
            raise _NotShareableError
        self._effects[id(layer)] = effect
        self._operands.append(operands)

    def __call__(self, arguments: Any, peers: Any) -> tf.Tensor:
        output, mask, (values, operands) = self._function(*arguments)
        with peers.alone():
            for variable, value in zip(self._written, values, strict=True):
                variable.assign(value)
        for effect, own in zip(self._effects.values(), operands, strict=True):
            effect(*own)
        if mask is not None:
            output._keras_mask = mask
        return output


def _call(
    original: Callable[..., Any], self: Any, inputs: Any, training: Any = None, mask: Any = None
) -> Any:
    peers = others()
    if peers is None or tf.executing_eagerly() or not _is_worth_trying(self, peers):
        return original(self, inputs, training, mask)
    leaves = keras.tree.flatten(inputs)
    settings = {k: v for k, v in vars(self._get_call_context()).items() if k != "entry_layer"}
    if not (
        all(isinstance(leaf, tf.Tensor) for leaf in leaves)
        and all(part is None for part in keras.tree.flatten(mask))
        and all(isinstance(value, bool | None) for value in (training, *settings.values()))
    ):
        return original(self, inputs, training, mask)
    _replica.calls[id(self)] += 1
    specs = tuple(tf.TensorSpec(leaf.shape, leaf.dtype) for leaf in leaves)
    key = id(self), _replica.calls[id(self)], specs, training, *sorted(settings.items())

    def forward(inputs: Any) -> Any:
        return original(self, inputs, training, mask)

    if _replica.templates.get(key, True) is None:
        return forward(inputs)
    values = [tf.convert_to_tensor(variable._value) for variable in self.variables]
    arguments = inputs, values, tf.constant(peers.rank)
    if key not in _replica.templates:
        _replica.templates[key] = None
        if functions.has_plain_gradient(arguments):
            with contextlib.suppress(Exception):  # The replica's own trace raises a real fault.
                _replica.templates[key] = Template(self, forward, arguments, peers.size)
    template = _replica.templates[key]
    return template(arguments, peers) if template else forward(inputs)


def _is_worth_trying(model: Any, peers: Any) -> bool:
    strategy = context.frame().strategy
    team = strategy._team
    if (
        being_traced()
        or team.tuning.trace_once is False
        or team.shares_variables
        or len(team.devices) == 1
        or not peers.can_merge()
        or in_stateless_scope()
        or graphs.uses_sessions()
        or graphs.is_clustering()
        or any(strategy_of(variable._value) is not strategy for variable in model.variables)
    ):
        return False
    if team.tuning.trace_once:
        return True
    layers = model._flatten_layers()
    parts = [*layers, *(op for layer in layers for op in getattr(layer, "_operations", ()))]
    # The user's own Python may do what no trace shows, such as keeping a tensor in a list.
    return (
        len(team.devices) >= _FEWEST_REPLICAS
        and len(layers) >= _FEWEST_LAYERS
        and all(type(part).__module__.startswith("keras.src.") for part in parts)
        and not any(isinstance(layer, keras.layers.Lambda) for layer in layers)
    )


HOOKS = (Hook("models.functional", "Functional.call", _call),)
