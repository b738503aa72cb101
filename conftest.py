"""Runs before any test or example touches TensorFlow."""

import collections
import gc
import itertools
import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ["KERAS_BACKEND"] = "tensorflow"

import mirrorflow

mirrorflow.testing.logical_cpus(4)
_finished = itertools.count()


def pytest_addoption(parser):
    parser.addoption(
        "--soak", action="store_true", help="Also run the cases left out by `sampled`."
    )


def pytest_collection_modifyitems(config, items):
    """Of a test marked `sampled(n)`, keeps the n cases that together show the most values.

    Later cases go first, since they tend to have more replicas.
    """
    families = collections.defaultdict(list)
    for item in [] if config.getoption("soak") else items:
        if item.get_closest_marker("sampled"):
            families[item.function].append(item)
    for cases in families.values():
        seen = set()
        for _ in range(cases[0].get_closest_marker("sampled").args[0]):
            chosen = max(reversed(cases), key=lambda case: len(values_of(case) - seen))
            seen |= values_of(chosen)
            cases.remove(chosen)
    left_out = {case for cases in families.values() for case in cases}
    config.hook.pytest_deselected(items=[*left_out])
    items[:] = [item for item in items if item not in left_out]


def values_of(case):
    return {(name, repr(value)) for name, value in case.callspec.params.items()}


def pytest_collection_finish():
    gc.freeze()


def pytest_runtest_logfinish():
    # Dropped graphs pile up otherwise, and one collection of them all takes a minute.
    if next(_finished) % 20 == 0:
        gc.collect()
