"""Decides, when an optimizer is built, where its state lives. Each replica may hold one part."""

import collections
import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf
from keras import optimizers

from mirrorflow._tf import graphs, stack
from mirrorflow._tf.strategies import StrategyBase, strategy_of
from mirrorflow.core import context, devices
from mirrorflow.errors import ContextError
from mirrorflow.keras.adoption import adopt
from mirrorflow.keras.hooks import Hook
from mirrorflow.keras.internals import in_stateless_scope
from mirrorflow.strategy.base import team_of
from mirrorflow.strategy.member import Team
from mirrorflow.variables import layouts
from mirrorflow.variables.layouts import Pieces
from mirrorflow.variables.spread import SpreadVariable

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
_plans: "weakref.WeakKeyDictionary[Any, dict[Any, Pieces | None]]" = weakref.WeakKeyDictionary()


def storage_of(variable: Any) -> Any:
    return variable._value if isinstance(variable, keras.Variable) else variable


def require_in_scope(variables: Sequence[Any], strategy: Any) -> None:
    for variable in variables:
        if strategy_of(storage_of(variable)) is not strategy:
            raise ContextError(
                f"Expected variables created in the scope of {strategy!r} to train, received "
                f"{getattr(variable, 'path', variable.name)!r}, which was not. Create or load the "
                "model inside `with strategy.scope():`."
            )


def made_outside(variable: Any) -> ContextError:
    return ContextError(
        f"Expected the model to be made inside the scope of {strategy_of(storage_of(variable))!r}, "
        f"as its weight {getattr(variable, 'path', variable.name)!r} was, but the model was made "
        "outside the scope. Move `keras.Model(...)` or `keras.Sequential(...)` into "
        "`with strategy.scope():`."
    )


def gains(team: Team, weights: Sequence[Any]) -> bool:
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


def build(optimizer: Any, variables: Sequence[Any]) -> None:
    """As its first step would."""
    with keras.name_scope(optimizer.name, caller=optimizer):
        optimizer.build(list(variables))


@contextlib.contextmanager
def _in_strategy_of(optimizer: Any, variable: Any) -> Iterator[None]:
    """An optimizer belongs in its weights' strategy, wherever it was made or is built."""
    strategy = strategy_of(storage_of(variable))
    if not isinstance(strategy, StrategyBase):
        yield
        return
    with contextlib.nullcontext() if context.frame().strategy is strategy else strategy.scope():
        if optimizer._distribution_strategy is not strategy:
            adopt(optimizer.variables, strategy)
            optimizer._distribution_strategy = strategy
        yield


def _add_slot(
    original: Callable[..., Any], self: Any, reference_variable: Any, *args: Any, **kwargs: Any
) -> Any:
    """A slot is shared out as the update of its weight is."""
    pieces = pieces_of(self, reference_variable)
    with _in_strategy_of(self, reference_variable), contextlib.ExitStack() as scopes:
        if pieces is not None:
            creator = lambda create, **arguments: create(**arguments, layout=pieces)  # noqa: E731
            scopes.enter_context(tf.init_scope())  # A step's first trace may build the optimizer.
            scopes.enter_context(tf.variable_creator_scope(creator))
        slot = original(self, reference_variable, *args, **kwargs)
    if (slots := slots_of(self, reference_variable)) is not None:
        slots.append(slot)
    return slot


def _build(original: Callable[..., Any], self: Any, variables: Any) -> None:
    """The slots of the optimizer's rule are made after this, and those of its EMA within."""
    _plans.pop(self, None)
    _slots.pop(self, None)
    ours = [v for v in variables if isinstance(strategy_of(storage_of(v)), StrategyBase)]
    if ours and stack.is_in_tensorflows_default_run():
        raise made_outside(ours[0])
    with _in_strategy_of(self, next(iter(ours), None)):
        original(self, variables)
    if ours and type(self) in ELEMENTWISE:
        _slots[self] = collections.defaultdict(list)
    weights = [v for v in variables if not self._overwrite_variable_with_gradient(v)]
    if weights and _should_shard(self, [*map(storage_of, weights)]):
        pieces = _plan(self, [*map(storage_of, weights)])
        _plans[self] = dict(zip(map(self._var_key, weights), pieces, strict=True))


def _plan(optimizer: Any, weights: Sequence[Any]) -> Sequence[Pieces | None]:
    team, shapes = team_of(strategy_of(weights[0])), [tuple(weight.shape) for weight in weights]
    if team.shards_weights:
        return [layouts.of_weight(shape, team.replicas_in_sync) for shape in shapes]
    plan = layouts.cut_evenly if type(optimizer) in ELEMENTWISE else layouts.deal_whole
    return plan(shapes, team.replicas_in_sync)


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
    team = team_of(strategy)
    if team.replicas_in_sync == 1 or team.shares_variables:
        return False
    if team.shards_weights:  # The slots of other rules are sharded as weights are.
        return type(optimizer) in ELEMENTWISE and team.tuning.shard_optimizer is not False
    if team.tuning.shard_optimizer is not None:
        return bool(team.tuning.shard_optimizer)
    return (
        team.workers is None
        and gains(team, weights)
        # It touches only the rows of a sparse gradient, and sharding would send whole tables.
        and type(optimizer) is not optimizers.Adagrad
    )


def _fits_in_memory(original: Callable[..., Any], model: Any) -> Any:
    """If so, Keras puts all of a `.keras` file's weights in memory at once."""
    saved = [*model.variables, *getattr(getattr(model, "optimizer", None), "variables", ())]
    spread = (one for one in map(storage_of, saved) if isinstance(one, SpreadVariable))
    return not any(one.saves_memory for one in spread) and original(model)


SAVING_HOOK = Hook("saving.saving_lib", "is_memory_sufficient", _fits_in_memory)
HOOKS = (
    Hook("optimizers.base_optimizer", "BaseOptimizer.build", _build),
    Hook("backend.tensorflow.optimizer", "TFOptimizer.add_variable_from_reference", _add_slot),
)
