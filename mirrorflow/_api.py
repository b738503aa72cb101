"""The public names. The package root imports them, and so TensorFlow, on first use."""

from mirrorflow import (
    checkpoint,
    cluster_resolver,
    coordinator,
    data,
    errors,
    experimental,
    testing,
    v1,
)
from mirrorflow._tf.values import ValuesBase as DistributedValues
from mirrorflow.cluster.server import Server
from mirrorflow.collectives.cross_device_ops import CrossDeviceOps, ReductionToOneDevice
from mirrorflow.collectives.local.all_reduce import HierarchicalCopyAllReduce
from mirrorflow.collectives.local.nccl import NcclAllReduce
from mirrorflow.core.options import (
    InputContext,
    InputOptions,
    InputReplicationMode,
    ReduceOp,
    RunOptions,
)
from mirrorflow.data.dataset import DistributedDataset
from mirrorflow.data.iterators.base import DistributedIterator
from mirrorflow.parameter_server.strategy import ParameterServerStrategy
from mirrorflow.spawning.interactive import spawn
from mirrorflow.strategy.base import Strategy
from mirrorflow.strategy.current import (
    experimental_set_strategy,
    get_cross_replica_context,
    get_replica_context,
    get_strategy,
    has_strategy,
    in_cross_replica_context,
)
from mirrorflow.strategy.extended import StrategyExtended
from mirrorflow.strategy.mirrored import MirroredStrategy
from mirrorflow.strategy.multi_worker import MultiWorkerMirroredStrategy
from mirrorflow.strategy.one_device import OneDeviceStrategy
from mirrorflow.strategy.replica_context import ReplicaContext
from mirrorflow.variables.broadcast import broadcast_variables

# Without `keras`, which in a star import would hide the real one.
__all__ = [
    "CrossDeviceOps",
    "DistributedDataset",
    "DistributedIterator",
    "DistributedValues",
    "HierarchicalCopyAllReduce",
    "InputContext",
    "InputOptions",
    "InputReplicationMode",
    "MirroredStrategy",
    "MultiWorkerMirroredStrategy",
    "NcclAllReduce",
    "OneDeviceStrategy",
    "ParameterServerStrategy",
    "ReduceOp",
    "ReductionToOneDevice",
    "ReplicaContext",
    "RunOptions",
    "Server",
    "Strategy",
    "StrategyExtended",
    "broadcast_variables",
    "checkpoint",
    "cluster_resolver",
    "coordinator",
    "data",
    "errors",
    "experimental",
    "experimental_set_strategy",
    "get_cross_replica_context",
    "get_replica_context",
    "get_strategy",
    "has_strategy",
    "in_cross_replica_context",
    "spawn",
    "testing",
    "v1",
]
