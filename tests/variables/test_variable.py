"""A distributed variable serves wherever a `tf.Variable` does."""

import contextlib
import copy
import gc
import pickle
import weakref

import numpy as np
import pytest
import tensorflow as tf

from mirrorflow.errors import ContextError
from tests.support import (
    as_lists,
    central,
    device,
    device_index,
    local,
    mirrored,
    per_replica,
    rank,
    replica_id,
)
from tests.variables.support import ON_READ, ON_WRITE, Aggregation, make


def test_mirrored_copies_start_equal_on_their_devices():
    strategy = mirrored(3)
    with strategy.scope():
        variable = tf.Variable(lambda: tf.random.normal([4]))
    assert isinstance(variable, tf.Variable)
    assert local(strategy, variable) == [variable.numpy().tolist()] * 3
    assert [device_index(component) for component in variable.values] == [0, 1, 2]


def test_sync_on_read_copies_are_summed_when_read(strategy, mode):
    with strategy.scope():
        count = tf.Variable(
            0,
            synchronization=tf.VariableSynchronization.ON_READ,
            aggregation=tf.VariableAggregation.SUM,
        )
    mode(lambda: strategy.run(lambda: count.assign_add(replica_id() + 1)))
    assert int(count) == sum(range(strategy.num_replicas_in_sync + 1))


USES = {
    "arithmetic": lambda v: [v + 1, 1 - v, v * v, 8 / v, -v, abs(v), v**2, v // 2, v % 2, v @ v],
    "with_numpy": lambda v: [np.ones(2, "float32") * v, v + np.float32(1)],
    "comparison": lambda v: [v < 2, v >= 2, v == 2, v != 2],
    "slices": lambda v: [v[0], v[:, ::-1], v[None, 1, ...]],
    "gathers": lambda v: [v.sparse_read([1]), v.gather_nd([[1, 0]]), tf.gather(v, [1], axis=1)],
    "lookup": lambda v: tf.nn.embedding_lookup(v, [1, 1]),
    "reads": lambda v: [v.value(), v.read_value(), tf.shape(v), tf.zeros_like(v), tf.stack([v, v])],
    "results": lambda v: [v.assign_add(v) + 0, v.assign(v + 1).assign_sub(tf.ones((2, 2))) + 0],
    "slice_write": lambda v: [v[0, 1:].assign([9.0]) + 0, v + 0],
    "nd_writes": lambda v: [
        getattr(v, f"scatter_nd_{name}")([[0, 1]], [value]) + 0
        for name, value in [("update", 5.0), ("add", 2.0), ("sub", 1.0), ("min", 3.0), ("max", 4.0)]
    ],
    "batch_write": lambda v: (
        v.batch_scatter_update(tf.IndexedSlices(tf.constant([[7.0], [8.0]]), [[1], [0]])) + 0
    ),
}


@pytest.mark.sampled(24)
@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("kind", ["mirrored", "central", "on_read"])
def test_acts_like_a_plain_variable(kind, use, mode):
    start = [[1.0, 2.0], [3.0, 4.0]]
    strategy = central() if kind == "central" else mirrored()
    options = (ON_READ, Aggregation.SUM) if kind == "on_read" else ()
    variable, plain = make(strategy, start, *options), tf.Variable(start)
    variable.assign(start)
    assert as_lists(mode(USES[use], variable)) == as_lists(mode(USES[use], plain))
    assert as_lists(variable) == as_lists(plain)


def test_python_conversions_and_attributes(pair):
    variable = make(pair, 2.0, name="scale", constraint=tf.abs)
    assert (float(variable), int(variable), bool(variable), f"{variable:.1f}") == (2, 2, 1, "2.0")
    assert np.asarray(variable).dtype == np.float32
    assert [row.numpy() for row in make(pair, [1, 2])] == [1, 2]
    assert (variable.name, variable.shape, variable.dtype) == ("scale:0", (), tf.float32)
    assert (variable.trainable, variable.constraint, variable.initializer) == (True, tf.abs, None)
    assert {variable.ref(): 1}[variable.ref()] == 1
    assert "scale" in repr(variable)
    module = tf.Module()
    module.weight = variable
    assert [v is variable for v in module.trainable_variables] == [True]


def test_handle_and_device_follow_the_current_device(mode):
    strategy = mirrored(3)
    variable = make(strategy, 1.0)
    handles = [component.handle for component in variable.values]

    def which():
        return tf.constant([variable.handle is handle for handle in handles].index(True))

    def on(name):
        with tf.device(name):
            return which(), device_index(variable)

    assert local(strategy, mode(lambda: strategy.run(which))) == [0, 1, 2]
    assert as_lists(mode(lambda: [on(device(2)), on(device(3)), on(None)])) == [
        (2, 2),
        (0, 0),
        (0, 0),
    ]


def test_packed_handle_is_one_input_for_all_components():
    strategy = mirrored(3)
    variable = make(strategy, np.int64(0), ON_READ, Aggregation.SUM)
    for index, component in enumerate(variable.values):
        component.assign(10 + index)

    @tf.function
    def read():
        return strategy.run(
            lambda: tf.raw_ops.ReadVariableOp(resource=variable.packed_handle, dtype=tf.int64)
        )

    assert local(strategy, read()) == [10, 11, 12]
    assert len(read.get_concrete_function().captured_inputs) == 1


@pytest.mark.parametrize("replicas", [2, 3, 4])
@pytest.mark.parametrize(("dtype", "value"), [("int32", 7), ("int64", -5), ("float32", 0.1)])
def test_a_sum_reads_exactly_what_was_assigned(replicas, dtype, value):
    variable = make(mirrored(replicas), np.zeros((), dtype), ON_READ, Aggregation.SUM)
    variable.assign(value)
    assert variable.numpy() == np.array(value, dtype)


def test_variables_of_one_shape_are_told_apart_as_arguments(pair):
    first, second = make(pair, 1.0), make(pair, 5.0)
    read = tf.function(lambda v: v + 0)
    assert [float(read(v)) for v in (first, second, first)] == [1, 5, 1]
    in_replica = tf.function(lambda v: pair.run(lambda w: w.assign_add(1.0) + 0, (v,)))
    assert [local(pair, in_replica(v)) for v in (first, second)] == [[2, 2], [6, 6]]


@pytest.mark.parametrize("strategy_of", [mirrored, central])
def test_gradients_dense_and_sparse(strategy_of, mode):
    strategy = strategy_of(2)
    variable = make(strategy, [1.0, 2.0])

    def gradients():
        with tf.GradientTape(persistent=True) as tape:
            dense, sparse = tf.reduce_sum(variable**2), tf.gather(variable, [rank()])
        (watched,) = tape.watched_variables()
        assert strategy.extended.value_container(watched) is variable
        return tape.gradient(dense, variable), tape.gradient(sparse, variable).indices

    assert local(strategy, mode(lambda: strategy.run(gradients))) == [([2, 4], [0]), ([2, 4], [1])]
    with tf.GradientTape() as tape:
        outside = variable * 3
    assert as_lists(tape.gradient(outside, variable)) == [3, 3]


def test_copies_and_pickles_are_independent(pair):
    variable = make(pair, [1, 2], ON_READ, Aggregation.SUM, name="count")
    twin, thawed = copy.deepcopy(variable), pickle.loads(pickle.dumps(variable))
    variable.assign([0, 0])
    assert local(pair, twin) == [[1, 2], [1, 2]]
    assert twin.distribute_strategy is pair
    assert (as_lists(thawed), thawed.name) == ([2, 4], "count:0")
    assert b"mirrorflow" not in pickle.dumps(variable)


def test_creation_in_a_function_and_in_run(pair):
    made = {}

    @tf.function
    def step():
        def create():
            if rank() not in made:
                made[rank()] = tf.Variable(lambda: tf.random.normal([2]), name="late")
            return made[rank()] + 0

        return pair.run(create)

    first, second = local(pair, step())
    assert first == second == made[0].numpy().tolist()
    assert made[0] is made[1]


def test_variables_of_one_name_share_nothing_and_are_freed(pair):
    first, second = (make(pair, value, name="same") for value in (1, 2))
    assert (local(pair, first), local(pair, second)) == ([1, 1], [2, 2])
    alive = [weakref.ref(v) for v in (first, *first.values)]
    del first
    gc.collect()
    assert [ref() for ref in alive] == [None] * 3


def test_errors_name_the_variable_and_the_remedy(pair):
    with pytest.raises(ValueError, match=r"'hits:0'.*NONE.*Create it with SUM"):
        make(pair, 0, ON_READ, name="hits").numpy()
    with pytest.raises(ValueError, match=r"'level:0'.*MEAN.*int32.*Use SUM"):
        make(pair, 0, aggregation=Aggregation.MEAN, name="level")
    with pytest.raises(TypeError, match=r"IndexedSlices.*'table:0'.*received list"):
        make(pair, [0], name="table").scatter_add([1])
    shared = central()
    total = make(shared, 0, name="total")
    with pytest.raises(ValueError, match=r"'total:0'.*NONE.*Create it with SUM"):
        shared.run(lambda: total.assign(1))
    with pytest.raises(ContextError, match=r"'total:0'.*Create it in the scope"):
        pair.run(lambda: total.assign(1))
    with pytest.raises(ValueError, match=r"'level:0'.*per-replica.*strategy.reduce"):
        make(pair, 0, name="level").assign(per_replica(pair, 1, 2))


@pytest.mark.parametrize("name", ["scatter_add", "scatter_update", "scatter_nd_sub"])
def test_a_scatter_on_one_handle_acts_like_the_method(pair, mode, name):
    indices = [[1]] if "nd" in name else [1]
    plain = tf.Variable([1.0, 2.0])
    wanted = as_lists(getattr(tf.compat.v1, name)(plain, indices, [5.0]))
    whole, each, own = (make(pair, [1.0, 2.0], when) for when in (ON_WRITE, ON_WRITE, ON_READ))

    def scatter(variable):
        return tf.identity(getattr(tf.compat.v1, name)(variable, indices, [5.0]))

    assert as_lists(mode(scatter, whole)) == wanted
    mode(lambda: pair.run(lambda: [scatter(each), scatter(own)]))
    assert [local(pair, variable) for variable in (whole, each, own)] == [[wanted] * 2] * 3


@pytest.mark.sampled(8, gpus=2)
@pytest.mark.parametrize("name", ["update", "add", "sub", "min", "max"])
@pytest.mark.parametrize("aggregation", Aggregation, ids=lambda one: one.name)
@pytest.mark.parametrize("strategy_of", [mirrored, central])
def test_scatters_by_coordinates_are_aggregated_like_those_by_rows(
    strategy_of, aggregation, name, mode
):
    strategy, start = strategy_of(2), np.arange(6, dtype="float32")
    flat, square = (
        make(strategy, one, ON_WRITE, aggregation) for one in (start, start.reshape(2, 3))
    )

    def step():
        places, values = [([1, 5], [7.0, -2.0]), ([5], [9.0])][rank()]
        getattr(flat, f"scatter_{name}")(tf.IndexedSlices(tf.constant(values), tf.constant(places)))
        getattr(square, f"scatter_nd_{name}")([divmod(one, 3) for one in places], values)

    mode(lambda: strategy.run(step))
    for rows, coordinates in zip(flat.values, square.values, strict=True):
        assert as_lists(rows) == coordinates.numpy().ravel().tolist()
    assert as_lists(flat) != start.tolist()


def test_a_scatter_on_one_handle_is_refused_where_replicas_must_combine(pair):
    variable = make(pair, [1.0], aggregation=Aggregation.SUM, name="table")
    with pytest.raises(AttributeError, match=r"'table:0'.*own `scatter_\*` methods"):
        pair.run(lambda: tf.compat.v1.scatter_add(variable, [0], [1.0]))
    assert [part.numpy().tolist() for part in variable.values] == [[1.0], [1.0]]


@pytest.mark.parametrize("in_scope", [False, True])
def test_a_function_reads_the_copy_on_its_callers_device(pair, mode, in_scope):
    variable = make(pair, 0.0)
    variable.values[1].assign(1.0)
    read = tf.function(variable.read_value)
    in_branch = tf.function(lambda: tf.cond(tf.random.uniform([]) < 2, read, read))

    def on_each():
        seen = []
        for index in 1, 0, 1:
            with tf.device(pair.extended.worker_devices[index]):
                seen.append([read(), in_branch()])
        return [*seen, read()]

    with pair.scope() if in_scope else contextlib.nullcontext():
        assert as_lists(mode(on_each)) == [[1, 1], [0, 0], [1, 1], 0]


@pytest.mark.needs_xla
@pytest.mark.parametrize("index", [0, 1])
def test_a_compiled_function_outside_run_writes_all_copies(pair, mode, index):
    """As KerasHub's `generate` does, whose loop advances a seed."""
    variable = make(pair, [1.0, 2.0])
    double = tf.function(lambda: variable.assign(2 * variable))
    add_one = tf.function(lambda: variable.assign_add([1.0, 0.0]) + 0, jit_compile=True)

    @tf.function(jit_compile=True)
    def advance(times):
        for _ in tf.range(times):
            double()
        return add_one()

    def twice():
        with tf.device(pair.extended.worker_devices[index]):
            results = [advance(tf.constant(times)) for times in (2, 1)]
        return results, [copy.read_value() for copy in variable.values]

    assert as_lists(mode(twice)) == ([[5, 8], [11, 16]], [[11, 16]] * 2)
    with tf.device(pair.extended.worker_devices[index]):
        double()
    assert local(pair, variable) == [[22, 32]] * 2
