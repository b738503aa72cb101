"""TensorFlow's strategy base classes, with the private hooks that it and Keras call."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from mirrorflow._tf import stack


class StrategyBase(tf.distribute.Strategy):
    _scale_loss_for_estimator = False
    _should_use_with_coordinator = False

    def __init__(self) -> None:
        """TensorFlow's constructor only sets up its own implementation."""
        self._identity = object()

    def _finish_steps(self) -> None:
        """Waits for steps that run elsewhere, so that the variables are at rest."""


class ExtendedBase(tf.distribute.StrategyExtended):
    _global_batch_size = True
    _retrace_functions_for_each_device = True

    def __init__(self, strategy: Any) -> None:
        self._strategy = strategy

    def _container_strategy(self) -> Any:
        return self._strategy

    def _use_merge_call(self) -> bool:
        # Where replicas can meet, tf_keras must make them: it sums logs that each replica
        # computed for itself, and each would advance a centrally stored step counter.
        # Elsewhere, our `all_reduce` and `update` work in replica context.
        peers = getattr(stack.top(), "peers", None)
        return peers is not None and peers.size > 1 and peers.can_merge()

    def _in_multi_worker_mode(self) -> bool:
        """Libraries ask this before they leave a file to the chief."""
        return workers_of(self._strategy) is not None

    @property
    def _task_id(self) -> int | None:
        workers = workers_of(self._strategy)
        return None if workers is None else int(workers.rank)

    def _replica_ctx_all_reduce(self, reduce_op: Any, value: Any, options: Any = None) -> Any:
        return tf.distribute.get_replica_context().all_reduce(reduce_op, value, options)

    def _local_results(self, value: Any) -> Any:
        return self._strategy.experimental_local_results(value)

    @property
    def _devices(self) -> Sequence[str]:
        devices: Sequence[str] = self.worker_devices
        return devices


class ReplicaContextBase(tf.distribute.ReplicaContext):
    def __init__(self, replica_id: int) -> None:
        self._replica_id_in_sync_group = replica_id

    @property
    def _local_replica_id(self) -> int:
        return self._replica_id_in_sync_group % len(self.strategy._team.devices)


def stored_in(owner: Any) -> Any:
    """The variable that a Keras variable wraps. Anything else stands for itself."""
    return getattr(owner, "_value", owner)


def strategy_of(variable: Any) -> Any:
    """The strategy in whose scope a variable was made, or None."""
    return getattr(variable, "_distribute_strategy", None)


def workers_of(strategy: Any) -> Any:
    """The `Workers` of a strategy of ours that spans several processes, or else None."""
    return strategy._team.workers if isinstance(strategy, StrategyBase) else None


def identity_of(strategy: StrategyBase) -> object:
    """Stands for a strategy in a trace cache, without keeping it alive."""
    return strategy._identity
