"""Exception types. Each also derives from the built-in type that `tf.distribute` raises."""

from typing import TYPE_CHECKING

__all__ = [
    "CheckpointError",
    "ClusterError",
    "CompatibilityError",
    "CompatibilityWarning",
    "ContextError",
    "DeviceError",
    "DifferenceWarning",
    "FallbackWarning",
    "MirrorflowError",
    "ReplicaMismatchError",
    "WorkerError",
    "WorkerFailedError",
    "WorkerLostError",
    "WorkerTimeoutError",
]


class MirrorflowError(Exception):
    """Base of every exception that mirrorflow defines."""

    # AutoGraph keeps an exception's type only if it has this very constructor.
    if not TYPE_CHECKING:
        __init__ = Exception.__init__


class ContextError(MirrorflowError, RuntimeError):
    """A call was made in a context (replica, cross-replica, scope) where it has no meaning."""


class DeviceError(MirrorflowError, ValueError):
    """A device is unknown, repeated or missing."""


class ReplicaMismatchError(MirrorflowError, RuntimeError, ValueError):
    """Replicas that must act alike did not: other structures, shapes or merge points."""


class ClusterError(MirrorflowError, ValueError):
    """The description of the cluster, or a setting of the job, cannot be used."""


class WorkerError(MirrorflowError, RuntimeError):
    """Another process of the job has ended, cannot be reached, or did not come in time."""

    #: The worker at fault, if one is known.
    rank: int | None = None


class WorkerLostError(WorkerError):
    """Another worker was killed, is frozen, or is cut off by the network."""


class WorkerFailedError(WorkerError):
    """Another worker's program ended with an exception or a failing exit status."""


class WorkerTimeoutError(WorkerError):
    """Another worker never started, or did not reach a collective in time."""


class CheckpointError(MirrorflowError, ValueError):
    """A run cannot resume from its directory, or cannot save there."""


class CompatibilityError(MirrorflowError, RuntimeError):
    """The installed Keras lacks something private that the feature in use needs."""


class CompatibilityWarning(UserWarning):
    """The installed Python, TensorFlow or Keras is outside the tested range."""


class DifferenceWarning(UserWarning):
    """A model does something whose result on several replicas can differ from one device's."""


class FallbackWarning(UserWarning):
    """Much of a Keras step runs whole on every replica, or without XLA, which costs speed."""
