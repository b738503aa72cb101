"""The public interface matches `tf.distribute`'s, and keeps released programs working."""

import ast
import doctest
import importlib
import inspect
import pkgutil
import re
from inspect import Parameter

import pytest
import tensorflow as tf

import mirrorflow
from mirrorflow import versions
from tests.support import ROOT, run_script

SNAPSHOT = ROOT / "tests/api.txt"
MADE_BY_STRATEGIES = {
    "DistributedDataset",
    "DistributedIterator",
    "DistributedValues",
    "RemoteValue",
    "StrategyExtended",
}


def parameters(fn):
    """Names and defaults, without annotations."""
    signature = inspect.signature(fn)
    bare = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    return str(signature.replace(parameters=bare, return_annotation=signature.empty))


def public_members(kind):
    names = {*dir(kind)}
    if issubclass(kind, tf.Variable):  # The others serve its policy.
        names &= {*dir(tf.Variable), "handle", "numpy", "values", "variables"}
        names |= {"scatter_nd_max", "scatter_nd_min"}
    return sorted(name for name in names if not name.startswith("_"))


def outline(module):
    for name in module.__all__:
        value, path = getattr(module, name), f"{module.__name__}.{name}"
        if inspect.ismodule(value):
            yield from outline(value)
        elif not value.__module__.startswith("mirrorflow") or not inspect.isclass(value):
            yield path + (parameters(value) if inspect.isfunction(value) else "")
        elif issubclass(value, Exception):
            yield f"{path} < {', '.join(base.__name__ for base in value.__bases__)}"
        else:
            constructor = value.__new__ if issubclass(value, tuple) else value.__init__
            yield path + ("" if name in MADE_BY_STRATEGIES else parameters(constructor))
            exported_base = any(
                getattr(mirrorflow, base.__name__, None) is base for base in value.__mro__[1:]
            )
            for member in [] if exported_base else public_members(value):
                attribute = getattr(value, member)
                suffix = parameters(attribute) if inspect.isfunction(attribute) else ""
                yield f"{path}.{member}{suffix}"


def test_snapshot():
    """A change that breaks a released line needs a gain for users, and a step in CHANGELOG.md."""
    assert [*outline(mirrorflow), *outline(mirrorflow.keras)] == SNAPSHOT.read_text().splitlines()


def namespaces(path="", theirs=tf.distribute, ours=mirrorflow):
    """Each public name of the installed `tf.distribute`, with their value and ours."""
    for name in dir(theirs):
        if not (name.startswith("_") or "TPU" in name or name in ("rpc", "PreemptionWatcher")):
            pair = getattr(theirs, name), getattr(ours, name, None)
            if inspect.ismodule(pair[0]):
                yield from namespaces(f"{path}{name}.", *pair)
            else:
                yield pytest.param(name, *pair, id=path + name)


def assert_takes_their_calls(theirs, ours):
    """The same parameters and defaults. Ours may have more defaults, and more that have one."""
    expected, found = (list(inspect.signature(fn).parameters.values()) for fn in (theirs, ours))
    if [p.kind for p in expected] == [Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD]:
        expected = list(inspect.signature(theirs.__init__).parameters.values())[1:]
    assert [(p.name, p.kind) for p in found[: len(expected)]] == [
        (p.name, p.kind) for p in expected
    ], ours
    for one, other in zip(expected, found, strict=False):
        assert one.default is one.empty or one.default == other.default, (ours, one)
    assert all(p.default is not p.empty for p in found[len(expected) :]), ours


@pytest.mark.parametrize(("name", "theirs", "ours"), [*namespaces()])
def test_names_and_signatures_are_those_of_tf_distribute(name, theirs, ours):
    assert ours is not None
    if ours is theirs:
        return
    if name not in MADE_BY_STRATEGIES:
        assert_takes_their_calls(theirs, ours)
    for member in public_members(theirs) if inspect.isclass(theirs) else []:
        if inspect.isfunction(getattr(theirs, member)):
            assert_takes_their_calls(getattr(theirs, member), getattr(ours, member))
        else:
            assert hasattr(ours, member), member


def exported(module):
    for name in module.__all__:
        value = getattr(module, name)
        yield from exported(value) if inspect.ismodule(value) else [value]


def test_public_docstrings_say_where_a_call_is_valid():
    """A class's docstring speaks for its methods, and for its subclasses."""
    ours = {v for v in [*exported(mirrorflow), mirrorflow.keras.Resume] if callable(v)}
    silent = []
    for value in ours - {*exported(mirrorflow.errors)}:
        kinds = [one for one in getattr(value, "__mro__", [value]) if is_ours(one)]
        texts = [one.__doc__ or "" for one in kinds]
        if kinds and not (
            texts[0] and re.search(r"[Vv]alid (only )?(in|on|out|any|eag)", " ".join(texts))
        ):
            silent.append(value.__qualname__)
    assert not sorted(silent)


def is_ours(value):
    return value.__module__.startswith("mirrorflow")


@pytest.mark.parametrize(
    ("installed", "received"),
    [
        ({"Python": "3.11.0", "TensorFlow": "2.20.0rc1", "Keras": "3.16.2.dev2026"}, None),
        ({"TensorFlow": "2.9.0", "Keras": "3.16.0"}, "TensorFlow 2.9.0"),
        ({"Python": "3.15.1", "TensorFlow": "2.23.0-dev1"}, "Python 3.15.1 and TensorFlow 2.23"),
    ],
)
def test_versions_outside_the_tested_range_are_named(installed, received):
    message = versions.objection(installed)
    assert f"received {received}" in message if received else not message


def argument_names(fn):
    return list(inspect.signature(fn).parameters)


@pytest.mark.parametrize(
    "path",
    [
        "Strategy",
        "StrategyExtended",
        "ReplicaContext",
        "MirroredStrategy",
        "MultiWorkerMirroredStrategy",
        "OneDeviceStrategy",
        "experimental.CentralStorageStrategy",
        "CrossDeviceOps",
        "ReductionToOneDevice",
        "HierarchicalCopyAllReduce",
        "NcclAllReduce",
        "InputContext",
        "experimental.ValueContext",
    ],
)
def test_every_method_of_tf_distribute_is_our_own(path):
    def find(root):
        for name in path.split("."):
            root = getattr(root, name)
        return root

    ours = find(mirrorflow)
    peers = [find(tf.distribute)]
    if path in ("Strategy", "StrategyExtended", "ReplicaContext"):
        peers.append(find(tf.compat.v1.distribute))
    for peer in peers:
        for name in public_members(peer):
            owner = next(base for base in ours.__mro__ if name in vars(base))
            assert owner.__module__.startswith("mirrorflow"), name
            if peer is not peers[0] and inspect.isfunction(getattr(peer, name)):
                theirs = argument_names(getattr(peer, name))
                assert argument_names(getattr(ours, name))[: len(theirs)] == theirs, name


def test_docstring_examples():
    attempted = 0
    for found in pkgutil.walk_packages(mirrorflow.__path__, "mirrorflow."):
        module = importlib.import_module(found.name)
        result = doctest.testmod(module, extraglobs={"mirrorflow": mirrorflow, "tf": tf})
        assert not result.failed, found.name
        attempted += result.attempted
    assert attempted


def test_private_tensorflow_names_stay_in_the_bridge():
    private = re.compile(r"tensorflow\.(python|core)|tf\.__internal__")
    sources = [p for p in (ROOT / "mirrorflow").rglob("*.py") if p.parent.name != "_tf"]
    assert not [path.name for path in sources if private.search(path.read_text())]


def test_import_changes_nothing_starts_no_runtime_and_warns_once_of_a_version():
    output = run_script("""
        import sys, warnings
        import tensorflow as tf, keras
        from tensorflow.python.eager import context

        def functions():
            found = {}
            for name, module in list(sys.modules.items()):
                if name.startswith(("keras.src", "tensorflow.python")):
                    for key, value in list(vars(module).items()):
                        if type(value) is type(functions):
                            found[name, key] = value
                        elif issubclass(type(value), type):
                            found.update({(name, key, k): v for k, v in vars(value).items()
                                          if type(v) is type(functions)})
            return found

        before = functions()
        tf.__version__ = "2.99.0"
        with warnings.catch_warnings(record=True) as given:
            warnings.simplefilter("always")
            import mirrorflow
            from mirrorflow import MirroredStrategy, testing
        after = functions()
        print([key for key in before if after[key] is not before[key]])
        print(context.context()._initialized, mirrorflow.has_strategy())
        print([str(w.message) for w in given if w.category.__name__ == "CompatibilityWarning"])
    """)
    changed, started, warned = output.splitlines()
    assert (changed, started) == ("[]", "False False")
    (warning,) = ast.literal_eval(warned)
    assert "Expected TensorFlow>=2.20,<2.23, received TensorFlow 2.99.0." in warning
