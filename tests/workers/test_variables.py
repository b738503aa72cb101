import time

import keras
import numpy as np
import pytest
import tensorflow as tf

import mirrorflow
from mirrorflow.cluster.addresses import free_ports
from mirrorflow.errors import ReplicaMismatchError
from tests.support import as_lists, local, mirrored, rank
from tests.v1.support import config as session_config
from tests.workers.support import everywhere, joined, on, on_each_shape, on_two, worker

v1 = tf.compat.v1
ON_READ = tf.VariableSynchronization.ON_READ


def copies(variable):
    return [as_lists(copy) for copy in variable.values]


def on_read(value, aggregation):
    return tf.Variable(
        value, synchronization=ON_READ, aggregation=tf.VariableAggregation[aggregation]
    )


@pytest.mark.sampled(2)
@everywhere
def test_variables_start_from_the_chiefs_values(job):
    def work(strategy):
        own, made = worker(strategy), []

        @tf.function
        def create(argument):
            if len(made) == 5:
                made.append(tf.Variable(tf.random.normal([2])))
                made.append(tf.Variable(lambda: tf.zeros([2]) + own))
                made.append(tf.Variable(argument))

        with strategy.scope():
            for start in own + 1.5, str(own), own == 0, tf.random.normal([500]), np.zeros([0, 2]):
                made.append(tf.Variable(start))
            create(tf.constant(own + 7))
        return [*map(copies, made)]

    chiefs, *others = job(work)
    assert others == [chiefs] * (job.workers - 1)
    assert all(of_one == [of_one[0]] * job.devices for of_one in chiefs)
    assert [chiefs[i][0] for i in (0, 1, 2, 6, 7)] == [1.5, b"0", True, [0, 0], 7]


@on("3x1-mpi", "2x1-ring")
def test_all_are_told_which_variable_differs(job):
    def work(strategy):
        odd, told = worker(strategy) == 1, []
        attempts = [
            lambda: keras.layers.Dense(3 + odd, name="head").build((None, 2)),
            lambda: tf.Variable(1 if odd else 1.0, name="steps"),
            lambda: tf.Variable(0.0, name="extra") if odd else strategy.reduce("SUM", 0.0),
            lambda: tf.Variable(0.0, name="ab"[odd]),
        ]
        with strategy.scope():
            for attempt in attempts:
                with pytest.raises(ReplicaMismatchError, match="same variables") as caught:
                    attempt()
                told.append(str(caught.value))
        return told

    chiefs, *others = job(work)
    assert others == [chiefs] * (job.workers - 1)
    for message, parts in zip(
        chiefs,
        [
            ["head/kernel", "[2, 3]", "worker 1", "[2, 4]"],
            ["'steps'", "float32", "int32"],
            ["SUM reduction", "'extra'"],
            ["'a'", "'b'"],
        ],
        strict=True,
    ):
        assert all(part in message for part in parts), message


@pytest.mark.sampled(1)
@on_each_shape
def test_writes_match_one_process(job):
    def work(strategy):
        with strategy.scope():
            variables = [
                tf.Variable([1.0, 2.0], synchronization=when, aggregation=how)
                for when in (tf.VariableSynchronization.ON_WRITE, ON_READ)
                for how in tf.VariableAggregation
                if how.name != "NONE"
            ]
            count = on_read(0, "SUM")

        def step():
            for variable in variables:
                variable.assign_add([1.0, rank()])
                variable.scatter_add(tf.IndexedSlices(tf.ones([rank()]), tf.range(rank()) % 2))

        def whole():
            count.assign(7)
            for variable in variables:
                variable.assign_sub([0.5, 0.25])
                variable.scatter_max(tf.IndexedSlices([9.0], [0]))
            return [variable.read_value() for variable in [count, *variables]]

        def both():
            strategy.run(step)
            return whole()

        return as_lists([both(), tf.function(both)()])

    wanted = work(mirrored(job.replicas))
    for result in job(work):
        np.testing.assert_allclose(tf.nest.flatten(result), tf.nest.flatten(wanted), rtol=1e-6)


@on_each_shape
def test_broadcast_from_any_root(job):
    def work(strategy):
        with strategy.scope():
            variables = [tf.Variable([0.0] * 300), tf.Variable(""), on_read(0.0, "MEAN")]
            shares = on_read(0.0, "SUM")

        def drift():
            for variable in variables[0], variables[2], shares:
                variable.assign(tf.fill(variable.shape, float(rank())))
            variables[1].assign(str(rank()))

        seen = []
        for root in range(strategy.num_replicas_in_sync):
            strategy.run(drift)
            call = mirrorflow.broadcast_variables
            (tf.function(call) if root % 2 else call)([*variables, shares], root)
            assert local(strategy, shares) == local(strategy, strategy.run(rank))
            seen.append([{*np.ravel(copies(variable)).tolist()} for variable in variables])
        with pytest.raises(ValueError, match=f"from 0 to {root}"):
            mirrorflow.broadcast_variables(variables, root + 1)
        with pytest.raises(ReplicaMismatchError, match="same root"):
            mirrorflow.broadcast_variables(variables, root if worker(strategy) else 0)
        return seen

    wanted = [[{root}, {str(root).encode()}, {root}] for root in range(job.replicas)]
    assert job(work) == [wanted] * job.workers


@on("2x1-mpi", "2x2-mpi")
def test_checkpoints_hold_the_whole_and_need_only_the_chief(job, tmp_path):
    def work(strategy):
        def save(name, everyone=False):
            if everyone or not worker(strategy):
                checkpoint.write(str(tmp_path / f"{name}{worker(strategy)}"))

        with strategy.scope():
            total = on_read(1, "SUM")
        checkpoint = tf.train.Checkpoint(total=total)
        add = tf.function(lambda: strategy.run(lambda: total.assign_add(rank())))
        save("fresh")
        total.assign(7)
        save("assigned")
        add()
        save("changed", everyone=True)
        add()
        tf.function(total.read_value)()
        save("read")
        strategy.reduce("MEAN", 0.0)
        with strategy.scope():
            restored = tf.train.Checkpoint()
            restored.read(str(tmp_path / "assigned0"))
            restored.total = on_read(0, "SUM")
        return int(restored.total)

    assert job(work) == [7] * job.workers
    added = sum(range(job.replicas))
    wanted = {"fresh": job.replicas, "assigned": 7, "changed": 7 + added, "read": 7 + 2 * added}
    for name, value in wanted.items():
        plain = tf.Variable(0)
        tf.train.Checkpoint(total=plain).read(str(tmp_path / f"{name}0"))
        assert int(plain) == value, name


@pytest.mark.sampled(1)
@on("2x1-ring", "2x2-mpi")
def test_sessions(job):
    def work(strategy):
        own, root = worker(strategy), strategy.num_replicas_in_sync - 1
        config = session_config(len(strategy.extended.worker_devices))
        with tf.Graph().as_default():
            rows = tf.data.Dataset.range(8, output_type="float").batch(4)
            iterator = strategy.make_dataset_iterator(rows)
            with strategy.scope():
                weights = [v1.get_variable(f"w{i}", initializer=float(own + i)) for i in range(8)]
                late = tf.Variable(0.0, collections=[v1.GraphKeys.GLOBAL_VARIABLES], name="late")
                optimizer = v1.train.GradientDescentOptimizer(0.25)

            def step(batch):
                loss = tf.reduce_sum(tf.square(weights[0] - batch)) / 4
                with tf.control_dependencies([optimizer.minimize(loss, var_list=weights[:1])]):
                    return tf.identity(loss)

            loss = strategy.reduce("SUM", strategy.experimental_run(step, iterator))
            drift = strategy.group(strategy.run(lambda: weights[1].assign(float(rank())).op))
            hook = mirrorflow.v1.BroadcastGlobalVariablesHook(root)
            hook.begin()
            manager = mirrorflow.v1.SessionManager(local_init_op=iterator.initializer)
            start = v1.variables_initializer(weights)
            with manager.prepare_session("", start, config=config) as session:
                mirrorflow.v1.wait_for_variable_initialization(session, weights)
                started = session.run(weights)
                losses = [session.run(loss) for _ in range(2)]
                with pytest.raises(tf.errors.OutOfRangeError):
                    session.run(loss)
                session.run(drift)
                hook.after_create_session(session, None)
                return as_lists(
                    [started, losses, session.run([weights[1].values, late.is_initialized()])]
                )

    after = [(job.replicas - 1,) * job.devices, False]
    assert job(work) == [[[*range(8)], [3.5, 23.8125], after]] * job.workers


@on_two
def test_random_generator_has_a_stream_per_replica(job):
    def work(strategy):
        with strategy.scope():
            generator = tf.random.Generator.from_seed(1 + worker(strategy))
        return local(strategy, strategy.run(lambda: generator.normal([2])))

    strategy = mirrored(2)
    with strategy.scope():
        generator = tf.random.Generator.from_seed(1)
    assert joined(job(work)) == local(strategy, strategy.run(lambda: generator.normal([2])))


@on_two
def test_a_worker_waits_for_the_chief_to_initialize_a_shared_server(job):
    (port,) = free_ports(1)

    def work(strategy):
        if not worker(strategy):
            tf.distribute.Server({"ps": [f"localhost:{port}"]})
        target = f"grpc://localhost:{port}"
        with tf.Graph().as_default():
            weight = v1.get_variable("weight", initializer=3.0 + worker(strategy))
            manager = mirrorflow.v1.SessionManager(ready_op=v1.report_uninitialized_variables())
            if not worker(strategy):
                time.sleep(0.3)
                manager.prepare_session(target, weight.initializer).close()
            with v1.Session(target) as session:
                mirrorflow.v1.wait_for_variable_initialization(session, max_wait_secs=60)
            with manager.wait_for_session(target, max_wait_secs=60) as session:
                return float(session.run(weight))

    assert job(work) == [3, 3]
