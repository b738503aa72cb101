"""The names of `tf.distribute.experimental`."""

from mirrorflow.checkpoint.preemption import PreemptionCheckpointHandler, TerminationConfig
from mirrorflow.core.options import CommunicationImplementation, CommunicationOptions, ValueContext
from mirrorflow.experimental import coordinator, partitioners
from mirrorflow.parameter_server.strategy import ParameterServerStrategy
from mirrorflow.strategy.central_storage import CentralStorageStrategy
from mirrorflow.variables.sharded import ShardedVariable

__all__ = [
    "CentralStorageStrategy",
    "CommunicationImplementation",
    "CommunicationOptions",
    "ParameterServerStrategy",
    "PreemptionCheckpointHandler",
    "ShardedVariable",
    "TerminationConfig",
    "ValueContext",
    "coordinator",
    "partitioners",
]
