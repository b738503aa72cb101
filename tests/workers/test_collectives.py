"""One suite for both transports, against NumPy."""

from unittest import mock

import numpy as np
import pytest
import tensorflow as tf

import mirrorflow
from mirrorflow.errors import ContextError, ReplicaMismatchError
from tests.support import as_lists, local, rank, replica, replica_id
from tests.workers.support import everywhere, joined, on, on_each_shape, on_two, worker

NUMBERS = """float16 bfloat16 float32 float64 complex64 complex128 int8 int16 int32 int64 uint8
    uint16 uint32 uint64""".split()  # noqa: SIM905
# They travel in the header, in a pack, and alone.
SIZES = (0, 3, 5000, 140_000)


def both_ways(fn):
    return fn(), tf.function(fn)()


def first(strategy, value):
    return strategy.experimental_local_results(value)[0]


@everywhere
def test_who_is_who(job, where):
    def work(strategy):
        resolver, extended = strategy.cluster_resolver, strategy.extended
        made = strategy.experimental_distribute_values_from_function(
            lambda context: (context.replica_id_in_sync_group, context.num_replicas_in_sync)
        )
        return {
            "task": (resolver.task_type, resolver.task_id),
            "tasks": resolver.cluster_spec().num_tasks("worker"),
            "chief": (extended.should_checkpoint, extended.should_save_summary),
            "ids": local(strategy, strategy.run(replica_id)),
            "made": [*strategy.experimental_local_results(made)],
            "replicas": strategy.num_replicas_in_sync,
            "transport": extended._team.workers.transport,
        }

    for index, result in enumerate(job(work)):
        ids = [*range(index * job.devices, (index + 1) * job.devices)]
        assert result == {
            "task": ("worker", index),
            "tasks": job.workers,
            "chief": (index == 0, index == 0),
            "ids": ids,
            "made": [(number, job.replicas) for number in ids],
            "replicas": job.replicas,
            "transport": where.split("-")[1],
        }


def numbers(replica_number, name, size):
    values = np.random.default_rng([replica_number, size]).integers(0, 30, size)
    scale = 1 + 2j if "complex" in name else 2**58 if name == "uint64" else 1
    return np.multiply(values.astype(tf.as_dtype(name).as_numpy_dtype), scale).astype(
        tf.as_dtype(name).as_numpy_dtype
    )


@pytest.mark.sampled(1)
@everywhere
def test_sums_of_every_dtype_and_size(job):
    cases = [(name, size) for name in NUMBERS for size in SIZES]
    count = job.replicas

    def work(strategy):
        wanted = [sum(numbers(r, *case) for r in range(count)) for case in cases]
        values = strategy.experimental_distribute_values_from_function(
            lambda c: [tf.constant(numbers(c.replica_id_in_sync_group, *case)) for case in cases]
        )
        small = [value for value, case in zip(values, cases, strict=True) if case[1] == 3][:4]

        def reduce(values):
            return strategy.run(lambda own: replica().all_reduce("SUM", own), (values,))

        for results in reduce(values), tf.function(reduce)(values), strategy.reduce("SUM", values):
            for copies in strategy.experimental_local_results(results):
                for case, got, want in zip(cases, copies, wanted, strict=True):
                    assert got.dtype == case[0]
                    assert np.array_equal(got.numpy(), want.astype(got.numpy().dtype)), case
        flags = strategy.run(lambda: replica().all_reduce("SUM", tf.stack([rank() == 1, False])))
        return as_lists([first(strategy, reduce(small)), first(strategy, flags)])

    small = [sum(numbers(r, name, 3) for r in range(count)).tolist() for name in NUMBERS[:4]]
    assert job(work) == [[small, [True, False]]] * job.workers


@everywhere
def test_sums_are_equal_to_the_last_bit(job):
    def work(strategy):
        values = [tf.random.normal([size]) for size in SIZES]
        return [mean.numpy().tobytes() for mean in strategy.reduce("MEAN", values)]

    chiefs, *others = job(work)
    assert others == [chiefs] * (job.workers - 1)


def uneven(number):
    rows = number * 700
    return {
        "numbers": tf.fill([2, rows], np.float16(number)),
        "flags": tf.fill([1, number], number == 1),
        "complex": tf.fill([1, number], np.complex64(number * 1j)),
        "text": tf.constant([[b"a\0" * number, b"", "é".encode()][: number + 1]]),
    }


@everywhere
def test_uneven_gathers(job):
    def work(strategy):
        inside = both_ways(lambda: strategy.run(lambda: replica().all_gather(uneven(rank()), 1)))
        outside = both_ways(lambda: strategy.gather(strategy.run(lambda: uneven(rank())), -1))
        return as_lists([*(copy for r in inside for copy in strategy.unwrap(r)), *outside])

    parts = [uneven(number) for number in range(job.replicas)]
    wanted = as_lists(tf.nest.map_structure(lambda *column: tf.concat(column, 1), *parts))
    assert job(work) == [[wanted] * (2 * job.devices + 2)] * job.workers


@pytest.mark.sampled(2)
@on_each_shape
def test_composite_tensors(job):
    def own():
        slices = tf.IndexedSlices(tf.ones([rank(), 2]), tf.range(rank()), tf.constant([4, 2]))
        ragged = tf.RaggedTensor.from_row_lengths(tf.range(rank()), [rank()])
        return slices, ragged, tf.sparse.from_dense(tf.one_hot([rank()], 4))

    def step():
        slices, ragged, sparse = own()
        mean = replica().all_reduce("MEAN", slices)
        return mean, replica().all_gather(ragged, 0), replica().all_gather(sparse, 0)

    def work(strategy):
        return [
            (type(mean), as_lists(tf.convert_to_tensor(mean)), ragged.to_list(), as_lists(dense))
            for result in both_ways(lambda: strategy.run(step))
            for mean, ragged, sparse in strategy.experimental_local_results(result)
            for dense in [tf.sparse.to_dense(sparse)]
        ]

    count = job.replicas
    for kind, mean, ragged, dense in joined(job(work)):
        assert kind is tf.IndexedSlices
        np.testing.assert_allclose(
            mean, [[max(count - 1 - row, 0) / count] * 2 for row in range(4)]
        )
        assert ragged == [[*range(number)] for number in range(count)]
        assert dense == np.eye(count, 4).tolist()


@on_each_shape
def test_reductions_in_cross_replica_context(job):
    def work(strategy):
        def reductions():
            rows = strategy.run(lambda: tf.fill([rank()], float(rank())))
            ids = strategy.run(lambda: float(rank()) * tf.ones([]))
            merged = strategy.run(
                lambda: replica().merge_call(
                    lambda s, v: s.extended.reduce_to("SUM", v, v), (tf.ones([]),)
                )
            )
            return [
                strategy.reduce("SUM", rows, axis=0),
                strategy.reduce("MEAN", rows, axis=0),
                strategy.reduce("MEAN", ids, axis=None),
                strategy.reduce("MEAN", float(worker(strategy)), axis=None),
                strategy.reduce("MEAN", mirrored, axis=None),
                first(strategy, merged),
            ]

        with strategy.scope():
            mirrored = tf.Variable(5.0)
        return as_lists(both_ways(reductions))

    rows = np.repeat(np.arange(job.replicas), np.arange(job.replicas))
    wanted = [
        rows.sum(),
        rows.mean(),
        (job.replicas - 1) / 2,
        (job.workers - 1) / 2,
        5,
        job.replicas,
    ]
    np.testing.assert_allclose(job(work), [[wanted] * 2] * job.workers, rtol=1e-6)


@pytest.mark.sampled(1)
@on_each_shape
def test_gradients_in_nested_functions_branches_and_loops(job):
    def step():
        x = tf.cast(replica_id(), tf.float32)[None] + 1
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = tf.function(lambda: replica().all_reduce("SUM", x * x))()
            y += tf.cond(y[0] > 0, lambda: replica().all_reduce("SUM", x), lambda: x)
            _, y = tf.while_loop(
                lambda i, _: i < 2, lambda i, y: (i + 1, replica().all_reduce("MEAN", y)), (0, y)
            )
            loss = tf.reduce_sum(y) + tf.reduce_sum(replica().all_gather(x, 0))
        return loss, tape.gradient(loss, x)[0]

    def work(strategy):
        return [local(strategy, result) for result in both_ways(lambda: strategy.run(step))]

    x = np.arange(job.replicas) + 1
    wanted = np.stack([x * 0 + (x * x).sum() + 2 * x.sum(), job.replicas * (2 * x + 2)], 1)
    for index, results in enumerate(job(work)):
        own = wanted[index * job.devices : (index + 1) * job.devices]
        np.testing.assert_allclose(results, [own, own], rtol=1e-6)


@pytest.mark.sampled(1)
@on("2x1-mpi", "2x2-ring")
def test_order_holds_when_workers_trace_at_different_times(job):
    """The collectives are independent and look alike, and the workers are slow at other ones."""

    def work(strategy):
        def part(number, size):
            slow = tf.linalg.trace(tf.ones([size, size]) @ tf.ones([size, size])) * 0
            return tf.function(lambda: replica().all_reduce("MEAN", slow + number))()

        @tf.function
        def step(padding):
            sizes = [(300, 1)[(number + worker(strategy)) % 2] for number in range(6)]
            return strategy.run(lambda: [*map(part, range(6), sizes)])

        shapes = [1, 2, 1] if worker(strategy) else [1, 1, 2]
        return [as_lists(first(strategy, step(tf.zeros([n])))) for n in shapes * 3]

    assert job(work) == [[[*range(6)]] * 9] * job.workers


@on("2x1-ring", "3x1-mpi")
def test_workers_that_disagree_are_told_and_go_on(job):
    def work(strategy):
        odd, pack = worker(strategy) == 1, r"(, sent as float32 \[6\])?"  # NCCL takes a flat one.
        attempts = {
            rf"float32 \[2, 3\]{pack}\) from \S+ and worker 1 .*float32 \[3, 2\]": lambda: (
                strategy.reduce("SUM", tf.ones([3, 2] if odd else [2, 3]))
            ),
            "SUM reduction .* MEAN reduction": lambda: strategy.reduce(
                "MEAN" if odd else "SUM", 1.0
            ),
            "reduction .* a gather": lambda: (
                strategy.gather(tf.ones([1]), 0) if odd else strategy.reduce("SUM", 1)
            ),
            "9 values; number 7 is float32 .* number 7 is int32": lambda: strategy.reduce(
                "SUM", [*[1.0] * 7, 1 if odd else 1.0, 1.0]
            ),
        }
        for message, attempt in attempts.items():
            with pytest.raises(ReplicaMismatchError, match=message):
                attempt()
        with pytest.raises(tf.errors.InvalidArgumentError, match="same collective"):
            tf.function(lambda: strategy.reduce("SUM", tf.ones([1 + odd])))()
        return int(strategy.reduce("SUM", 1))

    assert job(work) == [job.workers] * job.workers


@on_two
def test_what_cannot_cross_processes_is_refused(job, tmp_path):
    def work(strategy):
        with pytest.raises(TypeError, match="Expected numbers to reduce"):
            strategy.reduce("SUM", tf.constant("text"))
        with pytest.raises(TypeError, match="dtype resource"):
            strategy.gather(tf.Variable(1).handle[None], 0)
        with pytest.raises(ContextError, match="uncompiled"):
            tf.function(lambda: strategy.reduce("SUM", 1.0), jit_compile=True)()
        holder = tf.Module()
        holder.total = tf.function(lambda: strategy.reduce("SUM", 1.0), input_signature=[])
        with pytest.raises(ValueError, match="wait for other workers"):
            tf.saved_model.save(holder, tmp_path / str(worker(strategy)))
        compiled = tf.function(lambda: replica().all_reduce("SUM", 1.0), jit_compile=True)
        return float(strategy.run(compiled))

    assert job(work) == [2, 2]


@pytest.mark.cpus_only
@on_two
def test_communication_options_choose_the_transport(job):
    def work(_):
        names = []
        for library in mirrorflow, tf.distribute:
            choices = library.experimental.CommunicationImplementation
            for choice in choices.AUTO, choices.RING:
                options = library.experimental.CommunicationOptions(implementation=choice)
                strategy = mirrorflow.MultiWorkerMirroredStrategy(communication_options=options)
                assert int(strategy.reduce("SUM", 1)) == 2
                names.append(strategy.extended._team.workers.transport)
        older = mirrorflow.experimental.MultiWorkerMirroredStrategy
        with pytest.raises(mirrorflow.errors.ClusterError, match="GPUs for NCCL"):
            older(mirrorflow.experimental.CollectiveCommunication.NCCL)
        return [*names, older(choices.RING).extended._team.workers.transport]

    assert job(work)[1] == ["mpi", "ring", "mpi", "ring", "ring"]


@pytest.mark.cpus_only
@on_two
def test_the_options_of_one_call_are_honoured_or_refused(job):
    def work(strategy):
        transport, options = (
            strategy.extended._team.workers._link.transport,
            mirrorflow.experimental,
        )
        values, counts = [tf.ones([1000])] * 4, []
        for hints in None, options.CollectiveHints(bytes_per_pack=8000):
            with mock.patch.object(transport, "sum", wraps=transport.sum) as spy:
                totals = strategy.run(lambda h=hints: replica().all_reduce("SUM", values, h))
            assert as_lists(totals) == [[2] * 1000] * 4
            counts.append(spy.call_count)
        packing = mirrorflow.MultiWorkerMirroredStrategy(None, options.CollectiveHints(4000))
        with mock.patch.object(transport, "sum", wraps=transport.sum) as spy:
            packing.reduce("SUM", values)
        counts.append(spy.call_count)
        ring = options.CommunicationOptions(implementation="RING")
        with pytest.raises(ValueError, match=r"transport, mpi, in the `options` .* received ring"):
            strategy.run(lambda: replica().all_gather(values[0], 0, ring))
        return counts

    assert job(work) == [[1, 2, 4]] * 2


@pytest.mark.cpus_only
@on("2x2-mpi")
def test_collectives_have_names_in_the_profiler(job, tmp_path):
    def work(strategy):
        folder = tmp_path / str(worker(strategy))
        step = tf.function(lambda x: strategy.run(lambda: replica().all_reduce("SUM", x * 2)))
        step(tf.ones([3]))
        with tf.profiler.experimental.Profile(str(folder)):
            step(tf.ones([3]))
            strategy.gather(tf.ones([3]), 0)
        (path,) = folder.rglob("*.xplane.pb")
        return path.read_bytes()

    for profile in job(work):
        assert b"mirrorflow/SUM_reduction/" in profile
        assert b"mirrorflow/SUM_all_reduce/PyFunc" in profile
        assert b"mirrorflow/gather_along_axis_0" in profile
