"""The names of `tf.distribute.experimental`."""

from mirrorflow.checkpoint.preemption import PreemptionCheckpointHandler, TerminationConfig
from mirrorflow.core.options import CommunicationImplementation, CommunicationOptions, ValueContext
from mirrorflow.strategy.central_storage import CentralStorageStrategy

__all__ = [
    "CentralStorageStrategy",
    "CommunicationImplementation",
    "CommunicationOptions",
    "PreemptionCheckpointHandler",
    "TerminationConfig",
    "ValueContext",
]
