"""Compiled stretches give one device's values, errors and NaNs, and keep the order of a step."""

import functools
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf

from mirrorflow.partition import contents
from mirrorflow.partition.compiling import ops, special_values, stretches
from mirrorflow.partition.graph.nodes import Node, Value
from mirrorflow.strategy.partitioned.step import PartitionedStep
from tests.partition import cases
from tests.partition.support import assert_same, on_one_device, shares_of, spec_of
from tests.partition.test_random_graphs import random_step
from tests.partition.test_rules import GROUPS
from tests.support import mirrored
from tests.workers.support import on_two

pytestmark = pytest.mark.needs_xla
raw = tf.raw_ops


@pytest.fixture(autouse=True)
def short_stretches(monkeypatch):
    monkeypatch.setattr(stretches, "_FEWEST_OPS", 1)


def compiled(strategy, fn):
    return PartitionedStep(strategy, lambda batch: fn(*batch), "a test", compiled=True)


def graphs_of(step):
    return [made.function.graph for made in step._by_trace.values()]


def calls_in(graph):
    return [op for op in graph.get_operations() if "_XlaMustCompile" in op.node_def.attr]


def compiled_ops(step):
    functions = (f for graph in graphs_of(step) for f in graph.as_graph_def().library.function)
    return {node.op for f in functions if f.attr["_XlaMustCompile"].b for node in f.node_def}


@pytest.mark.sampled(0)
@pytest.mark.parametrize("name", GROUPS)
def test_the_cases_of_the_rules(name, pair):
    def fn(x, ids):  # A text would show the last digit.
        return [cases.CASES[one](x, ids) for one in GROUPS[name] if one != "AsString"]

    batch = cases.batch(5)
    got = compiled(pair, fn)(shares_of(pair, batch, [3, 2]))
    assert_same(got, on_one_device(fn, batch)(*batch))


@pytest.mark.sampled(1)
@pytest.mark.parametrize("seed", range(24))
def test_random_graphs(seed):
    strategy, rows = mirrored(3), [[2, 2, 2], [1, 3, 2], [2, 1, 0]][seed % 3]
    fn = random_step(seed)
    batch = (np.random.default_rng(seed).normal(size=(sum(rows), 2, 3)),)
    # A trace that leaves the rows open is compiled too.
    got = compiled(strategy, fn)(shares_of(strategy, batch, rows), spec_of(batch, seed % 2))
    assert_same(got, on_one_device(fn, batch)(*batch), tolerance=1e-7)


UNARY = "Abs Erf Erfc Exp Neg Reciprocal Relu Rsqrt Sigmoid Sign Softmax Sqrt Square Tanh"
BINARY = """AddV2 DivNoNan Equal Greater GreaterEqual Less LessEqual Maximum Minimum Mul NotEqual
    Pow RealDiv ReluGrad RsqrtGrad SigmoidGrad SqrtGrad SquaredDifference Sub TanhGrad"""


def test_infinities_and_nans(pair):
    special = np.float32([np.nan, np.inf, -np.inf, 0, 1, -1.5, 100, -100])
    batch = tuple(np.meshgrid(special, special))
    names = UNARY.split() + BINARY.split()

    def fn(x, y):
        results = {}
        for name in names:
            results[name] = getattr(raw, name).__wrapped__(*[x, y][: 1 + (name in BINARY.split())])
        masked = tf.stack([x, y, tf.ones_like(x)], -1)[:, 2]
        labels = tf.fill(tf.shape(x)[:1], 2)
        results["loss"] = tuple(raw.SparseSoftmaxCrossEntropyWithLogits.__wrapped__(masked, labels))
        return results

    step = compiled(pair, fn)
    got, want = step(shares_of(pair, batch, [4, 4])), on_one_device(fn, batch)(*batch)
    assert compiled_ops(step) | {*special_values.LOWERINGS} >= {*names, ops.SPARSE_LOSS}
    wrong = [
        name
        for name in want
        for one, wanted in zip(*map(tf.nest.flatten, (got[name], want[name])), strict=True)
        if not np.allclose(one, wanted, 1e-5, 1e-7, equal_nan=True)
    ]
    assert wrong == []


def test_bad_input_raises_before_any_write(pair):
    with pair.scope():
        table = tf.Variable(cases.weights(6, 3))

    def fn(ids, labels):
        with tf.GradientTape() as tape:
            logits = tf.gather(table, ids) @ cases.weights(3, 4)
            loss = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)
        with tf.control_dependencies([tf.debugging.assert_less(ids, 5, "unwanted")]):
            table.assign_sub(tf.convert_to_tensor(tape.gradient(loss, table)))

    step = compiled(pair, fn)
    for ids, labels, message in [
        ([0, 1], [0, 4], "label value of 4"),
        ([0, 1], [-1, 0], "label value of -1"),
        ([-1, 1], [0, 0], "is not in"),
        ([0, 5], [0, 0], "unwanted"),
    ]:
        with pytest.raises(tf.errors.InvalidArgumentError, match=message):
            step(shares_of(pair, (np.int32(ids), np.int32(labels)), [1, 1]))
    assert ops.SPARSE_LOSS in compiled_ops(step)
    for copy in table.values:
        np.testing.assert_array_equal(copy, cases.weights(6, 3))


def test_the_gradient_of_a_broadcast_matrix_is_one_product(pair):
    def fn(x):
        matrix = tf.constant(cases.weights(6, 2))
        with tf.GradientTape() as tape:
            tape.watch(matrix)
            loss = tf.reduce_sum(tf.tanh(raw.BatchMatMulV2(x=x, y=matrix)))
        return tape.gradient(loss, matrix)

    step, batch = compiled(pair, fn), cases.batch(5)[:1]
    assert_same(step(shares_of(pair, batch, [3, 2])), on_one_device(fn, batch)(*batch))
    assert compiled_ops(step) >= {"MatMul", "XlaOptimizationBarrier"}


@pytest.mark.parametrize(
    "shapes", [([2, 3], [2, 3]), ([1, 3], [1, 3]), ([1, 3], [3]), ([4, 1, 1], [1, 5]), ([], [1, 2])]
)
def test_the_axes_of_a_broadcast_are_the_kernels(shapes):
    inputs = [Value(tf.int32, (len(one),), content=np.array(one, object)) for one in shapes]
    node = Node("BroadcastGradientArgs", "axes", {}, inputs)
    for _ in shapes:
        node.add_output(tf.int32, None)
    want = raw.BroadcastGradientArgs(s0=np.int32(shapes[0]), s1=np.int32(shapes[1]))
    assert [[*one] for one in contents.of_outputs(node)] == [[*one.numpy()] for one in want]


def test_only_a_few_shapes_are_compiled(pair, monkeypatch):
    monkeypatch.setattr("mirrorflow.strategy.partitioned.step._COMPILED_SHAPES", 2)
    step = compiled(pair, lambda x: x @ cases.weights(3, 2))
    for rows in [1, 2, 3, 4, 1]:
        x = cases.weights(2 * rows, 3)
        assert_same(step(shares_of(pair, (x,), [rows] * 2)), x @ cases.weights(3, 2))
    assert [len(calls_in(graph)) for graph in graphs_of(step)] == [2, 2, 0]


def test_batches_of_many_widths_are_not_compiled(pair):
    step, batch = compiled(pair, lambda x: tf.matmul(x, x, True)), (cases.weights(2, 3),)
    step(shares_of(pair, batch, [1, 1]), source=spec_of(batch, 2))
    assert not compiled_ops(step)


@on_two
def test_gradients_come_in_turn_and_writes_after_the_last_collective(job):
    def work(strategy):
        with strategy.scope():
            kernels = [tf.Variable(cases.weights(384, 384) / 20) for _ in range(3)]

        def fn(x):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(functools.reduce(lambda y, w: tf.tanh(y @ w), kernels, x))
            for kernel, gradient in zip(kernels, tape.gradient(loss, kernels), strict=True):
                kernel.assign(kernel * 0.9 - tf.tanh(gradient) * 0.1)

        step = compiled(strategy, fn)
        with mock.patch.object(stretches, "_FEWEST_OPS", 1):
            step(shares_of(strategy, (cases.weights(3, 384),), [2, 1]))
        (graph,) = graphs_of(step)

        @functools.cache
        def before(op):
            sources = [*op.control_inputs, *(tensor.op for tensor in op.inputs)]
            return {op}.union(*map(before, sources))

        collectives = {op for op in graph.get_operations() if op.type.endswith("PyFunc")}
        *backward, update = calls_in(graph)
        return (
            [sum(one.shape == (384, 384) for one in call.outputs) for call in backward],
            bool(collectives) and collectives <= before(update),
            [kernel.numpy().tobytes() for kernel in kernels],
        )

    first, second = job(work)
    assert first[:2] == ([1, 1, 1], True)
    assert first == second
