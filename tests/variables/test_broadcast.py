"""`broadcast_variables`, eagerly and traced."""

import gc
import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf

import mirrorflow
from mirrorflow import broadcast_variables
from mirrorflow.errors import ContextError
from mirrorflow.variables.broadcast import copy_from_root
from tests.support import as_lists, central, device_index, devices, mirrored


def drifted(strategy, values=(1.0, 2.0, 3.0, 4.0), **options):
    """A variable whose copies differ."""
    with strategy.scope():
        variable = tf.Variable(values[0], **options)
    for copy, value in zip(variable.values, values, strict=False):
        copy.assign(value)
    return variable


def copies(variable):
    return as_lists(list(variable.values))


@pytest.mark.parametrize("root", [0, 1, np.int64(2)])
def test_every_copy_gets_the_roots_value(mode, root):
    variable = drifted(mirrored(3))
    assert mode(lambda: broadcast_variables([variable], root)) is None
    assert copies(variable) == [root + 1.0] * 3
    assert [device_index(copy) for copy in variable.values] == [0, 1, 2]


@pytest.mark.sampled(gpus=6)
@pytest.mark.parametrize("values", [(False, True), (b"a", b"b"), (1, 2), (1j, 2j), ([], [])])
def test_any_dtype(mode, pair, values):
    variable = drifted(pair, values)
    mode(lambda: broadcast_variables(variable, 1))
    assert copies(variable) == [values[1]] * 2


def test_copies_stay_separate_afterwards(mode, pair):
    variable = drifted(pair, ([1.0, 1.0], [2.0, 2.0]))
    mode(lambda: broadcast_variables(variable))
    variable.values[0].scatter_add(tf.IndexedSlices([5.0], [0]))
    assert copies(variable) == [[6.0, 1.0], [1.0, 1.0]]


def test_any_iterable_or_structure(pair):
    a, b, c, d = variables = [drifted(pair) for _ in range(4)]
    with pair.scope():
        broadcast_variables(
            {"a": [a, (a,)], "b": iter([b]), "c": {0: c}.values(), "d": d.values}, 1
        )
    assert [copies(variable) for variable in variables] == [[2.0, 2.0]] * 4


def test_keras_model_and_optimizer(mode, pair):
    with pair.scope():
        model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(2)])
        optimizer = keras.optimizers.Adam()
        optimizer.build(model.trainable_variables)
    variables = model.variables + optimizer.variables
    expected = [
        as_lists(v.value.values[1].assign_add(tf.ones(v.shape, v.dtype))) for v in variables
    ]
    mode(lambda: broadcast_variables([model.variables, optimizer.variables], 1))
    assert [copies(v.value) for v in variables] == [[value] * 2 for value in expected]


@pytest.mark.parametrize("aggregation", list(tf.VariableAggregation))
def test_sync_on_read_copies_are_overwritten_unless_they_are_shares(mode, pair, aggregation):
    variable = drifted(
        pair, synchronization=tf.VariableSynchronization.ON_READ, aggregation=aggregation
    )
    mode(lambda: broadcast_variables(variable, 1))
    assert copies(variable) == [1.0 if aggregation == tf.VariableAggregation.SUM else 2.0, 2.0]


def test_single_copies_stay_as_they_are(mode):
    shared, plain = drifted(central(2)), tf.Variable(7.0)
    mode(lambda: broadcast_variables([shared, plain], 1))
    assert as_lists([shared, plain]) == [1.0, 7.0]


def test_works_under_every_strategy(mode, strategy):
    with strategy.scope():
        variable = tf.Variable(3.0)
        mode(lambda: broadcast_variables([variable, []], strategy.num_replicas_in_sync - 1))
        with pytest.raises(ValueError, match="root_rank"):
            broadcast_variables(variable, strategy.num_replicas_in_sync)
    assert float(variable) == 3.0


def test_through_merge_call(mode, pair):
    variable = drifted(pair)

    def step():
        mirrorflow.get_replica_context().merge_call(lambda _: broadcast_variables(variable, 1))
        return variable + 0

    assert as_lists(mode(lambda: pair.run(step).values)) == (2.0, 2.0)


def test_packed_handles_shrink_the_graph():
    strategy = mirrored(4)
    variables = [drifted(strategy) for _ in range(100)]

    def unpacked():
        for variable in variables:
            copy_from_root(variable, 0)

    def size(fn):
        function = tf.function(fn, autograph=False).get_concrete_function()
        return len(function.inputs), len(function.graph.get_operations())

    assert size(unpacked) == (400, 800)
    assert size(lambda: broadcast_variables(variables)) == (100, 500)


@pytest.mark.parametrize("place", ["inline", "function", "branch", "loop"])
@pytest.mark.parametrize("in_branch", [False, True])
def test_traced_broadcast_keeps_its_place_among_reads_and_writes(pair, place, in_branch):
    variable = drifted(pair)
    first, second = variable.values
    traced = tf.function(lambda: broadcast_variables(variable, 1))
    traced.get_concrete_function()

    def loop(go):
        for _ in tf.range(tf.cast(go, tf.int32)):
            traced()

    broadcast = {
        "inline": lambda go: broadcast_variables(variable, 1),
        "function": lambda go: traced(),
        "branch": lambda go: tf.cond(go, traced, lambda: None),
        "loop": loop,
    }[place]

    def steps(go):
        before = first + 0
        # Slow to compute, so that a broadcast that did not wait would overtake the write.
        second.assign(tf.reduce_max(tf.sort(tf.random.uniform([50_000], 5, 5))))
        broadcast(go)
        after = first + 0
        second.assign(9.0)
        return before, after

    def step(go):
        return tf.cond(go, lambda: steps(go), lambda: (0.0, 0.0)) if in_branch else steps(go)

    assert as_lists(tf.function(step)(tf.constant(True))) == (1.0, 5.0)
    assert copies(variable) == [5.0, 9.0]


def test_function_that_broadcasts_is_differentiable(pair):
    variable = drifted(pair)

    @tf.function
    def square():
        broadcast_variables(variable, 1)
        return variable * variable

    with tf.GradientTape() as tape:
        loss = square()
    assert float(tape.gradient(loss, variable.values[0])) == 4.0


def test_traced_broadcast_frees_its_graph(pair):
    variable = drifted(pair)
    function = tf.function(lambda: (broadcast_variables(variable), variable + 0))
    graph = weakref.ref(function.get_concrete_function().graph)
    del function
    gc.collect()
    assert graph() is None


def test_export_holds_one_copy_or_fails_clearly(pair, tmp_path):
    module = tf.Module()
    module.weight = drifted(pair)

    def synchronized():
        broadcast_variables(module.weight)
        return module.weight + 0

    module.call = tf.function(synchronized, input_signature=[])
    tf.saved_model.save(module, str(tmp_path))
    assert float(tf.saved_model.load(str(tmp_path)).call()) == 1.0
    module.call = tf.function(synchronized).get_concrete_function()
    with pytest.raises(ValueError, match="traced to broadcast all copies"):
        tf.saved_model.save(module, str(tmp_path))


@pytest.mark.parametrize("root", [-1, 2])
def test_root_out_of_range_writes_nothing(pair, root):
    wide, narrow = drifted(mirrored(3)), drifted(pair)
    with pytest.raises(ValueError, match=rf"`root_rank` from 0 to \d, received {root}"):
        broadcast_variables([wide, narrow], root)
    assert copies(wide) == [1.0, 2.0, 3.0]


@pytest.mark.parametrize("root", [True, 1.0, "0", None])
def test_root_of_the_wrong_type(pair, root):
    with pytest.raises(TypeError, match="Python integer as `root_rank`"):
        broadcast_variables(drifted(pair), root)


def test_refuses_what_is_not_our_variable():
    for wrong in (tf.ones([2]), np.ones(2), "weight", None, keras.layers.Dense(1)):
        with pytest.raises(TypeError, match=f"received {type(wrong).__name__}"):
            broadcast_variables([wrong])
    with pytest.raises(TypeError, match="Create it in a mirrorflow strategy's scope"):
        broadcast_variables(drifted(tf.distribute.MirroredStrategy(devices(2))))


def test_wrong_context(pair):
    variable = drifted(pair)
    with pytest.raises(ContextError, match="Expected cross-replica context"):
        pair.run(lambda: broadcast_variables(variable))
    with pytest.raises(ContextError, match="Expected cross-replica context"):
        pair.extended.update(variable, broadcast_variables)
    with mirrored(2).scope(), pytest.raises(ContextError, match="Mixing different"):
        broadcast_variables(variable)
    assert copies(variable) == [1.0, 2.0]
