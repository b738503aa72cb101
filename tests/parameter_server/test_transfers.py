"""Steps with fewer calls between tasks. Variables that are only said to be on servers will do."""

import numpy as np
import pytest
import tensorflow as tf

from mirrorflow._tf import dataset_nodes as nodes
from mirrorflow._tf import function_edits as edits
from mirrorflow.coordinator import ClusterCoordinator, PerWorkerValues
from mirrorflow.parameter_server.programs import packs, transfers
from mirrorflow.parameter_server.programs.latest_call import LatestCall
from tests.parameter_server.support import on_the_cluster

SERVERS = [f"/job:ps/replica:0/task:{index}/device:CPU:0" for index in range(2)]


class Economized:
    """The variables are dealt out to the servers in turn."""

    def __init__(self, step, variables, *specs):
        self.concrete = tf.function(step, autograph=False).get_concrete_function(*specs)
        self.body, library = edits.read(self.concrete)
        homes = {id(one.handle): SERVERS[index % 2] for index, one in enumerate(variables)}
        captured = edits.captures(self.concrete, self.body)
        self.servers = {name: homes[id(one)] for name, one in captured.items() if id(one) in homes}
        traced = edits.traced_tensors(self.concrete, self.body)
        transfers.economize(self.body, library, self.servers, traced)

    @property
    def calls(self):
        places = transfers._places(self.body, self.servers)
        return len(
            {
                (reference, places.get(node.name))
                for node in self.body.in_order()
                for reference in node.input
                if nodes.name_in(reference) in self.body.nodes
                and places.get(nodes.name_in(reference)) != places.get(node.name)
            }
        )

    def __call__(self, *args):
        body = self.body.copy()
        for node in body.nodes.values():
            node.device = packs.WORKER if node.device else ""
        return edits.Edited(body).call_as(self.concrete, [*args, *self.concrete.captured_inputs])


@pytest.mark.cpus_only
@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize(("width", "calls"), [(4, 4), (400, 16)])
def test_small_tensors_of_one_round_travel_together(is_nested, width, calls):
    weights, counter = [tf.Variable(tf.eye(width)) for _ in range(8)], tf.Variable(0)

    def step(x):
        with tf.GradientTape() as tape:
            for weight in weights:
                x = x @ weight
        for weight, gradient in zip(weights, tape.gradient(x, weights), strict=True):
            weight.assign_sub(gradient, read_value=False)
        counter.assign_add(1, read_value=False)
        return x

    inner = tf.function(step)
    outer = (lambda x: inner(x) + 1) if is_nested else step
    assert Economized(outer, [*weights, counter], tf.TensorSpec([2, width])).calls == calls


@pytest.mark.cpus_only
@pytest.mark.parametrize(("ids", "calls"), [(8, 3), (100_000, 6), (None, 6)])
def test_rows_are_packed_only_if_they_are_known_to_be_few(ids, calls):
    tables = [tf.Variable(tf.zeros([9, 16])) for _ in range(3)]

    def step(given):
        for table in tables[::2]:
            rows = tf.unique(tf.concat([given, given], 0))[0]
            values = 2 * table.sparse_read(rows)
            table.scatter_add(tf.IndexedSlices(values, rows))

    assert Economized(step, tables, tf.TensorSpec([ids], tf.int64)).calls == calls


@pytest.mark.cpus_only
@pytest.mark.parametrize("lengths", [(3,), (0,), (2, 0, 5)])
@pytest.mark.parametrize("dtypes", [["float32"], ["float64"], ["float32", "int64", "complex64"]])
def test_a_pack_keeps_every_bit(dtypes, lengths):
    words = np.array([1, -(1 << 31), 0x7FA00001, -1], "int32")  # Subnormal, -0 and two NaNs.
    shapes = [((), ()), ((2, 3), (2, 3)), *(((length, 2), (None, 2)) for length in lengths)]
    values, specs = [], []
    for (shape, known), dtype in zip(shapes, dtypes * 5, strict=False):
        values.append(np.resize(words.view(dtype), shape))
        specs.append(tf.TensorSpec(known, dtype))
    concrete = tf.function(lambda *given: given).get_concrete_function(*specs)
    body, _ = edits.read(concrete)
    tensors = dict(zip((arg.name for arg in body.arguments), concrete.inputs, strict=True))
    arrived = packs.send(body, tensors, packs.WORKER, packs.WORKER)
    edits.set_results(body, [(arrived[arg.name], arg.type) for arg in body.arguments])
    for got, sent in zip(edits.Edited(body)(*map(tf.constant, values)), values, strict=True):
        assert (got.shape, got.numpy().tobytes()) == (sent.shape, sent.tobytes())


def random_step(rng, variables):
    """Reads and writes that depend on each other, in calls, branches and loops."""

    def block(x, depth):
        values = [x]
        for _ in range(3 if depth else 12):
            one, other = (variables[index] for index in rng.integers(0, len(variables), 2))
            value, kind = values[rng.integers(len(values))], rng.integers(8 if depth < 2 else 5)
            rows = tf.unique(value % 3)[0]
            if kind == 0:
                value = (value + one * other) % 101
            elif kind == 1:
                one.assign_add(value, read_value=False)
                other.assign_sub([1, 2, 3], read_value=False)
            elif kind == 2:
                one.assign(other, read_value=False)
            elif kind == 3:
                value += tf.reduce_sum(one.sparse_read(rows))
            elif kind == 4:
                one.scatter_add(tf.IndexedSlices(other.sparse_read(rows) % 7, rows))
            elif kind == 5:
                value = tf.function(lambda y: block(y, depth + 1), autograph=False)(value)
            elif kind == 6:
                inner = lambda y=value: block(y, depth + 1)  # noqa: E731
                value = tf.cond(value[0] > 50, inner, inner)
            else:
                again = lambda i, y: (i + 1, block(y, depth + 1))  # noqa: E731
                _, value = tf.while_loop(lambda i, _: i < 2, again, (0, value))
            values.append(value)
        return tf.reduce_sum(values, 0) % 101

    return lambda x: block(x, 0)


@pytest.mark.cpus_only
@pytest.mark.sampled(3)
@pytest.mark.parametrize("seed", range(20))
def test_a_random_step_does_what_it_did(seed):
    variables = [tf.Variable(tf.zeros([3], tf.int64)) for _ in range(5)]
    step = random_step(np.random.default_rng(seed), variables)
    economized = Economized(step, variables, tf.TensorSpec([3], tf.int64))

    def outcome(call):
        for index, variable in enumerate(variables):
            variable.assign([index, 1, -2])
        results = [call(tf.constant([x, 4, 8], tf.int64)) for x in (3, 70)]
        return np.array([one.numpy() for one in [*results, *variables]])

    wanted = outcome(economized.concrete)
    np.testing.assert_array_equal(outcome(lambda x: economized(x)[0]), wanted)


@pytest.mark.cpus_only
def test_an_error_in_an_inlined_call_shows_its_line():
    table = tf.Variable([1.0])

    def lookup(row):
        return table.sparse_read(row)

    inner = tf.function(lookup, autograph=False)

    def step(row):
        return inner(row)

    economized = Economized(step, [table], tf.TensorSpec([], tf.int32))
    with pytest.raises(tf.errors.InvalidArgumentError, match=", in lookup"):
        economized(tf.constant(1))


def test_the_latest_call_is_known_by_its_objects_and_keeps_none_alive():
    latest, given, result = LatestCall(tf.Tensor), tf.constant(1), tf.constant(2)
    latest.note([given], {}, [result])
    assert latest.results([given], {})[0] is result
    for args, kwargs in ([tf.constant(1)], {}), ([given], {"more": 1}), ([], {}):
        assert latest.results(args, kwargs) is None
    del given
    assert latest.results([None], {}) is None


@on_the_cluster
@pytest.mark.parametrize("is_kept", [False, True])
def test_an_edited_step_ends_after_its_writes_and_fails_at_its_line(chief, is_kept):
    def work(strategy):
        coordinator = ClusterCoordinator(strategy)
        with strategy.scope():
            table, total = tf.Variable(tf.zeros([9, 2])), tf.Variable(0.0)

        @tf.function
        def inner(row):
            table.scatter_add(tf.IndexedSlices(tf.ones([1, 2]), [row]))
            total.assign_add(1)

        @tf.function
        def step(row, divisor):
            inner(row)
            return tf.debugging.check_numerics(1 / divisor, "a bad batch")

        def run(*args):
            kept = [coordinator.schedule(step, args)] * is_kept
            coordinator.join()
            return coordinator.fetch(kept)

        eight, two = PerWorkerValues([8, 8]), PerWorkerValues([2.0, 2.0])
        for count in range(1, 6):
            assert run(eight, two) == [0.5] * is_kept
            assert (float(total), table[8].numpy().tolist()) == (count, [count, count])
        with pytest.raises(tf.errors.InvalidArgumentError, match="is not in"):
            run(PerWorkerValues([9, 9]), two)
        with pytest.raises(tf.errors.InvalidArgumentError, match="a bad batch") as raised:
            run(eight, PerWorkerValues([0.0, 0.0]))
        assert coordinator.schedule(inner, [eight]).fetch() is None
        return raised.value.message

    assert ", in step" in chief(work)
