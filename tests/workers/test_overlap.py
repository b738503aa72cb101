"""Buckets of gradients share one header and travel while the step goes on, also when it fails."""

import threading
import time
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf

import mirrorflow
from mirrorflow.errors import ReplicaMismatchError
from tests.keras.support import assert_close, build, regression
from tests.workers.support import like_one_device, on, on_two, worker
from tests.workers.test_speed import tuned

pytestmark = pytest.mark.cpus_only

#: Small, fused, summed in chunks, and empty.
SIZES = (50, 3, 70_001, 9, 0, 40)


def in_buckets(strategy, size=32, **settings):
    options = mirrorflow.experimental.CommunicationOptions(bytes_per_pack=size)
    return tuned(strategy, options, **settings)


def summing(strategy, before=lambda index, gradient: gradient):
    """A function of a factor, which sums gradients that `before` has seen, the last one first."""
    workers = strategy._team.workers

    def step(factor):
        own = [tf.range(size, dtype=tf.float32) * factor for size in SIZES]
        own = [before(index, gradient) for index, gradient in enumerate(own)]
        return workers.sum_gradients("a sum of gradients", own)

    return step


def assert_sums(totals, factor):
    for total, size in zip(totals, SIZES, strict=True):
        np.testing.assert_array_equal(total, np.arange(size) * factor)


def after(event, gradient):
    """The op is stateless, or TensorFlow would run it before every later stateful one."""

    def wait(array):
        assert event.wait(60)
        return array

    held = tf.numpy_function(wait, [gradient], tf.float32, stateful=False)
    return tf.ensure_shape(held, gradient.shape)


@on("3x1-mpi", "2x1-ring")
def test_all_buckets_share_one_header_traced_or_not(job):
    def work(strategy):
        strategy = in_buckets(strategy)
        step, turns = summing(strategy), strategy._team.workers._link._turns
        step = tf.function(step) if worker(strategy) else step
        with mock.patch.object(turns, "exchange_headers", wraps=turns.exchange_headers) as spy:
            for _ in range(2):  # The first time, the workers compare their stacks too.
                spy.reset_mock()
                totals = step(tf.constant(1.0 + worker(strategy)))
        return [total.numpy() for total in totals], spy.call_count

    for totals, headers in job(work):
        assert_sums(totals, sum(range(job.workers + 1)))
        assert headers == 1


@pytest.mark.sampled(0)
@on("3x1-mpi")
def test_random_buckets_are_summed_exactly(job):
    def gradients(seed, rank):
        shared, own = np.random.default_rng(seed), np.random.default_rng([seed, rank])
        dtypes = shared.choice(["float16", "float32", "float32", "float64", "complex64"], 40)
        sizes = shared.choice([0, 1, 7, 300, 20_000, 80_000], 40)
        return [own.integers(-9, 9, [n, 1]).astype(d) for n, d in zip(sizes, dtypes, strict=True)]

    def work(strategy):
        for seed, size in enumerate([1, 1000, 400_000]):
            workers = in_buckets(strategy, size)._team.workers
            own = [*map(tf.constant, gradients(seed, workers.rank))]
            totals = tf.function(workers.sum_gradients)("a sum of gradients", own)
            everyones = zip(*(gradients(seed, rank) for rank in range(3)), strict=True)
            for total, terms in zip(totals, everyones, strict=True):
                np.testing.assert_array_equal(total, sum(terms), strict=True)

    job(work)


@on_two
def test_a_bucket_is_summed_before_the_last_gradient_exists(job):
    def work(strategy):
        strategy, summed = in_buckets(strategy), threading.Event()
        transport = strategy._team.workers._link.transport
        original = transport._summing

        def spy(values, tag):
            total = yield from original(values, tag)
            if len(values) == max(SIZES):
                summed.set()
            return total

        step = summing(strategy, lambda i, gradient: gradient if i else after(summed, gradient))
        with mock.patch.object(transport, "_summing", spy):
            return [total.numpy() for total in tf.function(step)(tf.constant(1.0))]

    for totals in job(work):
        assert_sums(totals, 2)


@on("3x1-mpi", "2x1-ring")
def test_workers_stay_in_step_when_a_step_fails_between_buckets(job):
    def work(strategy):
        strategy, outcomes = in_buckets(strategy), []
        failing = tf.Variable(-1)

        def before(index, gradient):
            # Unlike an assertion, this is no op that later collectives wait for.
            return gradient + tf.gather([0.0], tf.cast(failing == index, tf.int32))

        step = tf.function(summing(strategy, before))
        # On all workers at different buckets, and then on one at its first and its last.
        for places in (0, 3, 5), (-1, 5, -1), (-1, 0, -1):
            failing.assign(places[worker(strategy)])
            with pytest.raises(tf.errors.InvalidArgumentError) as raised:
                step(tf.constant(7.0))
            is_ours = isinstance(raised.value, ReplicaMismatchError)
            outcomes.append(is_ours and "the step of worker 1 failed" in str(raised.value))
            failing.assign(-1)
            assert_sums(step(tf.constant(1.0)), strategy.num_replicas_in_sync)
        return outcomes

    for rank, outcomes in enumerate(job(work)):
        assert outcomes == [False, rank != 1, rank != 1]


@on_two
def test_another_threads_collective_waits_for_the_step(job):
    def work(strategy):
        strategy, asked, shared = in_buckets(strategy), threading.Event(), []
        workers = strategy._team.workers

        def share():
            while workers._link._turns.unfinished is None:
                time.sleep(0.001)
            threading.Timer(0.1, asked.set).start()
            shared.extend(workers.share("a message", workers.rank))

        step = summing(strategy, lambda i, gradient: gradient if i else after(asked, gradient))
        thread = threading.Thread(target=share)
        thread.start()
        totals = [total.numpy() for total in tf.function(step)(tf.constant(1.0))]
        thread.join()
        return totals, shared

    for totals, shared in job(work):
        assert_sums(totals, 2)
        assert shared == [0, 1]


@on_two
def test_workers_with_other_buckets_get_an_error_before_any_is_sent(job):
    def work(strategy):
        workers = in_buckets(strategy)._team.workers
        own = [tf.ones([20 + workers.rank]), tf.ones([20])]
        with pytest.raises(ReplicaMismatchError, match=r"float32 \[20\].*float32 \[21\]"):
            tf.function(workers.sum_gradients)("a sum of gradients", own)
        return workers.share("a message", 1)

    assert job(work) == [[1, 1]] * 2


@pytest.mark.sampled(0)
@on("2x2-mpi")
def test_fit_in_many_buckets_matches_one_device(job):
    def work(strategy):
        model = build(in_buckets(strategy), optimizer=keras.optimizers.Adam)
        history = model.fit(*regression(42), batch_size=16, epochs=2, shuffle=False, verbose=0)
        return model.get_weights(), history.history

    like_one_device(job, work)


@on("3x1-mpi")
def test_compressed_buckets_stay_equal_on_all_workers(job):
    def work(strategy):
        step = summing(in_buckets(strategy, compression="bfloat16"))
        return [total.numpy() for total in tf.function(step)(tf.constant(0.1))]

    chiefs, *others = job(work)
    assert_close(chiefs, [np.arange(size) * 0.3 for size in SIZES], rtol=2**-7)
    for totals in others:
        assert_close(totals, chiefs, rtol=0, atol=0)
