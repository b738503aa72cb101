"""An export holds one plain copy, and is distributed again when loaded in a scope."""

import keras
import pytest
import tensorflow as tf
from tensorflow.core.protobuf import saved_model_pb2

import mirrorflow
from tests.keras.support import assert_close, build, regression, scope, sgd
from tests.support import as_lists, central, devices, local, mirrored, per_replica, replica
from tests.variables.support import ON_READ, Aggregation, make

SCALAR = tf.TensorSpec([], tf.float32)


class Counter(tf.Module):
    def __init__(self):
        self.weight = tf.Variable([2.0, 3.0], name="weight", aggregation=Aggregation.MEAN)
        self.calls = tf.Variable(
            0.0, name="calls", synchronization=ON_READ, aggregation=Aggregation.SUM
        )

    @tf.function(input_signature=[SCALAR])
    def __call__(self, x):
        self.calls.assign_add(1.0)
        return self.weight * x

    @tf.function(input_signature=[SCALAR])
    def shift(self, x):
        self.weight.assign_add([x, x])
        self.weight.scatter_max(tf.IndexedSlices(tf.constant([10.0]), tf.constant([0])))
        return self.weight + self.calls


def exported(strategy, folder, in_scope=False):
    with scope(strategy):
        module = Counter()
    if strategy is not None:
        strategy.run(module, (1.0,))
    with scope(strategy if in_scope else None):
        tf.saved_model.save(module, folder)
    return module


@pytest.mark.sampled(5)
@pytest.mark.parametrize("in_scope", [False, True])
def test_export_holds_one_plain_copy(strategy, in_scope, tmp_path):
    original = exported(strategy, tmp_path, in_scope)
    proto = saved_model_pb2.SavedModel.FromString((tmp_path / "saved_model.pb").read_bytes())
    graph = proto.meta_graphs[0].graph_def
    nodes = [*graph.node, *(node for fn in graph.library.function for node in fn.node_def)]
    handles = [node.attr["shared_name"].s for node in nodes if node.op == "VarHandleOp"]
    assert sorted(handles) == [b"calls", b"weight"]
    assert not [node.name for node in nodes if "CPU:1" in node.device]

    loaded, calls = tf.saved_model.load(tmp_path), strategy.num_replicas_in_sync
    assert as_lists(loaded(2.0)) == [4, 6]
    assert as_lists(loaded.shift(1.0)) == [10 + calls + 1, 4 + calls + 1]
    assert (as_lists(original.weight), float(original.calls)) == ([2, 3], calls)


def test_while_saving_a_variable_is_its_primary(pair, tmp_path):
    module, seen = tf.Module(), []
    module.v = variable = make(pair, 1.0)
    primary = variable.values[0]

    @tf.function(input_signature=[])
    def look():
        with tf.device("CPU:1"):
            seen.append([variable.handle is primary.handle, variable.device == primary.device])
            seen[-1] += [variable.packed_handle is primary.handle, variable.name == primary.name]
        return variable.assign(2.0) + 0

    module.look = look
    tf.saved_model.save(module, tmp_path)
    assert seen[-1] == [True] * 4
    assert float(tf.saved_model.load(tmp_path).look()) == 2


CROSS_REPLICA_ONLY = {
    "run": lambda strategy, v: strategy.reduce("SUM", strategy.run(lambda: v + 1), None),
    "write": lambda strategy, v: v.assign(2.0) + 0,
    "read": lambda strategy, v: v + 0,
}


@pytest.mark.parametrize("action", CROSS_REPLICA_ONLY)
def test_a_trace_that_spans_replicas_is_refused(pair, action, tmp_path):
    module = tf.Module()
    module.v = make(pair, 1.0, ON_READ, Aggregation.SUM)
    function = tf.function(lambda: CROSS_REPLICA_ONLY[action](pair, module.v))
    module.f = function.get_concrete_function()
    with pytest.raises(ValueError, match=r"SavedModel (runs on one replica|holds one)"):
        tf.saved_model.save(module, tmp_path)
    assert not (tmp_path / "saved_model.pb").exists()


def test_a_function_that_calls_run_is_refused(pair, tmp_path):
    module = tf.Module()
    module.f = tf.function(lambda: pair.run(lambda: replica().all_reduce("SUM", 1.0)), [])
    with pytest.raises(mirrorflow.errors.ContextError, match="SavedModel runs on one replica"):
        tf.saved_model.save(module, tmp_path)


def test_a_trace_made_for_a_replica_is_not_exported_wrong(pair, tmp_path):
    module = tf.Module()
    module.v = make(pair, 1.0, aggregation=Aggregation.SUM)
    module.add = tf.function(lambda x: module.v.assign_add(x) + 0)
    pair.run(lambda x: module.add(x), (per_replica(pair, 1.0, 2.0),))
    tf.saved_model.save(module, tmp_path)
    assert float(tf.saved_model.load(tmp_path).add(tf.constant(1.0))) == 5

    traces = []
    pair.run(lambda: traces.append(module.add.get_concrete_function(SCALAR)))
    module.add = traces[1]
    with pytest.raises(ValueError, match="traced for one of 2 replicas"):
        tf.saved_model.save(module, tmp_path, signatures={})


@pytest.mark.parametrize("writer", [None, mirrored])
def test_loaded_functions_use_each_replicas_own_copy(writer, tmp_path, mode):
    exported(writer and writer(), tmp_path)
    strategy = mirrored(3)
    with strategy.scope():
        loaded = tf.saved_model.load(tmp_path)
    before = float(loaded.calls)
    assert before == (2 if writer else 0)
    for index, component in enumerate(loaded.weight.values):
        component.assign([index, 1])
    assert local(strategy, mode(lambda: strategy.run(loaded, (2.0,)))) == [[0, 2], [2, 2], [4, 2]]
    signature = mode(lambda: strategy.run(lambda: loaded(1.0)))
    assert local(strategy, signature) == [[0, 1], [1, 1], [2, 1]]
    assert float(loaded.calls) == pytest.approx(before + 6)


@pytest.mark.sampled(3, gpus=1)
@pytest.mark.parametrize("in_scope", [False, True])
def test_loaded_functions_read_outside_run(strategy, in_scope, tmp_path, mode):
    x, _ = regression(4)
    model = build(None)
    model.export(tmp_path, verbose=False)
    with strategy.scope():
        loaded = tf.saved_model.load(tmp_path)
    with scope(strategy if in_scope else None):
        assert_close(mode(lambda: loaded.serve(x)), model(x))
        (output,) = mode(lambda: loaded.signatures["serve"](tf.constant(x))).values()
    assert_close(output, model(x))


def test_a_loaded_function_never_writes_one_copy_of_several(pair, tmp_path):
    exported(None, tmp_path)
    with pair.scope():
        loaded = tf.saved_model.load(tmp_path)
    with pytest.raises(mirrorflow.errors.ContextError, match=r"'weight:0'.*`strategy.run`"):
        loaded.shift(1.0)
    assert local(pair, loaded.weight) == [[2, 3], [2, 3]]


@pytest.mark.sampled(1)
@pytest.mark.parametrize("strategy_of", [mirrored, central])
def test_fine_tuning_and_saving_again(strategy_of, tmp_path, mode):
    x, y = regression(6)
    build(mirrored(4)).export(tmp_path / "first", verbose=False)

    def tuned(strategy):
        with strategy.scope():
            loaded, optimizer = tf.saved_model.load(tmp_path / "first"), sgd(momentum=0.5)
        weights = list(loaded.trainable_variables)

        def step(x, y):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(tf.square(loaded.serve(x) - y))
            optimizer.apply(tape.gradient(loss, weights), weights)

        data = tf.data.Dataset.from_tensors((x, y)).repeat(2)
        for batch in strategy.experimental_distribute_dataset(data):
            mode(lambda batch: strategy.run(step, batch), batch)
        tf.saved_model.save(loaded, tmp_path / "second")
        again = tf.saved_model.load(tmp_path / "second")
        return again.serve(x)

    assert_close(tuned(strategy_of(2)), tuned(mirrorflow.get_strategy()))


def test_exports_cross_to_and_from_tf_distribute(pair, tmp_path):
    stock = tf.distribute.MirroredStrategy(devices(2), tf.distribute.ReductionToOneDevice())
    for name, writer, reader in (("ours", pair, stock), ("theirs", stock, pair)):
        exported(writer, tmp_path / name)
        with reader.scope():
            loaded = tf.saved_model.load(tmp_path / name)
        assert local(reader, reader.run(lambda f=loaded: f(2.0))) == [[4, 6], [4, 6]]


def test_keras_layer_of_a_saved_model_trains(pair, tmp_path):
    x, y = regression(16)
    build(None).export(tmp_path, verbose=False)

    def weights(strategy):
        layer = lambda: keras.layers.TFSMLayer(str(tmp_path))  # noqa: E731
        model = build(strategy, lambda: keras.Sequential([keras.Input((5,)), layer()]))
        model.fit(x, y, batch_size=8, shuffle=False, verbose=0)
        return model.get_weights()

    assert_close(weights(pair), weights(None))
