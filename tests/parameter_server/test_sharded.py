"""A sharded variable against a plain one. Shards on logical CPUs act as those on servers do."""

import itertools
import random

import numpy as np
import pytest
import tensorflow as tf

from mirrorflow.experimental import ShardedVariable, partitioners
from mirrorflow.variables import lookups

WHOLE = np.arange(1.0, 22.0, dtype="float32").reshape(7, 3)


def sharded(value=WHOLE, cuts=(3, 5)):
    return ShardedVariable([*map(tf.Variable, np.split(value, cuts))], "table")


@pytest.fixture(autouse=True)
def hooks(pair):
    lookups.register()
    with pair.scope():
        pass


INDICES = [
    0,
    -1,
    slice(2, 6),
    slice(None, None, -2),
    slice(4, 4),
    (4, 1),
    (slice(1, 9), 2),
    (..., 0),
    None,
]


@pytest.mark.sampled(5)
@pytest.mark.parametrize("where", INDICES, ids=str)
def test_slices_read_and_assign(mode, where):
    variable, wanted = sharded(), WHOLE.copy()
    np.testing.assert_array_equal(mode(lambda: variable[where]), wanted[where])
    wanted[where] *= -1
    mode(lambda: variable[where].assign(wanted[where]) is None)
    np.testing.assert_array_equal(variable, wanted)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("seed", range(4))
def test_random_writes_equal_a_plain_variables(mode, seed):
    chance, rng = random.Random(seed), np.random.default_rng(seed)
    ours, plain = sharded(cuts=sorted(chance.sample(range(1, 7), 2))), tf.Variable(WHOLE)
    rows, values = rng.permutation(7)[:4], rng.uniform(1, 9, (7, 3)).astype("float32")
    writes = [(name, [values]) for name in ("assign", "assign_add", "assign_sub")]
    for kind in "update", "add", "sub", "mul", "div", "min", "max":
        writes.append(
            (f"scatter_{kind}", [tf.IndexedSlices(tf.constant(values[:4]), tf.constant(rows))])
        )
    for kind in "update", "add", "sub", "min", "max":
        writes.append((f"scatter_nd_{kind}", [np.stack([rows, rows % 3], 1), values[:4, 0]]))
    writes.append(
        ("scatter_add", [tf.IndexedSlices(tf.constant(2.0), tf.constant([[6, 0], [6, 3]]))])
    )
    chance.shuffle(writes)

    def history(variable):
        return [tf.convert_to_tensor(getattr(variable, name)(*given)) for name, given in writes]

    np.testing.assert_allclose(mode(history, ours), history(plain), 1e-6)


SPARSE = tf.sparse.from_dense([[6, 2, 0], [0, 0, 0], [3, 3, 5]])
READS = {
    "gather": lambda v: tf.gather(v, [[6, 0], [3, 3]]),
    "gather_nd": lambda v: tf.gather_nd(v, [[6, 1], [0, 2]]),
    "lookup": lambda v: tf.nn.embedding_lookup(v, tf.constant([[1, 6], [1, 4]]), max_norm=9.0),
    "ragged": lambda v: tf.nn.embedding_lookup(v, tf.ragged.constant([[5], [], [0, 4]])).values,
    "sparse": lambda v: tf.nn.embedding_lookup_sparse(v, SPARSE, None, "mean"),
    "safe": lambda v: tf.nn.safe_embedding_lookup_sparse(v, SPARSE.with_values(SPARSE.values - 3)),
    "default": lambda v: tf.nn.safe_embedding_lookup_sparse(v, SPARSE, default_id=4),
    "dense": lambda v: v @ tf.ones([3, 2]) + v[1, 1],
}


@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", READS)
def test_reads_and_their_gradients(mode, name):
    def run(variable):
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(variable)
            value = READS[name](variable)
            loss = tf.reduce_sum(value**2)
        gradient = tape.gradient(loss, {"table": variable})["table"]
        return value, tf.convert_to_tensor(gradient), isinstance(gradient, tf.IndexedSlices)

    *got, is_sparse = mode(run, sharded())
    graph = tf.function(run).get_concrete_function(sharded()).graph
    reads_whole = any(op.type == "ReadVariableOp" for op in graph.get_operations())
    assert bool(is_sparse) == (not reads_whole) == (name != "dense")
    for one, wanted in zip(got, run(tf.Variable(WHOLE)), strict=False):
        np.testing.assert_allclose(one, wanted, 1e-5, 1e-4)


def test_bad_input_changes_nothing():
    variable = sharded()
    with pytest.raises(ValueError, match=r"Expected a value of shape \(7, 3\).*received shape"):
        variable.assign(WHOLE[:6])
    for row in (7, -1):
        with pytest.raises(tf.errors.InvalidArgumentError):
            tf.gather(variable, [row])
    np.testing.assert_array_equal(variable, WHOLE)
    with pytest.raises(ValueError, match="differ only in the first axis"):
        ShardedVariable([tf.Variable([1.0]), tf.Variable([[1.0]])])


def test_a_checkpoint_opens_on_any_shard_count(tmp_path):
    makers = [tf.Variable, sharded, lambda value: sharded(value, [1, 2, 6])]
    for save, load in itertools.product(makers, repeat=2):
        path = tf.train.Checkpoint(table=save(WHOLE)).write(tmp_path / "checkpoint")
        restored = load(0 * WHOLE)
        tf.train.Checkpoint(table=restored).read(path).assert_consumed()
        np.testing.assert_array_equal(restored, WHOLE)


def test_a_saved_model_holds_one_variable(tmp_path):
    module = tf.Module()
    module.table = table = sharded()
    ids = [tf.TensorSpec([None], tf.int32)]
    module.look_up = tf.function(lambda ids: tf.nn.embedding_lookup(table, ids), ids)
    module.clear = tf.function(lambda ids: table.scatter_mul(tf.IndexedSlices(0.0, ids))[0], ids)
    module.look_up([1])
    tf.saved_model.save(module, tmp_path)
    loaded = tf.saved_model.load(tmp_path)
    assert (loaded.table.name, loaded.table.shape) == ("table:0", (7, 3))
    loaded.clear([6])
    np.testing.assert_array_equal(loaded.look_up([6, 4]), [[0, 0, 0], WHOLE[4]])


@pytest.mark.parametrize("seed", range(3))
def test_partitioners_agree_with_tensorflows(seed):
    chance = random.Random(seed)
    for _ in range(50):
        shape = tf.TensorShape([chance.randint(1, 40) for _ in range(chance.randint(1, 3))])
        given = shape, chance.choice([tf.float32, tf.string, tf.int8]), chance.randrange(shape.rank)
        size, most = chance.randint(1, 999), chance.randint(1, 9)
        for name, arguments in (
            ("Fixed", [most]),
            ("Min", [size, most]),
            ("Max", [size, most]),
            ("Max", [size]),
        ):
            name += "ShardsPartitioner" if name == "Fixed" else "SizePartitioner"
            ours, theirs = (
                getattr(m, name)(*arguments)
                for m in (partitioners, tf.distribute.experimental.partitioners)
            )
            assert ours(*given) == theirs(*given)


@pytest.mark.parametrize("count", [0, -1, 1.5, "2", None, True])
def test_an_impossible_shard_count(count):
    with pytest.raises(ValueError, match="at least 1 for `num_shards`, received"):
        partitioners.FixedShardsPartitioner(count)
