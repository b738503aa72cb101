"""The step functions of a model on several replicas. Both Keras 3 and `tf_keras` use them."""

import warnings
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from mirrorflow.core.values import PerReplica
from mirrorflow.errors import FallbackWarning
from mirrorflow.strategy.partitioned.step import PartitionedStep

_EAGER = (
    "With `run_eagerly` there is no graph to divide, so each process runs the whole batch on one "
    "device. Turn it off for speed."
)


class Step:
    """Runs `step` on the replicas' shares of a batch, and returns what one device would."""

    def __init__(
        self, model: Any, step: Callable[[Any], Any], name: str, *, autograph: bool = False
    ) -> None:
        self._model, self._runs_eagerly = model, model.run_eagerly
        self._has_warned = False
        self.partitioned = PartitionedStep(
            model.distribute_strategy,
            step,
            f"a step of `{name}`",
            compiled=bool(model.jit_compile),
            autograph=autograph,
            may_pad=any(map(_masks_zeros, model._flatten_layers())),
        )

    def __call__(self, shares: Any, element_spec: Any = None, **hints: Any) -> Any:
        shares = without_optionals(shares)
        if not (self._runs_eagerly or tf.config.functions_run_eagerly()):
            return self.partitioned(shares, element_spec, **hints)
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(_EAGER, FallbackWarning, stacklevel=2)
        return self.partitioned.eagerly(shares)


def without_optionals(batch: Any) -> Any:
    """Keras's input adapters stand an Optional in for None."""

    def without(leaf: Any) -> Any:
        first = leaf.values[0] if isinstance(leaf, PerReplica) else leaf
        return None if isinstance(first, tf.experimental.Optional) else leaf

    return keras.tree.map_structure(without, batch)


def _masks_zeros(layer: Any) -> bool:
    return bool(getattr(layer, "mask_zero", False) or getattr(layer, "mask_value", None) == 0)
