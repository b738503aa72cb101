"""What is saved does not depend on how it was trained."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import mirrorflow
from tests.keras.support import (
    assert_close,
    assert_copies_equal,
    build,
    network,
    regression,
    scope,
    train,
)
from tests.support import (
    as_lists,
    central,
    device,
    devices,
    local,
    mirrored,
    replica_id,
    run_script,
)
from tests.variables.support import ON_READ, Aggregation, make

PLACES = {
    "plain": lambda: None,
    "one_device": lambda: mirrorflow.OneDeviceStrategy(device(1)),
    "mirrored_2": mirrored,
    "mirrored_4": lambda: mirrored(4),
    "central": central,
    "tf": lambda: tf.distribute.MirroredStrategy(devices(2), tf.distribute.ReductionToOneDevice()),
}
ASYNC = tf.train.CheckpointOptions(enable_async=True)


def state(strategy, weight=0.0):
    with scope(strategy):
        return {
            "weight": tf.Variable([weight, weight]),
            "word": tf.Variable("word" if weight else ""),
            "sum": tf.Variable(0.0, synchronization=ON_READ, aggregation=Aggregation.SUM),
            "mean": tf.Variable(weight, synchronization=ON_READ, aggregation=Aggregation.MEAN),
        }


def numbers(variables):
    return {name: as_lists(variable.numpy()) for name, variable in variables.items()}


@pytest.mark.sampled(12, gpus=4)
@pytest.mark.parametrize("reader", PLACES)
@pytest.mark.parametrize("writer", PLACES)
def test_checkpoint_between_any_two(writer, reader, tmp_path):
    saved = state(PLACES[writer](), 3.0)
    saved["sum"].assign(6.0)
    path = tf.train.Checkpoint(**saved).save(tmp_path / "ckpt")
    strategy = PLACES[reader]()
    restored = state(strategy)
    tf.train.Checkpoint(**restored).restore(path).assert_consumed()
    assert numbers(restored) == {"weight": [3, 3], "word": b"word", "sum": 6, "mean": 3}
    if strategy is not None:
        assert set(map(tuple, local(strategy, restored["weight"]))) == {(3, 3)}


@pytest.mark.parametrize("strategy_of", [mirrored, central])
def test_deferred_restore(strategy_of, tmp_path):
    saved = state(None, 3.0)
    saved["sum"].assign(7.0)
    late = tf.train.Checkpoint()
    status = late.read(tf.train.Checkpoint(**saved).write(tmp_path / "ckpt"))
    restored = state(strategy_of(4))
    for name, variable in restored.items():
        setattr(late, name, variable)
    status.assert_consumed()
    assert numbers(restored) == numbers(saved)


def test_deferred_restore_of_v1_slots(pair, tmp_path):
    """Slots start from the checkpoint, without ever holding their own initial value."""

    def step(strategy, path=None):
        with scope(strategy):
            weight, optimizer = tf.Variable(1.0), tf.compat.v1.train.MomentumOptimizer(1.0, 0.5)
            checkpoint = tf.train.Checkpoint(weight=weight, optimizer=optimizer)
            if path:
                checkpoint.read(path)
        strategy = strategy or mirrorflow.get_strategy()
        gradient = 1 / strategy.num_replicas_in_sync
        strategy.run(lambda: optimizer.apply_gradients([(tf.constant(gradient), weight)]))
        return checkpoint

    path = step(pair).write(tmp_path / "ckpt")
    assert float(step(mirrored(4), path).weight) == float(step(None, path).weight) == -1.5


def test_asynchronous_checkpoints_hold_the_values_at_the_call(strategy, tmp_path):
    variables = state(strategy, 3.0)
    checkpoint = tf.train.Checkpoint(**variables)
    manager = tf.train.CheckpointManager(checkpoint, tmp_path, max_to_keep=2)
    for total in (1.0, 2.0, 3.0):
        variables["sum"].assign(total)
        manager.save(options=ASYNC)
        variables["sum"].assign(-1.0)
    manager.sync()
    restored = state(None)
    for path, total in zip(manager.checkpoints, (2, 3), strict=True):
        tf.train.Checkpoint(**restored).restore(path).assert_consumed()
        assert numbers(restored) == {"weight": [3, 3], "word": b"word", "sum": total, "mean": 3}
    checkpoint.restore(manager.latest_checkpoint, options=ASYNC)
    assert float(variables["sum"]) == 3


def test_checkpoint_written_inside_a_function(pair, tmp_path):
    count = make(pair, 0, ON_READ, Aggregation.SUM)
    checkpoint = tf.train.Checkpoint(count=count)

    @tf.function
    def step():
        pair.run(lambda: count.assign_add(replica_id() + 3))
        checkpoint.write(str(tmp_path / "ckpt"))

    step()
    restored = make(mirrored(4), 0, ON_READ, Aggregation.SUM)
    tf.train.Checkpoint(count=restored).read(tmp_path / "ckpt")
    assert int(restored) == 7


def test_wrong_shape_is_refused_and_changes_nothing(pair, tmp_path):
    path = tf.train.Checkpoint(v=tf.Variable([1.0])).write(tmp_path / "ckpt")
    variable = make(pair, [2.0, 2.0], name="wide")
    with pytest.raises(ValueError, match=r"shape \(2,\).*wide.*received shape \(1,\)"):
        tf.train.Checkpoint(v=variable).read(path)
    assert local(pair, variable) == [[2, 2], [2, 2]]


def adam_model(strategy):
    return build(strategy, optimizer=lambda: keras.optimizers.Adam(0.05))


def save_in_every_format(model, folder):
    model.save(folder / "model.keras")
    model.save_weights(folder / "model.weights.h5")
    for name, options in (("ckpt", None), ("async", ASYNC)):
        checkpoint = tf.train.Checkpoint(model=model)
        checkpoint.write(folder / name, options)
        checkpoint.sync()


def load(strategy, folder, name):
    with scope(strategy):
        if name == "model.keras":
            return keras.saving.load_model(folder / name)
        model = adam_model(strategy)
        model.optimizer.build(model.trainable_weights)
    if name.endswith(".h5"):
        model.load_weights(folder / name)
    else:
        tf.train.Checkpoint(model=model).read(folder / name).expect_partial()
    return model


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    ("writer", "reader"),
    [
        ("mirrored_2", "plain"),
        ("mirrored_2", "tf"),
        ("mirrored_4", "central"),
        ("central", "mirrored_2"),
        ("one_device", "mirrored_2"),
        ("plain", "mirrored_4"),
        ("tf", "mirrored_2"),
        ("mirrored_2", "one_device"),
    ],
)
def test_keras_training_goes_on_with_its_optimizer_slots(writer, reader, tmp_path):
    x, y = regression(16)
    model = adam_model(PLACES[writer]())
    train(model, x, y, batch_size=8)
    save_in_every_format(model, tmp_path)
    want = train(model, x, y, batch_size=8)
    for name in ("model.keras", "model.weights.h5", "ckpt", "async"):
        resumed = load(PLACES[reader](), tmp_path, name)
        assert_close(train(resumed, x, y, batch_size=8), want)
        assert_copies_equal(resumed)


def test_every_format_opens_without_mirrorflow(pair, tmp_path):
    x, y = regression(16)
    hidden = lambda: (keras.layers.BatchNormalization(), keras.layers.Dropout(0.1))  # noqa: E731
    model = build(pair, lambda: network(*hidden()), keras.optimizers.Adam)
    train(model, x, y, batch_size=8)
    save_in_every_format(model, tmp_path)
    model.export(tmp_path / "export", verbose=False)
    np.savez(tmp_path / "want", x=x, rows=model(x), slot=model.optimizer.variables[-1].numpy())
    output = run_script(
        """
        import os, sys
        sys.modules["mirrorflow"] = None
        import keras, numpy as np, tensorflow as tf
        os.chdir(sys.argv[1])
        want = np.load("want.npz")
        models = [keras.saving.load_model("model.keras") for _ in range(3)]
        for model in models[1:]:
            for variable in model.weights + model.optimizer.variables:
                variable.assign(tf.zeros_like(variable))
        models[1].load_weights("model.weights.h5")
        tf.train.Checkpoint(model=models[2]).read("ckpt").expect_partial()
        exported = tf.saved_model.load("export")
        for serve in [*models, exported.serve]:
            print(np.allclose(serve(want["x"]), want["rows"], atol=1e-6))
        for model in models:
            print(np.array_equal(model.optimizer.variables[-1], want["slot"]))
        """,
        tmp_path,
    )
    assert output.split() == ["True"] * 7
