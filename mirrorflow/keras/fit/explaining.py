"""Shows how a model's step is divided."""

from typing import Any

import keras
import tensorflow as tf

from mirrorflow.data.dataset import DistributedDataset
from mirrorflow.keras import features
from mirrorflow.keras.fit import inputs
from mirrorflow.keras.fit.steps import Step, without_optionals
from mirrorflow.keras.hooks import is_replicated
from mirrorflow.partition import report


def explain(model: Any, data: Any) -> None:
    """Prints the plan of a model's step: what is split, each collective, and each fallback.

    The step is that of `fit`, or of `predict` if the model is not compiled. It is traced, and not
    run. Valid outside `run`; on several workers, all must call it.

    Args:
      model: made in the scope of a strategy with several replicas, with Keras 3 or `tf_keras`.
      data: one global batch as the step takes it, such as `(x, y)`, or a dataset or `PyDataset`
        of such batches.
    """
    if not (hasattr(model, "distribute_strategy") and is_replicated(model)):
        raise ValueError(
            f"Expected a Keras model on several replicas, received {model!r}, whose step is not "
            "divided. Create it inside `with strategy.scope():`."
        )
    strategy, is_legacy = model.distribute_strategy, not isinstance(model, keras.Model)
    (features.LEGACY_FIT if is_legacy else features.FIT).require()
    if isinstance(data, DistributedDataset):
        shares = next(iter(data))
    else:
        is_batched = isinstance(data, tf.data.Dataset) or hasattr(data, "on_epoch_end")
        shares = inputs.split(next(iter(data)) if is_batched else data, strategy)
    if model._is_compiled if is_legacy else model.compiled:
        step = Step(model, model.train_step, "fit", autograph=is_legacy)
    else:
        step = Step(model, model.predict_step, "predict", autograph=is_legacy)
    program = step.partitioned.program(without_optionals(shares))
    print(report.text(program, strategy.num_replicas_in_sync))
