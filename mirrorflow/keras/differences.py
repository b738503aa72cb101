"""Warnings for the ways in which several replicas can still differ from one device."""

import warnings
import weakref
from typing import Any

from mirrorflow.core import context
from mirrorflow.errors import DifferenceWarning

RANDOM_DRAWS = (
    "Each replica draws its own random numbers, as for Dropout. Runs repeat from the seed, but "
    "only on the same number of replicas."
)
BATCH_STATISTICS = (
    "BatchNormalization normalizes each replica's rows by their own statistics. For one device's "
    "numbers, pass `synchronized=True`."
)
COMPILED_STATISTICS = (
    "Compiled code cannot reach other replicas, so each keeps its own moving statistics in "
    "BatchNormalization, and replica 0's are saved. Turn `jit_compile` off for one set."
)
COMPILED_LOSS = (
    "Compiled code cannot reach other replicas, so each evaluates this loss on its own rows. That "
    "is exact for an unmasked mean or sum over rows. Otherwise, compute the loss uncompiled."
)
HAND_WRITTEN_LOSS = (
    "This `train_step`'s loss cannot be shown to be made of plain means and sums over the batch, "
    "so its gradients are summed over the replicas as they are. If it holds a mean, they are too "
    "large: compute it in `compute_loss` or a `keras.losses.Loss`."
)
HAND_CLIPPED = (
    "This `train_step` clips or normalizes each replica's gradients before they are summed. For "
    "one device's numbers, give the optimizer `clipnorm`, `global_clipnorm` or `clipvalue`."
)
ADDED_LOSS = (
    "A term given to `add_loss` is taken to be a mean over the batch, since it cannot be shown "
    "to be made of means and sums. To be exact, give `add_loss` one value per row, which Keras "
    "sums."
)
KEPT_TENSORS = (
    "A layer keeps tensors in its attributes, so `compute_loss` sees one replica's rows, and the "
    "results are averaged. That is exact for an unmasked mean over rows. For any other loss, "
    "return those tensors as outputs of the model."
)
DRIFT = (
    "The replicas' copies of weight {!r} have drifted apart, and replica 0's is the one saved. "
    'Create it with `aggregation="mean"` or `"sum"` to combine the replicas\' writes.'
)

_given: weakref.WeakKeyDictionary[Any, set[str]] = weakref.WeakKeyDictionary()


def warn_once(message: str, strategy: Any = None) -> None:
    """Once for each strategy; by default the current one."""
    given = _given.setdefault(strategy or context.frame().strategy, set())
    if message not in given:
        given.add(message)
        warnings.warn(message, DifferenceWarning, stacklevel=2)
