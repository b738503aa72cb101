"""No gradient or weight leaves the GPUs in a step of the benchmark's models."""

import functools
import math
import os
from unittest import mock

import pytest
import tensorflow as tf

import mirrorflow
from benchmarks.workloads import WORKLOADS
from tests.gpu import crossings
from tests.gpu.support import simulated_only
from tests.workers.support import on

pytestmark = simulated_only

MODELS = ["transformer", "cnn", "mlp", "recsys"]
#: The loss, its count and the like.
SCALAR_BYTES = 32


def fit(strategy, model, batch, measured, *, drop_remainder=False):
    data = tf.data.Dataset.from_tensor_slices(batch).repeat(2).batch(len(batch[0]), drop_remainder)
    model.make_train_function()
    step = model.train_function
    model.train_function = lambda iterator: measured(lambda: step(iterator))
    model.fit(data, shuffle=False, verbose=0)


def custom_loop(strategy, model, batch, measured, handle=lambda gradient: gradient):
    def on_replica(inputs, labels):
        with tf.GradientTape() as tape:
            losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, model(inputs))
            loss = tf.nn.compute_average_loss(losses, global_batch_size=len(batch[0]))
        first, *rest = tape.gradient(loss, model.trainable_variables)
        model.optimizer.apply([handle(first), *rest], model.trainable_variables)
        return loss

    with strategy.scope():
        model.optimizer.build(model.trainable_variables)
    step = tf.function(lambda shares: strategy.reduce("SUM", strategy.run(on_replica, shares)))
    data = tf.data.Dataset.from_tensor_slices(batch).repeat(2).batch(len(batch[0]))
    for shares in strategy.experimental_distribute_dataset(data):
        measured(lambda shares=shares: step(shares))


def count(strategy, name, loop, **how):
    with strategy.scope():
        model = WORKLOADS[name].compiled_model()
    batch = WORKLOADS[name].batch()
    return crossings.of_step(lambda measured: loop(strategy, model, batch, measured, **how))


def assert_stays_on_gpus(found, name, *, between_workers):
    """TensorFlow keeps int32 tensors in host memory, so a batch's ids cross a few times."""
    workload = WORKLOADS[name]
    ids = 4 * math.prod(workload.batch_shape) if workload.vocabulary else 0
    assert found.floats <= SCALAR_BYTES, "Floats cross to the host."
    assert not found.to_python, "Tensors pass through Python."
    assert found.others <= 6 * ids + 2 * SCALAR_BYTES
    assert found.nccl_ops and found.to_nccl > 100_000
    # Between 2 workers, the ring that stands in for NCCL copies each of its bytes once.
    assert found.copied - found.to_nccl * between_workers <= 3 * ids + 2 * SCALAR_BYTES


@pytest.mark.sampled(gpus=2)
@pytest.mark.parametrize("loop", [custom_loop, fit])
@pytest.mark.parametrize("name", MODELS)
def test_in_one_process(pair, name, loop):
    assert_stays_on_gpus(count(pair, name, loop), name, between_workers=False)


@pytest.mark.sampled(gpus=2)
@on("2x1-nccl")
@pytest.mark.parametrize("loop", [custom_loop, fit])
@pytest.mark.parametrize("name", MODELS)
def test_between_workers(job, name, loop):
    for found in job(lambda strategy: count(strategy, name, loop)):
        assert_stays_on_gpus(found, name, between_workers=True)


@pytest.mark.sampled(gpus=0)
@on("2x2-nccl")
@pytest.mark.parametrize(
    "loop", [custom_loop, fit, pytest.param(functools.partial(fit, drop_remainder=True), id="even")]
)
def test_with_two_gpus_in_each_worker(job, loop):
    for found in job(lambda strategy: count(strategy, "recsys", loop)):
        assert_stays_on_gpus(found, "recsys", between_workers=True)


@pytest.mark.sampled(gpus=0)
@on("2x1-nccl")
@pytest.mark.parametrize("setting", ["SHARD_OPTIMIZER", "SHARD_WEIGHTS"])
def test_pieces_of_sharded_state(job, setting):
    def work(_):
        with mock.patch.dict(os.environ, {f"MIRRORFLOW_{setting}": "on"}):
            return count(mirrorflow.MultiWorkerMirroredStrategy(), "mlp", fit)

    for found in job(work):
        assert found.floats + found.others + found.to_python <= 4 * SCALAR_BYTES
        assert found.nccl_ops > 1


def through_host(gradient):
    with tf.device("CPU:0"):
        return tf.sin(gradient)


def through_python(gradient):
    return tf.ensure_shape(tf.py_function(tf.sin, [gradient], tf.float32), gradient.shape)


@pytest.mark.sampled(gpus=1)
@pytest.mark.parametrize(
    ("detour", "finding"), [(through_python, "Python"), (through_host, "host")]
)
def test_a_gradient_that_crosses_is_found(pair, detour, finding):
    found = count(pair, "mlp", custom_loop, handle=detour)
    with pytest.raises(AssertionError, match=finding):
        assert_stays_on_gpus(found, "mlp", between_workers=False)
    first_kernel = 4 * 784 * 1024
    crossings_of_it = (found.floats + found.to_python) // first_kernel
    assert crossings_of_it == (4 if detour is through_host else 2)  # Two replicas, there and back.


@pytest.mark.sampled(gpus=0)
@on("2x1-nccl")
def test_the_host_path_between_workers_is_found(job):
    def work(_):
        ring = mirrorflow.experimental.CommunicationOptions(implementation="RING")
        return count(mirrorflow.MultiWorkerMirroredStrategy(communication_options=ring), "cnn", fit)

    for found in job(work):
        assert found.floats > 2 * 4 * 34_826  # The model's weights.
        assert not found.nccl_ops
