"""With a Keras that lacks something private, only what needs it is refused."""

import contextlib
import functools
import shutil
import tempfile
from pathlib import Path

import keras
import pytest
import tensorflow as tf
from keras import layers

import mirrorflow
from mirrorflow.errors import CompatibilityError
from mirrorflow.keras import adapter, features, internals
from mirrorflow.keras.fit import legacy
from tests.jobs import RUN
from tests.keras import test_legacy
from tests.keras.support import assert_close, build, network, regression, sgd, train
from tests.support import local, mirrored, run_script
from tests.workers.support import on_two

pytestmark = [
    pytest.mark.cpus_only,
    pytest.mark.filterwarnings("ignore::mirrorflow.errors.DifferenceWarning"),
]
X, Y = regression(6)
NEEDS = adapter.NEEDS | legacy.NEEDS
#: By name, since a hook's wrapper is not to be sent to other processes.
INTERNALS = {
    str(one): one for one in [*(one for all_ in NEEDS.values() for one in all_), *adapter.OPTIONAL]
}


def needed_by(*chosen):
    return sorted({str(one) for feature in chosen for one in NEEDS[feature]})


@contextlib.contextmanager
def lacking(name):
    """The adapter as it would be installed if it had not found `name`. Keras itself is whole."""
    locate = internals.Internal.locate

    def locate_others(self):
        if str(self) == name:
            raise internals.unexpected(f"`{name}`", "no such name")
        return locate(self)

    with pytest.MonkeyPatch.context() as patch:
        for hook in (*adapter.HOOKS, *legacy.HOOKS):
            if str(hook) == name and hook.exists():
                owner, attribute = hook.locate()
                patch.setattr(owner, attribute, vars(owner)[attribute].__wrapped__)
        patch.setattr(internals.Internal, "locate", locate_others)
        patch.setattr(internals.Internal, "get", lambda self: getattr(*self.locate()))
        patch.setattr(features, "refused", {})
        patch.setattr(features, "setattr", patch.setattr, raising=False)  # To undo the refusals.
        features.refuse_incomplete(NEEDS)
        if features.LAYERS_IN_RUN in features.refused:
            patch.setattr(mirrorflow.core.adapters, "state_carriers", [])
        yield


def fit(strategy):
    return train(build(strategy), X, Y)


def step(strategy):
    with strategy.scope():
        weight, optimizer = tf.Variable(1.0), sgd(clipvalue=1.5)
    strategy.run(lambda: optimizer.apply([tf.constant(1.0)], [weight]))
    return float(weight)


def layer(strategy, kind):
    with strategy.scope():
        keras.utils.set_random_seed(1)
        made = kind()
        made.build(X.shape)
    return local(strategy, strategy.run(lambda: made(X, training=True))), made.get_weights()


def draws(strategy):
    with strategy.scope():
        seed = keras.random.SeedGenerator(1)
    return local(strategy, strategy.run(lambda: keras.random.normal([2], seed=seed)))


def resumed_fit(strategy):
    with tempfile.TemporaryDirectory() as folder:
        return train(build(None), X, Y, callbacks=[mirrorflow.keras.Resume(folder)])


def resumed_loop(strategy):
    with tempfile.TemporaryDirectory() as folder:
        return [*mirrorflow.checkpoint.Resume(folder, model=network()).epochs(2)]


def plain_loop(strategy):
    with strategy.scope(), tempfile.TemporaryDirectory() as folder:
        total = tf.Variable(0.0, aggregation="SUM")
        for _ in mirrorflow.checkpoint.Resume(folder, total=total).epochs(2):
            strategy.run(lambda: total.assign_add(1.0))
    return float(total)


def legacy_fit(strategy):
    return test_legacy.build(strategy).fit(X, Y, shuffle=False, verbose=0).history


#: Small programs, each with the features that it uses.
PROGRAMS = {
    fit: {features.FIT, features.OPTIMIZERS},
    step: {features.OPTIMIZERS, features.OPTIMIZERS_IN_RUN},
    functools.partial(layer, kind=lambda: layers.Dense(2)): {features.LAYERS_IN_RUN},
    functools.partial(layer, kind=layers.BatchNormalization): {
        features.LAYERS_IN_RUN,
        features.BATCH_NORMALIZATION_IN_RUN,
    },
    draws: {features.GLOBAL_SEED, features.SEEDS_IN_RUN},
    resumed_fit: {features.RESUME_FIT, features.RESUME_OBJECTS},
    resumed_loop: {features.RESUME_OBJECTS},
    legacy_fit: {features.LEGACY_FIT},
    plain_loop: set(),
    lambda strategy: fit(None): set(),
}


@functools.cache
def with_whole_keras(program):
    return program(mirrored(2))


@pytest.mark.sampled(1)
@pytest.mark.parametrize("name", INTERNALS)
def test_what_needs_it_is_refused_and_the_rest_has_the_same_numbers(name, monkeypatch):
    wanted = {program: with_whole_keras(program) for program in PROGRAMS}
    with lacking(name):
        assert features.refused or INTERNALS[name] in adapter.OPTIONAL
        if features.RESUME_OBJECTS in features.refused:
            monkeypatch.delitem(mirrorflow.core.adapters.random_states, "keras")
        for program, used in PROGRAMS.items():
            if used & features.refused.keys():
                with pytest.raises(CompatibilityError, match=f"cannot support.*`{name}`"):
                    program(mirrored(2))
            else:
                assert_close(program(mirrored(2)), wanted[program])


@pytest.mark.sampled(0)
@on_two
@pytest.mark.parametrize("name", needed_by(features.ADAPT, features.LEGACY_ADAPT))
def test_workers_refuse_a_layer_that_they_cannot_compare(job, name):
    def work(strategy):
        package = test_legacy.keras if name.startswith("tf_keras") else keras
        make = lambda: package.layers.Normalization(mean=1.0, variance=4.0)  # noqa: E731
        with strategy.scope():
            pass
        with lacking(name):
            with strategy.scope(), pytest.raises(CompatibilityError, match=f"workers.*`{name}`"):
                make()(X)
            return make()(X).numpy()

    assert_close(job(work), [(X - 1) / 2] * job.workers)


def changed_keras(folder, changes):
    """A copy of Keras in `folder`, in all of whose files each key has become its value."""
    ignored = shutil.ignore_patterns("*_test.py")
    shutil.copytree(Path(keras.__file__).parent, folder / "keras", ignore=ignored)
    for path in folder.rglob("*.py"):
        changed = text = path.read_text()
        for old, new in changes.items():
            changed = changed.replace(old, new)
        if changed != text:
            path.write_text(changed)


WITHOUT_KERAS = """
    import sys
    sys.path.insert(0, sys.argv[1])
    import tensorflow as tf, mirrorflow
    from mirrorflow.doctor import installation

    strategy = mirrorflow.MirroredStrategy(mirrorflow.testing.logical_cpus(2))
    with strategy.scope():
        weight = tf.Variable(0.0, aggregation="SUM")

    @tf.function
    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum((weight - x) ** 2) / 8
        weight.assign_sub(tape.gradient(loss, weight))

    rows = tf.data.Dataset.from_tensor_slices(tf.range(8.0))
    data = strategy.experimental_distribute_dataset(rows.batch(4))
    for batch in mirrorflow.checkpoint.Resume(sys.argv[1] + "/run", weight=weight).batches(data):
        strategy.run(step, (batch,))
    print(float(weight))
    print(sum(one.subject == "Keras" and one.level == "PROBLEM" for one in installation.findings()))
"""
WITH_KERAS = """
    import keras

    def fit():
        try:
            model = keras.Sequential([keras.Input([1]), keras.layers.Dense(1)])
            model.compile("sgd", "mse")
            model.fit(tf.ones([4, 1]), tf.ones([4, 1]), verbose=0)
            print("works")
        except mirrorflow.errors.CompatibilityError as error:
            print(" ".join(str(error).split()))

    fit()
    with strategy.scope():
        fit()
"""
#: Together they take something from every feature.
RENAMED = """_make_function _enumerate_iterator _flatten_layers _var_key _clip_gradients _moments
    GLOBAL_STATE_TRACKER in_stateless_scope compute_fans finalize_state TFDatasetAdapter
    ArrayDataAdapter MonitorCallback model_supports_jit""".split()  # noqa: SIM905


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    ("changes", "missing"),
    [
        pytest.param({"RemoteMonitor": "Renamed"}, "RemoteMonitor", id="public name"),
        pytest.param({one: f"{one}_2" for one in RENAMED}, "no such name", id="private names"),
    ],
)
def test_a_changed_keras_in_a_real_process(tmp_path, changes, missing):
    changed_keras(tmp_path, changes)
    weight, problems, alone, in_scope = run_script(
        WITHOUT_KERAS + WITH_KERAS, tmp_path
    ).splitlines()
    assert (float(weight), alone) == (5.5, "works")
    assert int(problems) > 5
    assert in_scope.startswith("mirrorflow cannot support")
    assert missing in in_scope


@pytest.mark.sampled(0)
def test_a_keras_that_cannot_be_imported(tmp_path):
    (tmp_path / "keras.py").write_text("raise ImportError('it is broken')")
    assert run_script(WITHOUT_KERAS, tmp_path).split() == ["5.5", "1"]


@pytest.mark.sampled(0)
def test_a_sharded_variable_has_a_gradient_without_keras(tmp_path, start):
    (tmp_path / "keras.py").write_text("raise ImportError('it is broken')")
    script = """
        partitioner = mirrorflow.experimental.partitioners.FixedShardsPartitioner(2)
        resolver = mirrorflow.cluster_resolver.TFConfigClusterResolver()
        with mirrorflow.experimental.ParameterServerStrategy(resolver, partitioner).scope():
            table = tf.Variable([1.0, 2.0, 3.0, 4.0])
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.square(table))
        print(len(table.variables), tape.gradient(loss, table).numpy(), "keras" in sys.modules)
    """
    code, output = start(script, [*RUN, "-n", "1", "--ps", "1"])()
    assert code == 0, output
    assert "2 [2. 4. 6. 8.] False" in output
