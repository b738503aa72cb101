import gc

import numpy as np
import pytest
import tensorflow as tf
from keras.src.trainers.data_adapters.array_data_adapter import ArrayDataAdapter
from tensorflow.python.data.experimental.ops import global_shuffle_op
from tensorflow.python.eager import context

from mirrorflow._tf import dataset_graph
from mirrorflow._tf.data import dataset_from, variant_of
from mirrorflow.data.sharding import fixed_order
from mirrorflow.data.sharding.pipeline import Pipeline
from mirrorflow.data.sharding.plan import Sharding
from tests.data.support import ALL, ROWS, Dataset, flat, rows

AUTOTUNE = tf.data.AUTOTUNE


def pinned(dataset, seed=7):
    return Sharding(dataset, Pipeline(seed=seed), repeatable=True)


def runs(make, seed=7):
    """Each run builds its own dataset."""
    shardings = [pinned(make(), seed) for _ in range(2)]
    assert not any(sharding.hazards for sharding in shardings)
    return shardings


def common_order(shardings, epoch):
    first, *others = [flat(sharding.epoch(epoch)) for sharding in shardings]
    assert others == [first] * len(others)
    return first


def block(start):
    return Dataset.range(start * 12, start * 12 + 12)


def permuted(permute):
    return Dataset.from_tensors(tf.range(ROWS, dtype=tf.int64)).map(permute).unbatch()


def raw_shuffle(op, **arguments):
    variant = op(
        input_dataset=variant_of(rows()),
        buffer_size=ROWS,
        output_types=[tf.int64],
        output_shapes=[[]],
        **arguments,
    )
    return dataset_from(variant, rows().element_spec)


RANDOM_ORDERS = {
    "shuffle": lambda: rows().shuffle(ROWS),
    "seeded shuffle": lambda: rows().shuffle(ROWS, seed=3),
    "first shuffle op": lambda: raw_shuffle(tf.raw_ops.ShuffleDataset, seed=0, seed2=0),
    "second shuffle op": lambda: raw_shuffle(
        tf.raw_ops.ShuffleDatasetV2,
        seed_generator=tf.raw_ops.AnonymousSeedGenerator(seed=0, seed2=0, reshuffle=True)[0],
    ),
    "fused repeat": lambda: raw_shuffle(
        tf.raw_ops.ShuffleAndRepeatDataset, seed=0, seed2=0, count=1
    ),
    "in flat_map": lambda: Dataset.range(2).flat_map(lambda i: block(i).shuffle(12)),
    "in loose interleave": lambda: Dataset.range(2).interleave(
        lambda i: block(i).shuffle(12), num_parallel_calls=AUTOTUNE, deterministic=False
    ),
    "two functions deep": lambda: Dataset.range(2).flat_map(
        lambda i: block(i).batch(12).map(tf.random.shuffle, num_parallel_calls=2).unbatch()
    ),
    "datasets as elements": lambda: Dataset.from_tensor_slices(
        [block(0).shuffle(12), block(1).shuffle(12)]
    ).flat_map(lambda dataset: dataset),
    "random keys": lambda: (
        Dataset.zip(rows(), Dataset.random())
        .batch(ROWS)
        .map(lambda x, keys: tf.gather(x, tf.argsort(keys)))
        .unbatch()
    ),
    "sample_from_datasets": lambda: Dataset.sample_from_datasets([block(0), block(1)]),
    "random selector": lambda: Dataset.choose_from_datasets(
        [block(0), block(1)],
        Dataset.range(500).map(lambda _: tf.random.uniform([], 0, 2, tf.int64)),
        stop_on_empty_dataset=False,
    ),
    "tf.random.shuffle": lambda: permuted(tf.random.shuffle),
    "in a call": lambda: permuted(lambda x: tf.function(tf.random.shuffle)(x)),
    "in a branch": lambda: permuted(
        lambda x: tf.cond(x[0] == 0, lambda: tf.random.shuffle(x), lambda: x)
    ),
    "sorted noise": lambda: permuted(lambda x: tf.gather(x, tf.argsort(tf.random.normal([ROWS])))),
    "after a cache": lambda: rows().cache().shuffle(ROWS),
    "made by a function": lambda: tf.function(lambda: rows().map(tf.abs).shuffle(ROWS))(),
}


@pytest.mark.sampled(7)
@pytest.mark.parametrize("name", RANDOM_ORDERS)
def test_runs_agree_on_an_order_that_is_new_in_each_epoch_and_repetition(name):
    shardings = runs(lambda: RANDOM_ORDERS[name]().repeat(2).batch(5))
    orders = []
    for epoch in range(2):
        order = common_order(shardings, epoch)
        orders += [tuple(order[:ROWS]), tuple(order[ROWS:])]
    assert [sorted(order) for order in orders] == [ALL] * 4
    assert len(set(orders)) == 4


def test_global_shuffle():
    shardings = runs(lambda: global_shuffle_op._global_shuffle(rows()).batch(5))
    assert sorted(common_order(shardings, 0)) == ALL
    assert common_order(shardings, 0) != common_order(shardings, 1)


def test_order_depends_only_on_seed_and_epoch():
    def make():
        return rows().shuffle(ROWS).batch(4)

    used, fresh = runs(make)
    flat(used.epoch(0))
    assert flat(used.epoch(3)) == flat(fresh.epoch(3)) == flat(fresh.epoch(3))
    assert flat(runs(make, seed=8)[0].epoch(3)) != flat(fresh.epoch(3))


@pytest.mark.parametrize("seed", [None, 4])
def test_order_stays_when_reshuffling_is_off(seed):
    def make():
        return rows().shuffle(ROWS, seed, reshuffle_each_iteration=False).repeat().take(ROWS)

    shardings = runs(make)
    order = common_order(shardings, 0)
    assert common_order(shardings, 1) == order != ALL
    assert seed is None or order == flat(make())


def fixed(seed):
    return rows().shuffle(ROWS, seed, reshuffle_each_iteration=False)


def cached(dataset):
    dataset = dataset.cache()
    list(dataset)
    return dataset


def below_half(marked):
    return marked.filter(lambda _, noise: noise < 0.5).map(lambda x, _: x)


SPLITS = {
    "take": lambda seed: fixed(seed).take(10).shuffle(10),
    "skip after batch": lambda seed: fixed(seed).batch(4).skip(2),
    "shard": lambda seed: fixed(seed).shard(3, 0),
    "enumerate": lambda seed: (
        fixed(seed).enumerate().filter(lambda i, _: i < 9).map(lambda _, x: x)
    ),
    "cached shuffle": lambda seed: cached(rows().shuffle(ROWS, seed)).take(10),
    "cached noise": lambda seed: below_half(
        cached(rows().map(lambda x: (x, tf.random.uniform([], seed=seed))))
    ),
}


@pytest.mark.parametrize("name", SPLITS)
def test_a_split_keeps_its_examples_or_is_refused(name):
    with pytest.raises(
        ValueError, match=r"same examples in a resumed run.*Give that step a `seed`"
    ):
        pinned(SPLITS[name](None))
    dataset = SPLITS[name](4)
    sharding = pinned(dataset)
    assert [sorted(flat(sharding.epoch(n))) for n in range(2)] == [sorted(flat(dataset))] * 2


SEEDED_SPLITS = {
    "whole": lambda: Dataset.range(2).interleave(lambda i: block(i).shuffle(12, 5), 2),
    "in a function": lambda: Dataset.range(2).flat_map(lambda i: block(i).shuffle(12, 5).take(6)),
    "noise": lambda: below_half(rows().map(lambda x: (x, tf.random.uniform([], seed=1)))),
    "interleave": lambda: Dataset.range(20).interleave(block).take(30),
}


@pytest.mark.parametrize("name", SEEDED_SPLITS)
def test_a_split_that_every_pass_repeats_keeps_its_examples(name):
    dataset = SEEDED_SPLITS[name]()
    sharding = pinned(dataset)
    assert flat(sharding.epoch(0)) == flat(sharding.epoch(1)) == flat(dataset) == flat(dataset)


def test_shuffles_that_were_in_step_stay_so():
    def same_seed():
        return Dataset.zip(rows().shuffle(ROWS, 1), rows().shuffle(ROWS, 1))

    def same_dataset():
        shuffled = rows().shuffle(ROWS, reshuffle_each_iteration=False)
        return Dataset.zip(shuffled, shuffled.map(tf.abs))

    def unrelated():
        return Dataset.zip(rows().shuffle(ROWS), rows().shuffle(ROWS))

    for make, in_step in (same_seed, True), (same_dataset, True), (unrelated, False):
        order = common_order(runs(make), 1)
        assert (order[::2] == order[1::2]) == in_step


@pytest.mark.parametrize("by_option", [False, True])
def test_parallel_steps_keep_their_order(by_option):
    def slow_at_first(x):
        steps = tf.where(x == 0, 3000, 0)
        (done,) = tf.while_loop(lambda i: i < steps, lambda i: [i + 1], [0])
        return x + tf.cast(done - steps, tf.int64)

    def make():
        options = tf.data.Options()
        options.deterministic = not by_option
        loose = None if by_option else False
        return rows().map(slow_at_first, 4, deterministic=loose).with_options(options)

    assert common_order(runs(make), 0) == ALL


def test_default_cycle_length_does_not_depend_on_the_machine():
    def make(length=None):
        return Dataset.range(20).interleave(lambda i: Dataset.from_tensors(i).repeat(2), length)

    assert common_order(runs(make), 0) == flat(make(fixed_order.CYCLE_LENGTH))


def test_cache_lasts_across_epochs_and_is_not_the_originals():
    with tf.device("CPU:0"):
        reads = tf.Variable(0, dtype=tf.int64)

    def make():
        dataset = rows().map(lambda x: x + 0 * reads.assign_add(1)).shuffle(ROWS).cache()
        flat(dataset)
        return dataset

    shardings = runs(make)
    reads.assign(0)
    next(iter(shardings[0].epoch(0)))
    first = common_order(shardings, 1)
    filled = int(reads)
    assert filled >= 2 * ROWS
    assert common_order(shardings, 2) == first
    assert int(reads) == filled


@pytest.mark.parametrize("shuffle", [True, "batch"])
def test_keras_arrays(shuffle):
    def make():
        return ArrayDataAdapter(np.arange(ROWS), batch_size=5, shuffle=shuffle).get_tf_dataset()

    shardings = runs(make)
    assert sorted(common_order(shardings, 0)) == ALL
    assert common_order(shardings, 0) != ALL
    if hasattr(ArrayDataAdapter, "_tf_shuffle"):  # Before Keras 3.16, the shuffle has no seed.
        assert common_order(shardings, 0) == flat(make())


def test_keras_arrays_with_a_stateful_shuffle(monkeypatch):
    monkeypatch.setattr(
        ArrayDataAdapter, "_tf_shuffle", lambda _, x: tf.random.shuffle(x), raising=False
    )
    shardings = runs(
        lambda: ArrayDataAdapter(np.arange(ROWS), batch_size=5, shuffle=True).get_tf_dataset()
    )
    assert sorted(common_order(shardings, 0)) == ALL
    assert common_order(shardings, 0) != common_order(shardings, 1)


def test_augmentation_stays_random_and_silent():
    def make():
        noisy = rows().shuffle(ROWS).map(lambda x: (x, tf.random.uniform([])))
        loaded = noisy.filter(lambda x, _: x >= 0).map(
            lambda x, noise: (x, tf.numpy_function(np.negative, [noise], tf.float32))
        )
        return loaded.batch(ROWS)

    (x, noise), (other_x, other_noise) = [next(iter(s.epoch(0))) for s in runs(make)]
    assert flat(x) == flat(other_x)
    assert flat(noise) != flat(other_noise)


def test_noise_that_a_later_filter_reads_is_pinned():
    def make():
        marked = Dataset.range(100).map(lambda x: (x, tf.random.uniform([])), 4)
        return marked.filter(lambda _, noise: noise < 0.5).map(lambda x, _: x).batch(50)

    shardings = runs(make)
    assert common_order(shardings, 0) != common_order(shardings, 1)


def test_spec_options_and_cardinality_are_kept():
    options = tf.data.Options()
    options.threading.private_threadpool_size = 3
    elements = {
        "ragged": tf.ragged.constant([[[1]], [[2, 3]], []]),
        "sparse": tf.sparse.eye(3),
        "pair": (["a", "b", "c"], None),
    }
    dataset = Dataset.from_tensor_slices(elements).with_options(options).shuffle(3)
    dataset = dataset.map(lambda x: {**x, "mixed": tf.random.shuffle(tf.range(4))}).batch(2)
    epoch = pinned(dataset).epoch(1)
    assert epoch.element_spec == dataset.element_spec
    assert epoch.options() == dataset.options()
    assert epoch.cardinality() == 2
    assert sorted(row for x in epoch for row in x["ragged"].to_list()) == [[], [[1]], [[2, 3]]]


def test_tables_and_variables_are_the_originals():
    with tf.device("CPU:0"):
        offset = tf.Variable(0, dtype=tf.int64)
    keys = tf.range(ROWS, dtype=tf.int64)
    fixed = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(keys, keys * 2), -1)
    mutable = tf.lookup.experimental.MutableHashTable(tf.int64, tf.int64, 0)
    shardings = runs(
        lambda: rows().shuffle(ROWS).map(lambda x: fixed[x] + offset + mutable.lookup(x))
    )
    offset.assign(100)
    mutable.insert(keys, -keys)
    assert sorted(common_order(shardings, 0)) == [100 + row for row in ALL]


def test_a_dataset_is_left_alone_unless_it_must_repeat(monkeypatch):
    monkeypatch.delattr(dataset_graph, "read")
    dataset = rows().shuffle(ROWS)
    assert Sharding(dataset).epoch(3) is dataset


def test_generator_is_a_hazard_and_not_consumed():
    once, spec = iter(ALL), tf.TensorSpec([], tf.int64)
    sharding = pinned(Dataset.from_generator(lambda: once, output_signature=spec).shuffle(ROWS))
    assert sharding.hazards == [fixed_order.READS_GENERATOR]
    assert sorted(flat(sharding.epoch(0))) == ALL


def python(function, *arguments, dtype=tf.int64):
    return tf.ensure_shape(tf.numpy_function(function, arguments, dtype), [])


UNSAFE = {
    "filter": ("random filter", lambda _: rows().filter(lambda _: tf.random.uniform([]) < 0.5)),
    "python filter": (
        "Python function",
        lambda _: rows().filter(lambda x: python(np.isfinite, x, dtype=tf.bool)),
    ),
    "python source": ("Python function", lambda _: rows().map(lambda _: python(int)).batch(2)),
    "python batches": (
        "Python function",
        lambda _: rows().map(lambda x: tf.py_function(tf.range, [x], tf.int64)),
    ),
    "windows": (
        "cannot be given a seed",
        lambda _: rows().group_by_window(lambda x: x % 2, lambda _, w: w.shuffle(4), 4),
    ),
    "file cache": ("in a file", lambda path: rows().shuffle(4).cache(str(path / "cache"))),
    "unserializable": (
        "cannot be serialized",
        lambda _: dataset_from(
            tf.raw_ops.NonSerializableDataset(
                input_dataset=variant_of(rows()), output_types=[tf.int64], output_shapes=[[]]
            ),
            rows().element_spec,
        ),
    ),
}


@pytest.mark.parametrize("name", UNSAFE)
def test_what_cannot_be_pinned_is_named(name, tmp_path):
    reason, make = UNSAFE[name]
    sharding = pinned(make(tmp_path))
    (hazard,) = sharding.hazards
    assert reason in hazard
    assert flat(sharding.epoch(0))


def test_data_service_is_a_hazard():
    server = tf.data.experimental.service.DispatchServer()
    dataset = rows().apply(
        tf.data.experimental.service.distribute("parallel_epochs", server.target)
    )
    assert "tf.data service" in pinned(dataset).hazards[0]
    server.stop()


def nested():
    return Dataset.range(2).shuffle(2).flat_map(lambda i: block(i).shuffle(12)).batch(ROWS)


def resident_megabytes():
    gc.collect()
    with open("/proc/self/statm") as status:
        return int(status.read().split()[1]) * 4096 / 2**20


@pytest.mark.sampled(0)
def test_large_array_is_not_copied_and_memory_stays_flat():
    dataset = Dataset.from_tensor_slices(tf.ones([200, 2**18])).shuffle(2).batch(2)
    next(iter(dataset))
    before = resident_megabytes()
    sharding = pinned(dataset)
    for epoch in range(30):
        next(iter(sharding.epoch(epoch)))
    assert resident_megabytes() - before < 100


def test_epochs_register_nothing_and_a_dropped_sharding_frees_its_functions():
    def functions():
        gc.collect()
        return {name for name in context.context().list_function_names() if "_rebuilt_" in name}

    before = functions()
    sharding = pinned(nested())
    own = functions() - before
    for epoch in range(3):
        flat(sharding.epoch(epoch))
    assert functions() - before == own != set()
    del sharding
    assert not functions() & own


@pytest.mark.parametrize("data", [np.arange(1000), ["long" * 200] * 2], ids=["numbers", "text"])
def test_data_too_large_for_a_graph_is_a_hazard(data, monkeypatch):
    monkeypatch.setattr(dataset_graph, "_PROTO_LIMIT", 1000)
    dataset = Dataset.from_tensor_slices(data).shuffle(8)
    sharding = pinned(dataset)
    assert "2 GB" in sharding.hazards[0]
    assert sharding.epoch(0) is dataset
