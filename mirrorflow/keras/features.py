"""What mirrorflow does for Keras, in parts that are each refused if Keras lacks what it needs.

A refusal is a wrapper on Keras's public methods, so it relies on nothing private. It raises only
in a call that would need the missing part, and everything else goes on working.
"""

import contextlib
import dataclasses
import importlib
import operator
from collections.abc import Callable, Iterable
from typing import Any

from mirrorflow._tf.strategies import StrategyBase, stored_in, strategy_of, workers_of
from mirrorflow.core import context
from mirrorflow.errors import CompatibilityError
from mirrorflow.keras import hooks, internals
from mirrorflow.keras.internals import Internal
from mirrorflow.parameter_server.strategy import ParameterServerStrategy


@dataclasses.dataclass(frozen=True)
class Feature:
    name: str
    #: The public methods of `package` through which a program uses it.
    methods: tuple[str, ...] = ()
    #: Whether a call of one of them needs it, given the object whose method it is.
    is_needed: Callable[[Any], bool] = lambda _: True
    package: str = "keras"

    def require(self) -> None:
        if self in refused:
            raise CompatibilityError(refused[self])


Needs = dict[Feature, list[Internal]]
#: Those that the installed Keras cannot have, each with its message.
refused: dict[Feature, str] = {}


def _in_scope(_: Any) -> bool:
    return isinstance(context.frame().strategy, StrategyBase)


def _is_distributed(owner: Any) -> bool:
    """For a model or an optimizer, which may be called outside the scope of its variables."""
    variables: Iterable[Any] = ()
    with contextlib.suppress(ValueError):  # `tf_keras` refuses to list those of an unbuilt model.
        variables = getattr(owner, "variables", ())
    strategies = [strategy_of(stored_in(variable)) for variable in variables]
    strategies += [context.frame().strategy, getattr(owner, "distribute_strategy", None)]
    return any(isinstance(strategy, StrategyBase) for strategy in strategies)


def _in_run(_: Any) -> bool:
    return context.peers() is not None and not context.frame().is_whole_step


def _steps_outside_fit(optimizer: Any) -> bool:
    return _is_distributed(optimizer) and not context.frame().is_whole_step


def _on_workers(_: Any) -> bool:
    return workers_of(context.frame().strategy) is not None


def _on_servers(owner: Any) -> bool:
    strategies = context.frame().strategy, getattr(owner, "distribute_strategy", None)
    return any(isinstance(strategy, ParameterServerStrategy) for strategy in strategies)


_STEPS = ("train", "test", "predict")
_OF_MODELS = (
    *(f"Model.{name}" for name in ("fit", "evaluate", "predict")),
    *(f"Model.{step}_on_batch" for step in _STEPS),
    *(f"Model.make_{step}_function" for step in _STEPS),
)
_APPLY = ("Optimizer.apply", "Optimizer.apply_gradients")
_NEXT_SEED = "random.SeedGenerator.next"

FIT = Feature("`fit`, `evaluate` and `predict` under a strategy", _OF_MODELS, _is_distributed)
OPTIMIZERS = Feature("optimizers under a strategy", ("Optimizer.build", *_APPLY), _is_distributed)
GLOBAL_SEED = Feature(
    "random numbers under a strategy", ("random.SeedGenerator.__init__", _NEXT_SEED), _in_scope
)
ADAPT = Feature(
    "`Normalization` and `Discretization` on several workers",
    ("layers.Normalization.__call__", "layers.Discretization.__call__"),
    _on_workers,
)
OPTIMIZERS_IN_RUN = Feature("an optimizer's step in your own loop", _APPLY, _steps_outside_fit)
LAYERS_IN_RUN = Feature("layers in `strategy.run`", ("Layer.__call__", "Layer.add_loss"), _in_run)
BATCH_NORMALIZATION_IN_RUN = Feature(
    "`BatchNormalization` in `strategy.run`", ("layers.BatchNormalization.__call__",), _in_run
)
SEEDS_IN_RUN = Feature("random numbers in `strategy.run`", (_NEXT_SEED,), _in_run)
SERVERS = Feature("Keras with parameter servers", ("Variable.__init__", *_OF_MODELS), _on_servers)
RESUME_FIT = Feature("`Resume` in `fit`")
RESUME_OBJECTS = Feature("`Resume` with Keras's objects")
LEGACY_FIT, LEGACY_ADAPT = (
    dataclasses.replace(one, name=f"`tf_keras`'s {one.name}", package="tf_keras")
    for one in (FIT, ADAPT)
)
_ALL = tuple(one for one in [*globals().values()] if isinstance(one, Feature))


def load(adapter: str, package: str) -> None:
    """Installs the module `adapter`, which adapts `package`. A broken package raises nothing."""
    try:
        module = importlib.import_module(adapter)
    except Exception as error:
        cause = internals.unexpected(f"the public names of `{package}`", repr(error), package)
        for feature in _ALL:
            if feature.package == package:
                _refuse(feature, cause)
    else:
        module.install()


def refuse_incomplete(needs: Needs) -> None:
    for feature, needed in needs.items():
        try:
            for internal in needed:
                internal.locate()
        except CompatibilityError as error:
            _refuse(feature, error)


def _refuse(feature: Feature, cause: CompatibilityError) -> None:
    refused[feature] = f"mirrorflow cannot support {feature.name} here. {cause}"

    def check(original: Callable[..., Any], self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if feature.is_needed(self):
            feature.require()
        return original(self, *args, **kwargs)

    for method in feature.methods:
        path, _, name = method.rpartition(".")
        try:
            owner = operator.attrgetter(path)(importlib.import_module(feature.package))
            original = getattr(owner, name)
        except Exception:  # Then no program can call it either.
            continue
        setattr(owner, name, hooks.wrapped(original, check))
