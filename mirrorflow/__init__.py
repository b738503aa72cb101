"""An independent implementation of the `tf.distribute` API."""

import importlib

from mirrorflow import data, errors, experimental, testing, v1
from mirrorflow._tf.values import ValuesBase as DistributedValues
from mirrorflow.collectives.all_reduce import HierarchicalCopyAllReduce, NcclAllReduce
from mirrorflow.collectives.cross_device_ops import CrossDeviceOps, ReductionToOneDevice
from mirrorflow.core import adapters as _adapters
from mirrorflow.core.options import (
    InputContext,
    InputOptions,
    InputReplicationMode,
    ReduceOp,
    RunOptions,
)
from mirrorflow.data.dataset import DistributedDataset
from mirrorflow.data.iterator import DistributedIterator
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
from mirrorflow.strategy.one_device import OneDeviceStrategy
from mirrorflow.strategy.replica_context import ReplicaContext
from mirrorflow.variables.broadcast import broadcast_variables

__version__ = "0.1.0"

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
    "NcclAllReduce",
    "OneDeviceStrategy",
    "ReduceOp",
    "ReductionToOneDevice",
    "ReplicaContext",
    "RunOptions",
    "Strategy",
    "StrategyExtended",
    "broadcast_variables",
    "data",
    "errors",
    "experimental",
    "experimental_set_strategy",
    "get_cross_replica_context",
    "get_replica_context",
    "get_strategy",
    "has_strategy",
    "in_cross_replica_context",
    "testing",
    "v1",
]

_adapters.register(lambda: importlib.import_module("mirrorflow.keras.adapter").install())
