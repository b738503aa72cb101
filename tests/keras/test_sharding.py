"""The sharded and compiled update gives what Keras's own gives, and its state saves whole."""

import copy
import math
import pickle

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, optimizers

import mirrorflow
from mirrorflow.keras import optimizer_state
from mirrorflow.variables.spread import SpreadVariable
from tests.keras.support import (
    COMPILED,
    HAS_MUON,
    assert_close,
    assert_copies_equal,
    build,
    dataset,
    network,
    regression,
    same_as_one_device,
    scope,
    train,
)
from tests.support import central, mirrored

X, Y = regression(24)
IDS = np.abs(X * 3).astype("int32")


@pytest.fixture(autouse=True)
def forced(monkeypatch):
    monkeypatch.setenv("MIRRORFLOW_SHARD_OPTIMIZER", "on")
    monkeypatch.setenv("MIRRORFLOW_COMPILE_UPDATE", COMPILED)


def state(model):
    return [variable.numpy() for variable in [*model.weights, *model.optimizer.variables]]


def embedding():
    stack = [layers.Embedding(12, 6), layers.Flatten(), layers.Dense(2, use_bias=False)]
    return keras.Sequential([keras.Input((5,), dtype="int32"), *stack])


def adam(**options):
    return lambda: optimizers.Adam(0.01, **options)


class BuildsInItsStep(keras.Sequential):
    def train_step(self, data):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((self(data[0]) - data[1]) ** 2)
        self.own.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        return {"loss": loss}


def test_an_optimizer_that_the_step_builds():
    def job(strategy):
        model = build(strategy, lambda: BuildsInItsStep([network()]))
        with scope(strategy):
            model.own = optimizers.Adam(0.01)
        logs = train(model, X, Y, batch_size=8)
        assert optimizer_state.is_sharded(model.own) == (strategy is not None)
        return logs, [variable.numpy() for variable in model.own.variables]

    same_as_one_device(job, mirrored(2))


def same_state(data, strategy=None, **options):
    def job(strategy):
        model = build(strategy, **options)
        logs = train(model, *data, batch_size=8)
        assert_copies_equal(model)
        return logs, state(model)

    same_as_one_device(job, strategy)


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    "kind", [one for one in optimizer_state.KNOWN if HAS_MUON or one is not keras.optimizers.Muon]
)
@pytest.mark.parametrize("compiled", ["off", pytest.param("on", marks=pytest.mark.needs_xla)])
def test_every_rule_with_sparse_and_dense_gradients(kind, compiled, monkeypatch):
    monkeypatch.setenv("MIRRORFLOW_COMPILE_UPDATE", compiled)
    make, x = (network, X) if kind in optimizer_state.WHOLE_TENSOR else (embedding, IDS)
    same_state((x, Y), make=make, optimizer=lambda: kind(0.01, weight_decay=0.1))


VARIANTS = {
    "amsgrad": adam(amsgrad=True, loss_scale_factor=8.0),
    "clipnorm": adam(clipnorm=0.1),
    "accumulation": adam(gradient_accumulation_steps=2),
    "ema": adam(use_ema=True, ema_overwrite_frequency=2),
    "loss_scale": lambda: optimizers.LossScaleOptimizer(adam()()),
    "adafactor": lambda: optimizers.Adafactor(0.01),
    "nesterov": lambda: optimizers.SGD(0.05, 0.9, nesterov=True),
    "global_clipnorm": adam(global_clipnorm=0.1),
}


@pytest.mark.parametrize("name", VARIANTS)
@pytest.mark.sampled(1)
def test_options_that_need_whole_tensors(name):
    constrained = lambda: network(kernel_constraint=keras.constraints.MaxNorm(0.5))  # noqa: E731
    same_state((X, Y), make=constrained, optimizer=VARIANTS[name])


@pytest.mark.parametrize("optimizer", [adam(), lambda: optimizers.SGD(0.05)])
@pytest.mark.sampled(0)
def test_sparse_gradients_of_any_size(optimizer):
    same_state((IDS[:17], Y[:17]), make=embedding, optimizer=optimizer)


def test_central_storage_compiles_where_its_variables_are():
    same_state((X, Y), central(2), optimizer=adam())


def test_eager_steps():
    same_state((X[:8], Y[:8]), optimizer=adam(), run_eagerly=True)


def wide():
    return keras.Sequential([keras.Input((300,)), layers.Dense(256), layers.Dense(2)])


@pytest.mark.cpus_only
@pytest.mark.parametrize("replicas", [2, 3, 4])
def test_a_large_model_shards_adam_by_default(replicas, monkeypatch):
    monkeypatch.delenv("MIRRORFLOW_SHARD_OPTIMIZER")
    strategy = mirrored(replicas)
    model = build(strategy, wide, adam())
    model.optimizer.build(model.trainable_weights)
    parts = [strategy.experimental_local_results(v.value) for v in model.optimizer.variables]
    whole = sum(math.prod(variable.shape) for variable in model.optimizer.variables)
    for device, own in zip(strategy.extended.worker_devices, zip(*parts, strict=True), strict=True):
        assert sum(part.numpy().size for part in own) <= 1.2 / replicas * whole
        assert {part.device for part in own} == {device}


class Custom(optimizers.Adam):
    pass


@pytest.mark.parametrize(
    ("setting", "make", "optimizer"),
    [("auto", network, adam()), ("off", wide, adam()), ("on", wide, Custom)],
)
def test_what_stays_mirrored(setting, make, optimizer, monkeypatch):
    monkeypatch.setenv("MIRRORFLOW_SHARD_OPTIMIZER", setting)
    model = build(mirrored(2), make, optimizer)
    model.optimizer.build(model.trainable_weights)
    assert not any(isinstance(v.value, SpreadVariable) for v in model.optimizer.variables)


@pytest.mark.needs_xla
def test_each_weight_is_updated_once_in_compiled_code(pair):
    model = build(pair, wide, adam())
    gradients = [tf.ones(weight.shape) for weight in model.trainable_weights]
    step = tf.function(lambda: pair.run(model.optimizer.apply, (gradients, model.weights)))
    graph = step.get_concrete_function().graph.as_graph_def()
    compiled = [f for f in graph.library.function if f.attr["_XlaMustCompile"].b]
    # Each replica has half of the large kernel, and its own tiny tensors as one.
    assert [[node.op for node in f.node_def].count("Square") for f in compiled] == [1, 1]
    assert [node.op for node in graph.node].count("Square") == 2


@pytest.mark.needs_xla
def test_an_unsharded_update_is_compiled_too(monkeypatch):
    monkeypatch.setenv("MIRRORFLOW_SHARD_OPTIMIZER", "off")
    monkeypatch.delenv("MIRRORFLOW_COMPILE_UPDATE")
    optimizer = lambda: optimizers.SGD(0.01, 0.9, weight_decay=0.1)  # noqa: E731
    same_state((np.tile(X, 60), Y), mirrored(2), make=wide, optimizer=optimizer)


@pytest.fixture(scope="module")
def trained():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MIRRORFLOW_SHARD_OPTIMIZER", "on")
        model = build(mirrored(3), optimizer=adam())
    train(model, dataset((X, Y), 8))
    assert isinstance(model.optimizer.variables[-1].value, SpreadVariable)
    return model


def fresh(strategy):
    model = build(strategy, optimizer=adam())
    model.optimizer.build(model.trainable_weights)
    return model


@pytest.mark.parametrize("replicas", [None, 2])
def test_files_are_whole(trained, replicas, tmp_path):
    strategy = replicas and mirrored(replicas)
    path = tf.train.Checkpoint(model=trained).write(str(tmp_path / "checkpoint"))
    assert (tmp_path / "checkpoint.data-00000-of-00001").exists()
    restored = fresh(strategy)
    tf.train.Checkpoint(model=restored).read(path).assert_existing_objects_matched()
    assert_close(state(restored), state(trained), 0, 0)
    trained.save(tmp_path / "model.keras")
    with scope(strategy):
        assert_close(state(keras.saving.load_model(tmp_path / "model.keras")), state(trained), 0, 0)


def test_a_saved_model_holds_plain_whole_slots(trained, tmp_path):
    root = tf.Module()
    root.slot = slot = trained.optimizer.variables[2].value
    root.grow = tf.function(lambda: slot.assign_add(slot), input_signature=[])
    tf.saved_model.save(root, str(tmp_path))
    loaded = tf.saved_model.load(str(tmp_path))
    np.testing.assert_array_equal(loaded.slot, slot)
    np.testing.assert_array_equal(loaded.grow(), 2 * slot.numpy())


def test_a_slot_reads_and_writes_as_one_variable(pair, mode):
    slot = fresh(pair).optimizer.variables[2].value
    wanted = np.arange(20, dtype="float32").reshape(5, 4)

    def use():
        slot.assign(wanted)
        slot.scatter_add(tf.IndexedSlices(tf.ones([2, 4]), [0, 4]))
        return pair.experimental_local_results(pair.run(tf.identity, (slot,)))

    reads = mode(use)
    wanted[[0, 4]] += 1
    for value in (*reads, copy.deepcopy(slot), pickle.loads(pickle.dumps(slot))):
        np.testing.assert_array_equal(value, wanted)
    with pytest.raises(ValueError, match=r"shape \(5, 4\).*received shape \(20,\)"):
        slot.assign(wanted.ravel())
    with pytest.raises(mirrorflow.errors.ContextError, match="MIRRORFLOW_SHARD_OPTIMIZER=off"):
        _ = slot.handle


def test_a_step_outside_run():
    def job(strategy):
        model = fresh(strategy)
        with scope(strategy):
            for _ in range(2):
                model.optimizer.apply([tf.sin(weight) for weight in model.trainable_weights])
        assert_copies_equal(model)
        return state(model)

    same_as_one_device(job)


def test_a_weight_that_is_listed_twice_is_updated_twice():
    def job(strategy):
        model = build(strategy, optimizer=adam(weight_decay=5.0))
        model.optimizer.build(model.trainable_weights)
        strategy = strategy or mirrorflow.get_strategy()
        weights = model.trainable_weights + model.trainable_weights[:2]
        gradients = [tf.cos(weight) / strategy.num_replicas_in_sync for weight in weights]
        tf.function(lambda: strategy.run(model.optimizer.apply, (gradients, weights)))()
        return state(model)

    same_as_one_device(job, mirrored(2))
