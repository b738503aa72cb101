"""Whole jobs: faults while NCCL's op is in a graph, and workers that start TensorFlow early."""

import re
import signal

import pytest

from tests.gpu.support import simulated_only
from tests.jobs import RUN

#: Worker 1 meets its fault between the header and NCCL's op, which worker 0 has then started.
IN_FLIGHT = """
    from mirrorflow.transports.ring import RingTransport
    strategy = mirrorflow.MultiWorkerMirroredStrategy()
    rank = strategy.cluster_resolver.task_id
    strategy._team.workers._calls.timeout = 3
    with strategy.scope():
        weight = tf.Variable([0.0, 0.0])
    steps, add_op = [], RingTransport.in_graph

    def fault(key):
        if rank == 1 and len(steps) == 2:
            {fault}
        return key

    def in_graph(self, op, operand, key, name):
        return add_op(self, op, operand, tf.numpy_function(fault, [key], tf.int32), name)

    RingTransport.in_graph = in_graph
    total = lambda: mirrorflow.get_replica_context().all_reduce("SUM", tf.ones([2]))
    step = tf.function(lambda: weight.assign_add(strategy.run(total)))
    try:
        while len(steps) < 5:
            steps.append(step())
    except Exception as error:
        print("stopped at", weight.values[0].numpy().tolist(), isinstance(error, tf.errors.OpError))
        {then}
        raise
"""
FAULTS = {
    "frozen": (f"os.kill(os.getpid(), {signal.SIGSTOP})", "WorkerLostError: .* worker 1 is frozen"),
    "late": ("time.sleep(100)", "WorkerTimeoutError: .* after 3 s"),
    "an op fails": ("raise ValueError('bad row')", "WorkerFailedError: .* worker 1 raised"),
    "killed": ("os.kill(os.getpid(), 9)", "WorkerLostError: .* but worker 1 was killed"),
}


@pytest.mark.sampled(gpus=1)
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_inside_the_op_is_named_and_changes_no_weight(start, fault):
    statement, error = FAULTS[fault]
    code, log = start(IN_FLIGHT.format(fault=statement, then="pass"), [*RUN, "-n", 2])()
    assert code != 0
    assert re.search(rf"(?m)^\[0\] mirrorflow.errors.{error}", log), log
    assert "[0] stopped at [4.0, 4.0] True" in log, log


@pytest.mark.sampled(gpus=0)
def test_a_worker_that_goes_on_after_its_op_failed_is_refused(start):
    source = IN_FLIGHT.format(fault=FAULTS["an op fails"][0], then="step()")
    code, log = start(source, [*RUN, "-n", 2])()
    assert code != 0
    assert re.search(r"\[1\] .*WorkerError: .* no longer connected: .*NCCL", log), log


EARLY = """
    from tests import simulated_gpu
    rank = json.loads(os.environ["TF_CONFIG"])["task"]["index"]
    early = tf.Variable([1.0, 2.0]) if rank in {early} else None
    strategy = mirrorflow.MultiWorkerMirroredStrategy()
    own = tf.Variable([1.0, 2.0]) if early is None else early

    def on_replica():
        context, values = mirrorflow.get_replica_context(), tf.tile(own, [50_000])
        return context.all_reduce("SUM", values), context.all_gather(values[rank:], 0)

    step = tf.function(lambda: strategy.run(on_replica))
    step()
    copied = simulated_gpu.bytes_to_host() - simulated_gpu.nccl_bytes()
    total, whole = step()
    assert simulated_gpu.bytes_to_host() - simulated_gpu.nccl_bytes() - copied < 100
    assert total.numpy().tolist() == [2, 4] * 50_000
    assert whole.numpy().tolist() == [1, 2] * 50_000 + [2] + [1, 2] * 49_999
    kinds = {{op.type for op in step.get_concrete_function().graph.get_operations()}}
    assert ("EagerPyFunc" in kinds) == (rank in {early}) != ("CollectiveReduceV2" in kinds)
"""


@simulated_only
@pytest.mark.sampled(gpus=0)
@pytest.mark.parametrize("early", [[0], [1], [0, 1], []], ids=str)
def test_python_hands_over_the_tensors_of_a_worker_that_began_early(start, early):
    """With one thread for ops, which a header's Python op holds while it waits."""
    source = EARLY.format(early=early)
    code, log = start(source, [*RUN, "-n", 2], TF_NUM_INTEROP_THREADS="1")()
    assert code == 0, log
    assert sorted(map(int, re.findall(r"Worker (\d) has used TensorFlow before", log))) == early
