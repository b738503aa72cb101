"""NCCL between workers."""

import os
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf

import mirrorflow
from mirrorflow.errors import ClusterError, ReplicaMismatchError
from tests import simulated_gpu
from tests.gpu.support import memory_of, simulated_only
from tests.support import as_lists, devices, local, replica
from tests.workers.support import on, worker

DTYPES = "float32", "bfloat16", "float64", "int64"


def summed(strategy, values):
    return strategy.run(lambda: replica().all_reduce("SUM", values))


@simulated_only
@pytest.mark.sampled(gpus=1)
@on("2x2-nccl", "3x1-nccl", "2x1-nccl")
def test_floats_go_through_it_and_half_precision_as_float32(job):
    def bytes_sent(strategy, run):
        sent = {}
        for name in "float64", "float32", "float16", "bfloat16", "int64", "int32":
            before = simulated_gpu.nccl_bytes()
            results = strategy.experimental_local_results(run(strategy, tf.ones([5, 2], name)))
            assert as_lists(results) == ([[strategy.num_replicas_in_sync] * 2] * 5,) * len(results)
            assert "int" in name or [*map(memory_of, results)] == devices(len(results))
            sent[name] = (simulated_gpu.nccl_bytes() - before) // 10
        return sent

    want = {"float64": 8, "float32": 4, "float16": 4, "bfloat16": 4, "int64": 0, "int32": 0}
    sent = job(
        lambda strategy: [bytes_sent(strategy, run) for run in (summed, tf.function(summed))]
    )
    assert sent == [[want, want]] * job.workers


@on("2x1-nccl")
def test_sums_of_many_shapes_in_any_order(job):
    shapes = [(600, 2), (600, 3), (2, 600), (1200,), (0, 2), (), (1,), (600, 2)]

    def work(strategy):
        random = np.random.default_rng(0)
        for step in summed, tf.function(summed):
            for count in 1, 1, 1, 1, 3, 8:
                arrays = [random.random(shapes[i]) for i in random.permutation(8)[:count]]
                (totals,) = local(strategy, step(strategy, [*map(tf.constant, arrays)]))
                assert totals == [(2 * array).tolist() for array in arrays]

    job(work)


@on("2x1-nccl")
def test_workers_that_disagree_are_told_before_it_starts(job):
    def work(strategy):
        odd = worker(strategy)

        def on_own_device():
            with tf.device("CPU:0" if odd else "GPU:0"):
                return replica().all_reduce("SUM", tf.ones([9]))

        with pytest.raises(ReplicaMismatchError, match=r"\[2, 3\].*\[3, 2\]"):
            summed(strategy, tf.ones([3, 2] if odd else [2, 3]))
        with pytest.raises(ReplicaMismatchError, match="on a GPU"):
            strategy.run(on_own_device)
        return as_lists(summed(strategy, tf.ones([1])))

    assert job(work) == [[2], [2]]


@pytest.mark.sampled(gpus=0)
@on("2x2-nccl")
def test_a_sum_from_a_workers_second_gpu(job):
    def work(strategy):
        def step():
            with tf.device("GPU:1"):
                return replica().all_reduce("SUM", tf.ones([2]))

        return [local(strategy, strategy.run(run)) for run in (step, tf.function(step))]

    assert job(work) == [[[[4, 4]] * 2] * 2] * 2


@on("2x1-nccl")
def test_the_ring_beside_it_and_compression_that_it_cannot_do(job):
    def work(_):
        ring = mirrorflow.experimental.CommunicationOptions(implementation="RING")
        with mock.patch.dict(os.environ, MIRRORFLOW_COMPRESSION="bfloat16"):
            with pytest.raises(ClusterError, match="off or float16 in MIRRORFLOW_COMPRESSION"):
                mirrorflow.MultiWorkerMirroredStrategy()
            strategy = mirrorflow.MultiWorkerMirroredStrategy(communication_options=ring)
        return as_lists(summed(strategy, tf.ones([1])))

    assert job(work) == [[2], [2]]


@pytest.mark.sampled(gpus=1)
@on("2x2-nccl", "3x1-nccl", "2x1-nccl")
def test_gathers_of_uneven_and_empty_parts(job):
    def part(rank, rows, dtype):
        return tf.cast(tf.fill([rank * rows, 3], rank + 1), dtype)

    def work(strategy):
        def on_replica(rows):
            own = replica().replica_id_in_sync_group
            return [replica().all_gather(part(own, rows, dtype), 0) for dtype in DTYPES]

        def step(rows):
            return strategy.run(on_replica, (rows,))

        traced = tf.function(step)
        for run, rows in (step, 2), (traced, 2), (traced, 0), (traced, 37):
            ranks = range(strategy.num_replicas_in_sync)
            whole = as_lists(tf.concat([part(rank, rows, "int32") for rank in ranks], 0))
            for wholes in local(strategy, run(tf.constant(rows))):
                assert wholes == [whole] * len(DTYPES)

    job(work)


@on("2x1-nccl")
def test_workers_may_run_one_sum_eagerly_traced_or_in_a_loop(job):
    def work(strategy):
        def step(values):
            return summed(strategy, [values, tf.ones([2])])

        @tf.function(input_signature=[tf.TensorSpec(None)])
        def twice(values):
            def body(count, values):
                return count + 1, step(values)[0]

            return tf.while_loop(lambda count, _: count < 2, body, (0, values))[1]

        results = []
        for once in step, tf.function(step):
            for values in tf.ones([3, 2]), tf.ones([0]):
                results += [twice(values) if worker(strategy) else once(once(values)[0])[0]]
        return as_lists(results)

    assert job(work) == [[[[4, 4]] * 3, []] * 2] * 2


@pytest.mark.sampled(gpus=0)
@on("2x1-nccl")
def test_a_traced_mismatch_leaves_the_workers_in_step(job):
    def work(strategy):
        step = tf.function(lambda size: summed(strategy, tf.ones([size])))
        with pytest.raises(ReplicaMismatchError, match=r"float32 \[2\].*float32 \[3\]"):
            step(tf.constant(2 + worker(strategy)))
        return as_lists(step(tf.constant(1)))

    assert job(work) == [[2], [2]]


@pytest.mark.sampled(gpus=0)
@on("2x1-nccl")
def test_no_threads_or_keys_pile_up(job):
    def work(strategy):
        def on_replica(rows):
            return replica().all_gather(tf.ones([rows]), 0), replica().all_reduce("SUM", [[1.0]])

        def counts(sizes):
            for rows in sizes:
                step(tf.constant(rows))
            keys = strategy.extended._team.workers._link.transport._keys
            return len(os.listdir("/proc/self/task")), sum(map(len, keys.values()))

        step = tf.function(lambda rows: strategy.run(on_replica, (rows,)))
        before = counts(range(1024, 2049, 8))
        return np.subtract(counts(range(1025, 2049, 4)), before).tolist()

    for threads, keys in job(work):
        assert threads <= 2  # Pools start their threads on demand.
        assert keys == 0
