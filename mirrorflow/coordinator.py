"""The names of `tf.distribute.coordinator`."""

from mirrorflow.parameter_server.coordinator import ClusterCoordinator
from mirrorflow.parameter_server.per_worker import (
    PerWorkerValues,
    experimental_get_current_worker_index,
)
from mirrorflow.parameter_server.steps import RemoteValue

#: `tf.distribute.coordinator` spells it so.
PerWorkerValue = PerWorkerValues

__all__ = [
    "ClusterCoordinator",
    "PerWorkerValue",
    "PerWorkerValues",
    "RemoteValue",
    "experimental_get_current_worker_index",
]
