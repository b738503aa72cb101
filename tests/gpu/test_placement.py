"""Values and resources for which a GPU has no kernel, or which it keeps in host memory."""

import contextlib

import keras
import numpy as np
import pytest
import tensorflow as tf

import mirrorflow
from mirrorflow.data.sharding.plan import Sharding
from tests.gpu.support import memory_of
from tests.keras.support import assert_close, build, dataset, train
from tests.support import as_lists, devices, local, mirrored, rank, replica
from tests.workers.support import on, worker

DTYPES = """bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 bfloat16 float16 float32 float64
    complex64 complex128""".split()  # noqa: SIM905
WORDS = tf.ragged.constant([["a"], [], ["b", "c"], ["d"], ["e", "f", "g"]])
NUMBERS = tf.strings.length(WORDS)
ELEMENTS = {
    "numbers": {name: np.arange(5).astype(tf.as_dtype(name).as_numpy_dtype) for name in DTYPES},
    "strings": WORDS.to_tensor(),
    "ragged": NUMBERS,
    "ragged strings": WORDS,
    "sparse": NUMBERS.to_sparse(),
    "sparse strings": WORDS.to_sparse(),
}


def plain(value):
    if isinstance(value, tf.RaggedTensor):
        return value.to_list()
    with tf.device("CPU:0"):
        is_sparse = isinstance(value, tf.SparseTensor)
        return (tf.sparse.to_dense(value) if is_sparse else value).numpy().tolist()


def batches_of(kind):
    with tf.device("CPU:0"):
        rows = tf.data.Dataset.from_tensor_slices((np.arange(5.0), ELEMENTS[kind]))
        return rows.batch(4)


READS = {
    "eager": lambda data: [*data],
    "traced": lambda data: tf.function(lambda own: [next(own), next(own)])(iter(data)),
    "optional": lambda data: tf.function(
        lambda own: [own.get_next_as_optional().get_value() for _ in "12"]
    )(iter(data)),
    "eager optional": lambda data: [
        tf.function(lambda optional: optional.get_value())(own.get_next_as_optional())
        for own in [iter(data)] * 2
    ],
    "made in a function": lambda data: tf.function(lambda: [next(o) for o in [iter(data)] * 2])(),
}


@pytest.mark.sampled(gpus=7)
@pytest.mark.parametrize("read", READS)
@pytest.mark.parametrize("kind", ELEMENTS)
def test_every_kind_of_element_arrives_by_every_kind_of_read(pair, kind, read):
    steps = READS[read](pair.experimental_distribute_dataset(batches_of(kind)))
    for step, batch in zip(steps, batches_of(kind), strict=True):
        shares = [tf.nest.flatten(share) for share in pair.experimental_local_results(step)]
        got = [plain(first) + plain(second) for first, second in zip(*shares, strict=True)]
        assert got == [*map(plain, tf.nest.flatten(batch))]


@pytest.mark.parametrize("kind", ["numbers", "strings", "ragged", "sparse"])
def test_shares_are_prefetched_into_each_gpus_memory(pair, kind):
    numbers, _ = next(iter(pair.experimental_distribute_dataset(batches_of(kind))))
    assert [*map(memory_of, numbers.values)] == devices(2)


@pytest.mark.sampled(gpus=2)
@pytest.mark.parametrize("kind", ELEMENTS)
def test_a_position_holds_every_kind_of_element(pair, kind, tmp_path):
    distributed = pair.experimental_distribute_dataset(batches_of(kind))
    first, second = iter(distributed), iter(distributed)
    next(first)
    tf.train.Checkpoint(input=second).read(tf.train.Checkpoint(input=first).write(tmp_path / "a"))
    last = tf.nest.flatten(pair.experimental_local_results(next(second))[0])
    assert [*map(plain, last)] == [*map(plain, tf.nest.flatten([*batches_of(kind)][1]))]


@pytest.mark.sampled(gpus=4)
@pytest.mark.parametrize("place", ["eager", "traced", "nested"])
@pytest.mark.parametrize("kind", ELEMENTS)
def test_every_kind_of_value_is_gathered(pair, kind, place):
    def gather(share):
        return replica().all_gather(share, 0)

    step = (lambda share: tf.function(gather)(share)) if place == "nested" else gather

    def run(batch):
        return pair.run(step, (batch,))

    batch = next(iter(pair.experimental_distribute_dataset(batches_of(kind))))
    result = run(batch) if place == "eager" else tf.function(run)(batch)
    want = tf.nest.map_structure(plain, next(iter(batches_of(kind))))
    for copy in pair.experimental_local_results(result):
        assert tf.nest.map_structure(plain, copy) == want


@pytest.mark.sampled(gpus=3)
@pytest.mark.parametrize("dtype", [*DTYPES[1:], "string", "bool"])
def test_variables_of_every_dtype(pair, dtype, mode, tmp_path):
    zero, one = np.array([[b"", b"1"] if dtype == "string" else [0, 1]]).T
    zero, one = (tf.constant(v.astype(tf.as_dtype(dtype).as_numpy_dtype)) for v in (zero, one))
    with pair.scope():
        variable = tf.Variable(zero, aggregation=tf.VariableAggregation.ONLY_FIRST_REPLICA)
    saved = tf.train.Checkpoint(variable=variable)
    mode(lambda: pair.run(lambda: variable.assign(zero if rank() else one)))
    path = saved.write(tmp_path / "a")
    variable.assign(zero)
    saved.read(path)
    assert local(pair, variable) == as_lists([one, one])
    mirrorflow.testing.assert_in_sync([variable])


def test_lookup_tables_and_python_ops_in_a_step(pair, mode):
    with pair.scope():
        table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["b"], [7]), 1)

    def step():
        found = table.lookup(tf.constant("ab"[rank()]))
        doubled = tf.numpy_function(lambda x: x + x, [found], tf.int32)
        return replica().all_reduce("SUM", [doubled, tf.py_function(float, [found], tf.float32)])

    assert local(pair, mode(lambda: pair.run(step))) == [[16, 8]] * 2


def test_a_model_that_takes_text(pair):
    def network():
        words = keras.layers.TextVectorization(vocabulary=[*"abc"], output_sequence_length=2)
        text = keras.Input((), dtype="string")
        embedded = keras.layers.Flatten()(keras.layers.Embedding(5, 3)(words(text)))
        return keras.Model(text, keras.layers.Dense(1)(embedded))

    data = dataset((["a b", "c", "b b", "x", "c a"], np.arange(5.0)), 4)
    assert_close(train(build(pair, network), data), train(build(None, network), data))


@contextlib.contextmanager
def without_soft_placement():
    tf.config.set_soft_device_placement(False)
    try:
        yield
    finally:
        tf.config.set_soft_device_placement(True)


def test_our_own_ops_need_no_soft_placement():
    strategy, rows = mirrored(2), tf.data.Dataset.from_tensor_slices(np.float32([1, 2, 3])).batch(2)

    def add(share):
        total.assign_add(tf.reduce_sum(share))
        return tf.function(lambda: replica().all_reduce("SUM", tf.reduce_sum(share)))()

    with without_soft_placement():
        with strategy.scope():
            total = tf.Variable(0.0, aggregation=tf.VariableAggregation.SUM)
        iterator = iter(strategy.experimental_distribute_dataset(rows))
        step = tf.function(lambda: strategy.run(add, (next(iterator),)))
        sums = [local(strategy, step()) for _ in "12"]
    assert (sums, float(total)) == ([[3, 3], [3, 3]], 6)


def test_a_functions_results_are_known_by_where_they_are(pair):
    first, second = tf.function(lambda: pair.run(lambda: tf.random.normal([2])))().values
    assert (second.device, memory_of(second)) == (first.device, "GPU:1")
    assert memory_of(pair.extended.broadcast_to(first, second)) == "GPU:1"


def test_an_int32_variable_has_no_packed_handle(pair):
    with pair.scope():
        count = tf.Variable(0)
    with pytest.raises(mirrorflow.errors.DeviceError, match="keeps int32 variables on the host"):
        _ = count.packed_handle


def test_a_shuffle_that_cannot_be_pinned_for_a_variable_on_a_gpu_is_refused():
    def repeatable(place):
        with tf.device(place):
            noise = keras.layers.RandomBrightness(0.0)
        rows = tf.data.Dataset.range(20, output_type="float32").shuffle(20).batch(20)
        return Sharding(rows.map(lambda x: noise(tf.reshape(x, [-1, 1, 1, 1]))), repeatable=True)

    def order(sharding):
        return next(iter(sharding.epoch(0))).numpy().tolist()

    with pytest.raises(ValueError, match=r"resumed run, but it uses a variable on GPU:0.* CPU"):
        repeatable("GPU:0")
    assert order(repeatable("CPU:0")) == order(repeatable("CPU:0"))


@on("2x1-nccl", "2x2-nccl")
@pytest.mark.sampled(gpus=0)
def test_the_chiefs_rows_reach_each_gpu_from_a_pipeline_with_a_variable_there(job):
    def work(strategy):
        one = tf.Variable(1, dtype=tf.int64)
        rows = tf.data.Dataset.from_tensor_slices(np.roll(np.arange(24), worker(strategy)))
        rows = rows.shuffle(24).batch(4).map(lambda x: (x * one, tf.strings.as_string(x)))
        steps = list(strategy.experimental_distribute_dataset(rows))
        for numbers, texts in steps:
            shares = strategy.experimental_local_results(numbers)
            own = map(tf.DeviceSpec.from_string, strategy.extended.worker_devices)
            expected = [device.replace(task=worker(strategy)).to_string() for device in own]
            assert [share.device for share in shares] == expected
            assert all("CPU" in text.device for text in strategy.experimental_local_results(texts))
        return sorted(row for numbers, _ in steps for row in as_lists(strategy.gather(numbers, 0)))

    assert job(work) == [[*range(24)]] * 2


def test_a_dataset_that_is_already_on_a_gpu_is_refused(pair):
    moved = (
        tf.data.Dataset.range(4).batch(2).apply(tf.data.experimental.prefetch_to_device("GPU:0"))
    )
    with pytest.raises(ValueError, match="Leave that call out"):
        pair.experimental_distribute_dataset(moved)
    with pytest.raises(ValueError, match="Leave that call out"):
        pair.distribute_datasets_from_function(lambda _: moved.take(2))
