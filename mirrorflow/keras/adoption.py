"""Moves optimizers and metrics that were made outside a scope into the strategy that runs them."""

from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from mirrorflow._tf.strategies import strategy_of


def adopt(variables: Iterable[Any], strategy: Any) -> None:
    """In the strategy's scope: gives each Keras variable a distributed copy of its storage."""
    for variable in variables:
        storage = variable._value
        if storage is not None and strategy_of(storage) is not strategy:
            with tf.init_scope():
                variable._initialize(tf.identity(storage))
