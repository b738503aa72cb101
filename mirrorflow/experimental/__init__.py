"""The names of `tf.distribute.experimental`."""

from mirrorflow.checkpoint.preemption import PreemptionCheckpointHandler, TerminationConfig
from mirrorflow.core.options import (
    CollectiveHints,
    CommunicationImplementation,
    CommunicationOptions,
    ValueContext,
)
from mirrorflow.experimental import coordinator, partitioners
from mirrorflow.parameter_server.strategy import ParameterServerStrategy
from mirrorflow.strategy.central_storage import CentralStorageStrategy
from mirrorflow.strategy.multi_worker import (
    ExperimentalMultiWorkerMirroredStrategy as MultiWorkerMirroredStrategy,
)
from mirrorflow.variables.sharded import ShardedVariable

CollectiveCommunication = CommunicationImplementation

__all__ = [
    "CentralStorageStrategy",
    "CollectiveCommunication",
    "CollectiveHints",
    "CommunicationImplementation",
    "CommunicationOptions",
    "MultiWorkerMirroredStrategy",
    "ParameterServerStrategy",
    "PreemptionCheckpointHandler",
    "ShardedVariable",
    "TerminationConfig",
    "ValueContext",
    "coordinator",
    "partitioners",
]
