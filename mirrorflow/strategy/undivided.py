"""The base of strategies whose one replica takes its input as it is."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from mirrorflow._tf.autograph import unconverted
from mirrorflow.core.options import InputContext, ValueContext
from mirrorflow.data.multi_device_iterator import require_dataset
from mirrorflow.strategy.base import Strategy


@unconverted
class UndividedStrategy(Strategy):
    def experimental_distribute_values_from_function(
        self, value_fn: Callable[[ValueContext], Any]
    ) -> Any:
        return value_fn(ValueContext())

    def experimental_distribute_dataset(self, dataset: tf.data.Dataset, options: Any = None) -> Any:
        require_dataset(dataset, "`dataset`")
        return dataset

    def distribute_datasets_from_function(
        self, dataset_fn: Callable[[InputContext], tf.data.Dataset], options: Any = None
    ) -> Any:
        dataset = dataset_fn(InputContext())
        require_dataset(dataset, "the result of `dataset_fn`")
        return dataset
