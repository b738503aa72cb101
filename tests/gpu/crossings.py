"""Counts what a step takes off the GPUs or brings to them, on the graph that TensorFlow places."""

import collections
import dataclasses

import tensorflow as tf
from tensorflow.python.eager import context

from tests import simulated_gpu

NCCL_OPS = {"NcclAllReduce", "CollectiveReduceV2", "CollectiveGatherV2", "CollectiveAllToAllV2"}


@dataclasses.dataclass
class Crossings:
    """In bytes, for one step."""

    #: On edges between a GPU's memory and the host's, in either direction.
    floats: int = 0
    others: int = 0
    #: Given to Python ops on a GPU. Those on the host get theirs through an edge.
    to_python: int = 0
    #: The NCCL ops in the graph, and what they were given.
    nccl_ops: int = 0
    to_nccl: int = 0
    #: All that the devices copied to the host, also outside the graph and for NCCL's stand-in.
    copied: int = 0


def of_step(train):
    """`train(measured)` runs some steps of one new function, and one of them in `measured`."""
    crossings = Crossings()

    def measured(step):
        copied, sent = simulated_gpu.bytes_to_host(), simulated_gpu.nccl_bytes()
        result = step()
        crossings.copied = simulated_gpu.bytes_to_host() - copied
        crossings.to_nccl = simulated_gpu.nccl_bytes() - sent
        return result

    context.enable_run_metadata()
    try:
        with simulated_gpu.metering():
            train(measured)
        functions = context.export_run_metadata().function_graphs
    finally:
        context.disable_run_metadata()
    step = max(functions, key=lambda function: len(function.post_optimization_graph.node))
    _count([node for graph in step.partition_graphs for node in graph.node], crossings)
    return crossings


def _count(nodes, crossings):
    ends_on_gpus = collections.defaultdict(list)
    for node in (node for node in nodes if "GPU" in node.device):
        assert not node.op.endswith("PartitionedCall"), "A called function would go uncounted."
        crossings.nccl_ops += node.op in NCCL_OPS
        if node.op == "EagerPyFunc":
            crossings.to_python += simulated_gpu.metered_bytes(node.name)
        elif node.op in ("_Send", "_Recv"):  # `_HostSend` and `_HostRecv` use host memory.
            ends_on_gpus[node.attr["tensor_name"].s].append(node)
    for end, *other_end in ends_on_gpus.values():
        if other_end:
            continue
        size = simulated_gpu.metered_bytes(end.name)
        if tf.as_dtype(end.attr["T" if end.op == "_Send" else "tensor_type"].type).is_floating:
            crossings.floats += size
        else:
            crossings.others += size
