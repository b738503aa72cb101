"""The names of `tf.distribute.experimental.coordinator`."""

from mirrorflow.coordinator import ClusterCoordinator, PerWorkerValues, RemoteValue

__all__ = ["ClusterCoordinator", "PerWorkerValues", "RemoteValue"]
