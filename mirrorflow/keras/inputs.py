"""Gets every batch to the replicas."""

from collections.abc import Callable
from typing import Any

from keras.src.trainers.data_adapters.tf_dataset_adapter import TFDatasetAdapter

from mirrorflow.data.dataset import DistributedDataset, transformed
from mirrorflow.keras.adoption import adopt
from mirrorflow.keras.hooks import Hook, is_ours


def _data_adapter(original: Callable[..., Any], x: Any, *args: Any, **kwargs: Any) -> Any:
    """Keras knows a distributed dataset by its module's name, and cannot weigh its classes."""
    if not isinstance(x, DistributedDataset):
        return original(x, *args, **kwargs)
    adapted = transformed(x, lambda source: original(source, *args, **kwargs).get_tf_dataset())
    return TFDatasetAdapter(adapted)


def _before_first_step(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> None:
    """Keras would use up a batch to build the model. As on one device, the first step does."""
    if not is_ours(self):
        original(self, *args, **kwargs)
        return
    with self.distribute_strategy.scope() as strategy:
        adopt([variable for metric in self.metrics for variable in metric.variables], strategy)


HOOKS = (
    Hook("trainers.data_adapters", "get_data_adapter", _data_adapter),
    Hook("backend.tensorflow.trainer", "Trainer._maybe_symbolic_build", _before_first_step),
)
