"""The stretches between collectives are compiled in a long run, or with `jit_compile=True`."""

import contextlib
import warnings
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from mirrorflow._tf import graphs, op_graphs
from mirrorflow.errors import FallbackWarning
from mirrorflow.keras import optimizer_state
from mirrorflow.keras.fit import compilation
from mirrorflow.partition.compiling import stretches
from mirrorflow.strategy.partitioned import process
from tests.keras.support import (
    assert_close,
    assert_copies_equal,
    build,
    network,
    regression,
    same_as_one_device,
    train,
)
from tests.keras.test_own_steps import CASES, session
from tests.support import central, mirrored
from tests.workers.support import like_one_device, on, on_two, worker

X, Y = regression(32)

pytestmark = pytest.mark.needs_xla


@pytest.fixture(autouse=True)
def short_stretches(monkeypatch):
    monkeypatch.setattr(stretches, "_FEWEST_OPS", 4)


def synchronized():
    return network(layers.BatchNormalization(synchronized=True))


@pytest.mark.parametrize("strategy_of", [central, mirrored])
@pytest.mark.sampled(1)
def test_same_numbers_with_collectives_inside(strategy_of):
    def job(strategy):
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*jit_compile")
            model = build(strategy, synchronized, jit_compile=strategy is not None)
        results = train(model, X, Y, batch_size=8), model.predict(X, batch_size=8, verbose=0)
        assert model.jit_compile is (strategy is not None)
        return results

    same_as_one_device(job, strategy_of(2))


class Draws(layers.Layer):
    def __init__(self, draw):
        super().__init__()
        self.draw, self.seed = draw, keras.random.SeedGenerator(7)

    def call(self, x):
        return x + keras.ops.cast(self.draw(x, self.seed), x.dtype)


DRAWS = {
    "integers": lambda x, seed: keras.random.randint(tf.shape(x), 0, 3, seed=seed),
    "truncated": lambda x, seed: keras.random.truncated_normal(tf.shape(x), seed=seed),
    "categorical": lambda x, seed: keras.random.categorical(x, 1, seed=seed),
    "shuffle": lambda x, seed: keras.random.shuffle(x, axis=1, seed=seed),
    "branch": lambda x, seed: tf.cond(
        tf.size(x) > 0, lambda: keras.random.normal(tf.shape(x), seed=seed), lambda: x
    ),
    "dropout": lambda x, seed: keras.random.dropout(x, 0.4, seed=seed),
}


@pytest.mark.sampled(1)
@pytest.mark.parametrize("name", DRAWS)
def test_draws_are_those_of_one_compiled_device(name):
    def job(strategy):
        model = build(strategy, lambda: network(Draws(DRAWS[name])), jit_compile=True)
        return train(model, X[:19], Y[:19], batch_size=8)

    same_as_one_device(job, mirrored(2), atol=1e-5)


def stretches_run_by(model, *data, **options):
    """What `fit` leaves, and for each step whether it was compiled."""
    compiled, call = [], op_graphs.call

    def spy(function, tensors):
        library = function.graph.as_graph_def().library.function
        ops = {node.op for one in library if one.attr["_XlaMustCompile"].b for node in one.node_def}
        compiled.append("MatMul" in ops)
        return call(function, tensors)

    with mock.patch.object(op_graphs, "call", spy):
        return train(model, *data, **options), compiled


@pytest.fixture
def short_runs(monkeypatch):
    monkeypatch.setattr(compilation, "LONG_RUN", 3)
    monkeypatch.setattr(optimizer_state, "_LARGE_MODEL", 1)


def adam():
    return keras.optimizers.Adam(0.01)


def attention():
    x = layers.Reshape((5, 1))(inputs := keras.Input((5,)))
    x = layers.Dropout(0.2)(layers.Dense(4, "relu")(x))
    x = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 2, use_bias=False)(x, x))
    return keras.Model(inputs, layers.Dense(2)(layers.Flatten()(x)))


@pytest.mark.sampled(1)
@pytest.mark.parametrize("sharded", ["on", "off"])
@pytest.mark.parametrize("make", [synchronized, attention])
def test_a_long_run_is_compiled(make, sharded, short_runs, monkeypatch):
    monkeypatch.setenv("MIRRORFLOW_SHARD_OPTIMIZER", sharded)
    # The bias before a normalization has only rounding for a gradient, which Adam would magnify.
    optimizer = lambda: keras.optimizers.SGD(0.05, 0.9)  # noqa: E731
    model, data = build(mirrored(2), make, optimizer), (X[:19], Y[:19])
    got, compiled = stretches_run_by(model, *data, batch_size=7, epochs=2)
    assert compiled == [False] * 3 + [True] * 3
    assert_copies_equal(model)
    assert_close(got, train(build(None, make, optimizer), *data, batch_size=7, epochs=2))


@pytest.mark.sampled(0)
def test_a_restored_run_compiles_the_same_steps(pair, short_runs, tmp_path):
    whole, restored = (build(pair, optimizer=adam) for _ in range(2))
    train(whole, X, Y, batch_size=8)
    whole.save_weights(path := tmp_path / "model.weights.h5")
    restored.optimizer.build(restored.trainable_weights)
    restored.load_weights(path)
    got, compiled = stretches_run_by(restored, X, Y, batch_size=8)
    assert all(compiled)
    assert_close(got, train(whole, X, Y, batch_size=8), rtol=0, atol=0)


@pytest.mark.parametrize("reason", ["setting", "determinism", "threads"])
def test_a_long_run_may_stay_uncompiled(reason, short_runs, monkeypatch):
    if reason == "setting":
        monkeypatch.setenv("MIRRORFLOW_COMPILE_UPDATE", "off")
    elif reason == "determinism":
        monkeypatch.setattr(graphs, "must_be_deterministic", lambda: True)
    else:
        monkeypatch.setenv("TF_OVERRIDE_GLOBAL_THREADPOOL", "false")
        monkeypatch.setattr(tf.config.threading, "get_intra_op_parallelism_threads", lambda: 1)
    assert stretches_run_by(build(mirrored(2)), X, Y, batch_size=8)[1] == [False] * 4


@pytest.mark.parametrize("wanted", [False, True])
def test_a_short_run_is_compiled_only_when_asked(pair, wanted):
    model = build(pair, jit_compile=wanted)
    assert stretches_run_by(model, X[:16], Y[:16], batch_size=8)[1] == [wanted] * 2


@contextlib.contextmanager
def all_compiled():
    with (
        mock.patch.object(stretches, "_FEWEST_OPS", 1),
        mock.patch.object(compilation.LongRun, "has_begun", return_value=True),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("error", "XLA is left out")
        yield


def compiled_session(strategy, name):
    with all_compiled():
        return session(strategy, name)


@pytest.mark.sampled(0)
@pytest.mark.parametrize("name", CASES)
def test_own_steps_in_one_process(name):
    same_as_one_device(lambda strategy: compiled_session(strategy, name), atol=1e-5)


@pytest.mark.sampled(0)
@on("2x1-mpi")
@pytest.mark.parametrize("name", CASES)
def test_own_steps_on_workers(job, name):
    like_one_device(job, lambda strategy: compiled_session(strategy, name), atol=1e-5)


def looked_up():
    lookup = layers.IntegerLookup(vocabulary=[3, 5, 8])
    rest = layers.Embedding(4, 3), layers.GlobalAveragePooling1D(), layers.Dense(2)
    return keras.Sequential([keras.Input((5,), dtype="int64"), lookup, *rest])


class KeepsBatch(layers.Layer):
    def build(self, shape):
        self.last = tf.Variable(tf.zeros([0, 4]), trainable=False, shape=[None, 4])

    def call(self, x):
        self.last.assign(tf.tanh(x @ tf.transpose(x) @ x))
        return x


@pytest.mark.sampled(1)
@pytest.mark.parametrize("make", [looked_up, lambda: network(KeepsBatch())])
def test_shapes_that_no_op_shows(make, pair):
    x = np.abs(X[:17] * 4).astype("int64")

    def job(strategy):
        with all_compiled():
            return train(build(strategy, make), x, Y[:17], batch_size=8, epochs=2)

    same_as_one_device(job, pair)


@pytest.mark.sampled(1)
@on_two
@pytest.mark.parametrize("reason", ["failure", "cpu", "determinism"])
def test_no_worker_compiles_if_one_cannot(job, reason):
    def work(strategy):
        obstacle = {
            "failure": mock.patch.object(stretches, "compile_all", side_effect=KeyError),
            "cpu": mock.patch.object(process, "instruction_sets", lambda: ["another"]),
            "determinism": mock.patch.object(graphs, "must_be_deterministic", lambda: True),
        }[reason]
        with (
            all_compiled(),
            obstacle if worker(strategy) else contextlib.nullcontext(),
            warnings.catch_warnings(record=True) as caught,
        ):
            warnings.simplefilter("always")
            results, compiled = stretches_run_by(build(strategy), X, Y, batch_size=16)
        return results, compiled, any(one.category is FallbackWarning for one in caught)

    for results, *rest in job(work):
        assert_close(results, train(build(None), X, Y, batch_size=16))
        assert rest == [[False, False], reason == "failure"]


@pytest.mark.sampled(0)
@on_two
def test_a_stretch_ends_with_a_gradient_before_the_backward_pass_goes_on(job):
    def work(strategy):
        joined, groups = stretches.joining.joined, []

        def spy(plan, graph, steps):
            groups.extend([node.op for node in one] for one in steps if isinstance(one, tuple))
            return joined(plan, graph, steps)

        with (
            all_compiled(),
            mock.patch.object(stretches, "_GRADIENT_BYTES", 4 * 2 * 4),  # The last layer's kernel.
            mock.patch.object(stretches.joining, "joined", spy),
        ):
            train(build(strategy, lambda: network(use_bias=False)), X, Y, batch_size=32)
        return [ops.count("MatMul") for ops in groups if "MatMul" in ops]

    # Both layers and the last one's gradient, and then its input's and the first one's.
    assert job(work) == [[3, 2]] * 2
