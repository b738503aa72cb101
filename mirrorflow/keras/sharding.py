"""Gives each replica one part of an optimizer's state, and so of its work."""

import collections
import contextlib
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf
from keras import optimizers
from keras.src.backend.common.stateless_scope import in_stateless_scope

from mirrorflow._tf import graphs
from mirrorflow._tf.strategies import StrategyBase, strategy_of
from mirrorflow.core import devices
from mirrorflow.keras.hooks import Hook
from mirrorflow.variables import layouts
from mirrorflow.variables.layouts import Pieces

#: Their rule treats each element by itself, so a tensor can be cut anywhere.
ELEMENTWISE = (
    optimizers.Adadelta,
    optimizers.Adagrad,
    optimizers.Adam,
    optimizers.Adamax,
    optimizers.AdamW,
    optimizers.Ftrl,
    optimizers.Lion,
    optimizers.Nadam,
    optimizers.RMSprop,
    optimizers.SGD,
)
#: Their rule needs the whole tensor, for its norm or as a matrix.
WHOLE_TENSOR = (optimizers.Lamb, optimizers.Muon)
KNOWN = ELEMENTWISE + WHOLE_TENSOR
#: With fewer weights, an update takes too little time to be worth sharing out or compiling.
_LARGE_MODEL = 1 << 16

_slots: "weakref.WeakKeyDictionary[Any, dict[Any, list[Any]]]" = weakref.WeakKeyDictionary()
_plans: "weakref.WeakKeyDictionary[Any, dict[Any, Pieces]]" = weakref.WeakKeyDictionary()


def storage_of(variable: Any) -> Any:
    return variable._value if isinstance(variable, keras.Variable) else variable


def gains(team: Any, weights: Sequence[Any]) -> bool:
    """Whether sharding and compiling are known to help. Neither has been measured on a GPU."""
    size = sum(weight.shape.num_elements() or 0 for weight in weights)
    return size >= _LARGE_MODEL and devices.type_of(team.devices[0]) == "CPU"


def is_sharded(optimizer: Any) -> bool:
    return optimizer in _plans


def pieces_of(optimizer: Any, variable: Any) -> Pieces | None:
    """Which replicas update which part of a weight."""
    return _plans[optimizer].get(optimizer._var_key(variable)) if optimizer in _plans else None


def slots_of(optimizer: Any, variable: Any) -> list[Any] | None:
    """The state that an elementwise rule keeps for a weight, if we saw it made."""
    return _slots[optimizer][optimizer._var_key(variable)] if optimizer in _slots else None


def for_slot(optimizer: Any, variable: Any) -> contextlib.AbstractContextManager[None]:
    """A scope whose new variables are shared out as the update of `variable` is."""
    pieces = pieces_of(optimizer, variable)
    if pieces is None:
        return contextlib.nullcontext()
    scope: contextlib.AbstractContextManager[None] = tf.variable_creator_scope(
        lambda create, **arguments: create(**arguments, layout=pieces)
    )
    return scope


def _build(original: Callable[..., Any], self: Any, variables: Any) -> None:
    """The slots of the optimizer's rule are made after this, and those of its EMA within."""
    _plans.pop(self, None)
    _slots.pop(self, None)
    original(self, variables)
    is_ours = any(isinstance(strategy_of(storage_of(v)), StrategyBase) for v in variables)
    if is_ours and type(self) in ELEMENTWISE:
        _slots[self] = collections.defaultdict(list)
    weights = [v for v in variables if not self._overwrite_variable_with_gradient(v)]
    if weights and _should_shard(self, [*map(storage_of, weights)]):
        replicas = strategy_of(storage_of(weights[0]))._team.replicas_in_sync
        plan = layouts.cut_evenly if type(self) in ELEMENTWISE else layouts.deal_whole
        pieces = plan([tuple(weight.shape) for weight in weights], replicas)
        _plans[self] = dict(zip(map(self._var_key, weights), pieces, strict=True))


def _should_shard(optimizer: Any, weights: Sequence[Any]) -> bool:
    strategy = strategy_of(weights[0])
    if not (
        type(optimizer) in KNOWN
        and isinstance(strategy, StrategyBase)
        and all(strategy_of(w) is strategy and w.shape.is_fully_defined() for w in weights)
        and not any(w.synchronization == tf.VariableSynchronization.ON_READ for w in weights)
        and not (graphs.uses_sessions() or in_stateless_scope())
    ):
        return False
    team = strategy._team
    if team.replicas_in_sync == 1 or team.shares_variables:
        return False
    if team.tuning.shard_optimizer is not None:
        return bool(team.tuning.shard_optimizer)
    return (
        team.workers is None
        and gains(team, weights)
        # It touches only the rows of a sparse gradient, and sharding would send whole tables.
        and type(optimizer) is not optimizers.Adagrad
    )


HOOKS = (Hook("optimizers.base_optimizer", "BaseOptimizer.build", _build),)
