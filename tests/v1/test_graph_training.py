"""Training in a session gives the numbers of one device."""

import functools

import numpy as np
import pytest
import tensorflow as tf

import mirrorflow
from tests.support import STRATEGIES
from tests.v1.support import config, copies, initialize, v1

BATCH, STEPS = 7, 3
RANDOM = np.random.default_rng(0)
ROWS = {
    "features": RANDOM.normal(size=(BATCH * STEPS, 2)).astype("float32"),
    "ids": RANDOM.integers(5, size=BATCH * STEPS),
    "targets": RANDOM.normal(size=BATCH * STEPS).astype("float32"),
}
OPTIMIZERS = {
    "descent": lambda: v1.train.GradientDescentOptimizer(0.1),
    "momentum": lambda: v1.train.MomentumOptimizer(0.1, 0.9),
    "adam": lambda: v1.train.AdamOptimizer(0.1),
    "adagrad": lambda: v1.train.AdagradOptimizer(0.1),
}


def batches():
    return tf.data.Dataset.from_tensor_slices(ROWS).batch(BATCH)


def train_step(optimizer, batch):
    """The kernel has a dense gradient, and the table a sparse one."""
    kernel = v1.get_variable("kernel", [2], initializer=v1.constant_initializer([0.5, -1.0]))
    table = v1.get_variable("table", [5], initializer=v1.ones_initializer())
    outputs = tf.reduce_sum(batch["features"] * kernel, 1) + tf.gather(table, batch["ids"])
    loss = tf.reduce_sum(tf.square(outputs - batch["targets"])) / BATCH
    return optimizer.minimize(loss, v1.train.get_or_create_global_step()), loss


@functools.cache
def on_one_device(name):
    """Each step's loss, and every variable after the last step."""
    with tf.Graph().as_default(), v1.Session() as session:
        batch = v1.data.make_one_shot_iterator(batches()).get_next()
        step = train_step(OPTIMIZERS[name](), batch)
        initialize(session)
        losses = [session.run(step)[1] for _ in range(STEPS)]
        return losses, session.run({v.op.name: v for v in v1.global_variables()})


def assert_trained_like_one_device(session, name):
    expected = on_one_device(name)[1]
    # A v1 loop puts its own name before those of the optimizer's variables.
    variables = {v.op.name.removeprefix("while/"): v for v in v1.global_variables()}
    assert variables.keys() == expected.keys()
    for key, variable in variables.items():
        for copy in copies(session, variable):
            np.testing.assert_allclose(copy, expected[key], rtol=1e-5, atol=1e-6, err_msg=key)


def build(strategy, name):
    iterator = strategy.make_dataset_iterator(batches())
    with strategy.scope():
        step = functools.partial(train_step, OPTIMIZERS[name]())
        update, loss = strategy.experimental_run(step, iterator)
        return iterator, strategy.group(update), strategy.reduce("SUM", loss, None)


@pytest.mark.sampled(1, gpus=1)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizers(strategy, session, name):
    iterator, update, loss = build(strategy, name)
    initialize(session)
    session.run(iterator.initializer)
    losses = [session.run([update, loss])[1] for _ in range(STEPS)]
    np.testing.assert_allclose(losses, on_one_device(name)[0], rtol=1e-5)
    assert_trained_like_one_device(session, name)


def test_iterator_ends_and_restarts(strategy, session):
    iterator = strategy.make_dataset_iterator(tf.data.Dataset.range(5).batch(4))
    batch = strategy.gather(iterator.get_next(), 0)
    for _ in range(2):
        session.run(iterator.initialize())
        assert [session.run(batch).tolist() for _ in range(2)] == [[0, 1, 2, 3], [4]]
        with pytest.raises(tf.errors.OutOfRangeError):
            session.run(batch)


@pytest.mark.sampled(1)
@pytest.mark.parametrize("name", ["descent", "adam"])
def test_run_steps_on_iterator(strategy, session, control_flow, name):
    iterator = strategy.make_dataset_iterator(batches())
    optimizer = OPTIMIZERS[name]()

    def step(context, batch):
        update, loss = strategy.run(train_step, (optimizer, batch))
        context.set_last_step_output("loss", loss, mirrorflow.ReduceOp.SUM)
        return strategy.group(update)

    steps = strategy.extended.experimental_run_steps_on_iterator(
        step, iterator, STEPS, {"loss": tf.constant(0.0)}
    )
    initialize(session)
    session.run(iterator.initializer)
    _, outputs = session.run([steps.run_op, steps.last_step_outputs])
    np.testing.assert_allclose(outputs["loss"], on_one_device(name)[0][-1], rtol=1e-5)
    assert_trained_like_one_device(session, name)


@pytest.mark.sampled(1)
def test_monitored_session_trains_saves_and_resumes(strategy, tmp_path):
    def monitored(iterator):
        scaffold = v1.train.Scaffold(local_init_op=iterator.initializer)
        return v1.train.MonitoredTrainingSession(
            checkpoint_dir=str(tmp_path),
            scaffold=scaffold,
            config=strategy.update_config_proto(config()),
        )

    with tf.Graph().as_default():
        iterator, update, _ = build(strategy, "momentum")
        with monitored(iterator) as session:
            for _ in range(STEPS):
                session.run(update)
    with tf.Graph().as_default(), monitored(build(strategy, "momentum")[0]) as session:
        assert_trained_like_one_device(session, "momentum")


@pytest.mark.sampled(1)
def test_metrics(strategy, session):
    def measure(batch):
        labels, scores = batch["ids"] > 2, tf.sigmoid(batch["targets"])
        metrics = [
            v1.metrics.mean(batch["targets"]),
            v1.metrics.accuracy(labels, scores > 0.5),
            v1.metrics.auc(labels, scores, num_thresholds=9),
        ]
        return [value for value, _ in metrics], tf.group([update for _, update in metrics])

    expected, update_plain = measure(v1.data.make_one_shot_iterator(batches()).get_next())
    iterator = strategy.make_dataset_iterator(batches())
    values, update = strategy.experimental_run(measure, iterator)
    initialize(session)
    session.run(iterator.initializer)
    for _ in range(STEPS):
        session.run([strategy.group(update), update_plain])
    np.testing.assert_allclose(session.run(values), session.run(expected), rtol=1e-5)


def test_replicas_all_reduce(strategy, session):
    def total():
        replica = mirrorflow.get_replica_context()
        return replica.all_reduce("SUM", tf.cast(replica.replica_id_in_sync_group, tf.float32) + 1)

    count = strategy.num_replicas_in_sync
    results = session.run(strategy.experimental_local_results(strategy.run(total)))
    assert list(results) == [count * (count + 1) / 2] * count


@pytest.mark.parametrize("control_flow", ["v1"], indirect=True)
@pytest.mark.parametrize("name", [name for name in STRATEGIES if name != "default"])
def test_metric_made_in_a_v1_loop_is_fetched_after_it(session, control_flow, name):
    strategy = STRATEGIES[name]()
    iterator = strategy.make_dataset_iterator(batches())

    def step(context, batch):
        mean, update = strategy.run(v1.metrics.mean, (batch["targets"],))
        context.set_non_tensor_output("mean", mean)
        return strategy.group(update)

    steps = strategy.extended.experimental_run_steps_on_iterator(step, iterator, STEPS)
    initialize(session)
    session.run(iterator.initializer)
    session.run(steps.run_op)
    mean = session.run(steps.non_tensor_outputs["mean"])
    np.testing.assert_allclose(mean, ROWS["targets"].mean(), rtol=1e-5)
