import contextlib
import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf

import mirrorflow
from mirrorflow.errors import ReplicaMismatchError
from tests.support import as_lists, local
from tests.workers.support import joined, on, on_each_shape, on_two, worker

Dataset = tf.data.Dataset
Policy = tf.data.experimental.AutoShardPolicy


def with_policy(dataset, policy):
    options = tf.data.Options()
    options.experimental_distribute.auto_shard_policy = policy
    return dataset.with_options(options)


def eagerly(strategy, distributed):
    """The rows of each step, from all replicas."""
    return [as_lists(strategy.gather(step, 0)) for step in distributed]


def traced(strategy, distributed):
    """A function that returns a pass's rows."""

    @tf.function
    def read():
        rows = tf.zeros([0], tf.int64)
        for step in distributed:
            tf.autograph.experimental.set_loop_options(
                shape_invariants=[(rows, tf.TensorShape([None]))]
            )
            rows = tf.concat([rows, strategy.gather(step, 0)], 0)
        return rows

    return lambda: as_lists(read())


@pytest.mark.sampled(1)
@on_each_shape
@pytest.mark.parametrize("policy", [Policy.AUTO, Policy.FILE], ids=lambda policy: policy.name)
def test_unseeded_shuffles_deliver_each_example_once(job, policy, tmp_path):
    for index, part in enumerate(np.split(np.arange(41), [1, 3, 30])):
        (tmp_path / f"{index}.txt").write_text("".join(f"{row}\n" for row in part))

    def work(strategy):
        lines = Dataset.list_files(str(tmp_path / "*.txt")).interleave(tf.data.TextLineDataset)
        rows = lines.shuffle(20).batch(5).map(lambda x: tf.strings.to_number(x, tf.int64))
        rows = with_policy(rows, policy)
        if not worker(strategy):
            next(iter(rows))
        with warnings.catch_warnings(action="error"):
            distributed = strategy.experimental_distribute_dataset(rows)
        again = strategy.experimental_distribute_dataset(rows)
        passes = [eagerly(strategy, one) for one in (distributed, distributed, again)]
        assert all(step for steps in passes for step in steps)
        read = traced(strategy, distributed)
        return [*(joined(steps) for steps in passes), read(), read()]

    orders, *others = job(work)
    assert others == [orders] * (job.workers - 1)
    assert [sorted(order) for order in orders] == [[*range(41)]] * 5
    assert len({*map(tuple, orders)}) == 5


@on_two
def test_seeded_shuffles_have_one_devices_order(job):
    def work(strategy):
        distribute = strategy.experimental_distribute_dataset
        rows = Dataset.range(20).shuffle(7, seed=3).batch(6)
        tf.random.set_seed(5)
        twice = Dataset.range(9).shuffle(9).batch(2).shuffle(3)
        repeated = Dataset.range(9).shuffle(9).repeat(3).batch(4)
        tf.random.set_seed(None)
        first = distribute(rows)
        passes = [first, first, first, distribute(rows), *[distribute(twice)] * 2]
        return [eagerly(strategy, one) for one in [*passes, distribute(repeated)]]

    assert job(work) == [work(mirrorflow.get_strategy())] * 2


@on_two
def test_a_seeded_order_of_files_repeats(job, tmp_path):
    for index in range(6):
        (tmp_path / f"{index}.txt").write_text(f"{index}\n")

    def work(strategy):
        names = Dataset.list_files(str(tmp_path / "*.txt"), seed=1)
        rows = with_policy(names.flat_map(tf.data.TextLineDataset).batch(2), Policy.FILE)
        return joined(eagerly(strategy, strategy.experimental_distribute_dataset(rows)))

    first = job(work)
    assert sorted(map(int, first[0])) == [*range(6)]
    assert job(work) == first


@on_two
def test_seeds_that_differ_by_worker_lose_nothing(job):
    def work(strategy):
        rows = Dataset.range(20).shuffle(20, seed=worker(strategy) + 1).batch(4)
        return sorted(joined(eagerly(strategy, strategy.experimental_distribute_dataset(rows))))

    assert job(work) == [[*range(20)]] * 2


@pytest.mark.sampled(2)
@on_each_shape
def test_workers_with_unequal_data_end_together(job):
    def rows(context):
        own = context.input_pipeline_id
        return Dataset.range(100 * own, 100 * own + 7 * own).batch(2, drop_remainder=True)

    def work(strategy):
        contexts = []
        distributed = strategy.distribute_datasets_from_function(
            lambda context: contexts.append(context) or rows(context)
        )
        steps = eagerly(strategy, distributed)
        assert int(distributed.cardinality()) == len(steps)
        assert traced(strategy, distributed)() == joined(steps)

        iterator = iter(distributed)
        take = tf.function(lambda iterator: strategy.gather(next(iterator), 0))
        assert [as_lists(take(iterator)) for _ in steps] == steps
        with pytest.raises(tf.errors.OutOfRangeError):
            take(iterator)
        assert not iterator.get_next_as_optional().has_value()
        return contexts, sorted(joined(steps))

    contexts = [mirrorflow.InputContext(job.workers, i, job.replicas) for i in range(job.workers)]
    wanted = [row for context in contexts for row in as_lists([*rows(context).unbatch()])]
    assert job(work) == [([context], wanted) for context in contexts]


@on("2x2-mpi")
def test_a_dataset_per_replica(job):
    def work(strategy):
        options = mirrorflow.InputOptions(experimental_replication_mode="per_replica")
        distributed = strategy.distribute_datasets_from_function(
            lambda c: Dataset.range(7).shard(c.num_input_pipelines, c.input_pipeline_id).batch(1),
            options,
        )
        return [local(strategy, step) for step in distributed]

    assert job(work) == [[[[0], [1]], [[4], [5]]], [[[2], [3]], [[6], []]]]


@on_two
def test_rows_shuffled_in_python_are_taken_from_the_chief(job, tmp_path):
    for row in range(12):
        (tmp_path / str(row % 2)).mkdir(exist_ok=True)
        (tmp_path / f"{row % 2}/{row}.txt").write_text(str(row))

    def work(strategy):
        np.random.seed(worker(strategy))
        texts = keras.utils.text_dataset_from_directory(tmp_path, batch_size=4)
        rows = np.random.permutation(1000)
        sources = [
            texts.map(lambda text, label: (tf.strings.to_number(text, tf.int32), label)),
            Dataset.from_tensor_slices((rows, rows % 2)).cache().batch(500),
        ]
        passes = []
        for source in sources:
            list(source)
            with pytest.warns(UserWarning, match="same rows in another order"):
                distributed = strategy.experimental_distribute_dataset(source)
            steps = eagerly(strategy, distributed)
            passes.append(sorted(joined(zip(*step, strict=True) for step in steps)))
        return passes

    assert job(work) == [[[(row, row % 2) for row in range(count)] for count in (12, 1000)]] * 2


@on_two
def test_datasets_that_differ_are_reported(job):
    def work(strategy):
        own, distribute = worker(strategy), strategy.experimental_distribute_dataset
        for data in np.arange(4) + own, np.arange(4000) * (own + 1), ["a", "b" * own]:
            with pytest.warns(UserWarning, match="Worker 1's dataset holds other data"):
                distribute(Dataset.from_tensor_slices(data).batch(2))
        with pytest.warns(UserWarning, match="Worker 1's dataset has another length"):
            longer = distribute(Dataset.range(2 + 2 * own).batch(2, drop_remainder=True))
        with pytest.warns(UserWarning, match="Worker 1's dataset has other seeds"):
            distribute(
                Dataset.range(4).shuffle(4, own + 1, reshuffle_each_iteration=False).batch(2)
            )
        with pytest.raises(ReplicaMismatchError, match="auto_shard_policy"):
            distribute(with_policy(Dataset.range(2).batch(2), Policy.OFF if own else Policy.DATA))
        hidden = Dataset.range(4).filter(lambda row: row < 2 + 2 * own)
        with pytest.raises(tf.errors.InvalidArgumentError, match="end at the same step"):
            eagerly(strategy, distribute(hidden.batch(2, drop_remainder=True)))
        return eagerly(strategy, longer)

    assert job(work) == [[[0, 1], [3]]] * 2


@on_two
@pytest.mark.parametrize("in_session", [False, True])
@pytest.mark.parametrize("seed", [None, 3])
def test_an_iterator_that_starts_again_shuffles_anew(job, in_session, seed):
    def work(strategy):
        with tf.Graph().as_default() if in_session else contextlib.nullcontext():
            iterator = strategy.make_dataset_iterator(
                tf.data.Dataset.range(20).shuffle(20, seed).batch(20)
            )
            if not in_session:
                return [(iterator.initialize(), as_lists(iterator.get_next()))[1] for _ in "ab"]
            start, share = iterator.initializer, iterator.get_next()
            with tf.compat.v1.Session() as session:
                return [(session.run(start), session.run(share).tolist())[1] for _ in "ab"]

    first, second = (joined(shares) for shares in zip(*job(work), strict=True))
    assert sorted(first) == sorted(second) == [*range(20)]
    assert first != second
