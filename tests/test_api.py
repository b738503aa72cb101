"""The public interface is permanent, and matches `tf.distribute`'s."""

import dataclasses
import doctest
import importlib
import inspect
import pkgutil
import re

import pytest
import tensorflow as tf

import mirrorflow
from tests.support import ROOT, run_script

SNAPSHOT = ROOT / "tests/api.txt"
MADE_BY_STRATEGIES = {
    "DistributedDataset",
    "DistributedIterator",
    "DistributedValues",
    "StrategyExtended",
}


def parameters(fn):
    """Names and defaults, without annotations."""
    signature = inspect.signature(fn)
    bare = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    return str(signature.replace(parameters=bare, return_annotation=signature.empty))


def public_members(kind):
    return sorted(name for name in dir(kind) if not name.startswith("_"))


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
            yield path + ("" if name in MADE_BY_STRATEGIES else parameters(value.__init__))
            exported_base = any(
                getattr(mirrorflow, base.__name__, None) is base for base in value.__mro__[1:]
            )
            for member in [] if exported_base else public_members(value):
                attribute = getattr(value, member)
                suffix = parameters(attribute) if inspect.isfunction(attribute) else ""
                yield f"{path}.{member}{suffix}"


def test_snapshot():
    """A line may be added to the snapshot, or gain an optional argument. None may go."""
    assert [*outline(mirrorflow), *outline(mirrorflow.keras)] == SNAPSHOT.read_text().splitlines()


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
    elif not dataclasses.is_dataclass(ours):
        assert argument_names(ours.__init__) == argument_names(peers[0].__init__)
    for peer in peers:
        for name in public_members(peer):
            owner = next(base for base in ours.__mro__ if name in vars(base))
            assert owner.__module__.startswith("mirrorflow"), name
            if inspect.isfunction(getattr(peer, name)):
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


def test_import_changes_nothing_and_does_not_start_the_runtime():
    output = run_script("""
        import sys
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
        import mirrorflow
        after = functions()
        print([key for key in before if after[key] is not before[key]])
        print(context.context()._initialized, mirrorflow.has_strategy())
    """)
    assert output.split("\n")[:2] == ["[]", "False False"]
