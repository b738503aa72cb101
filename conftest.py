"""Runs before any test or example touches TensorFlow."""

import gc
import itertools
import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ["KERAS_BACKEND"] = "tensorflow"

from tests import hardware

hardware.prepare()
hardware.make_devices()
pytest_plugins = ["tests.selection"]
_finished = itertools.count()


def pytest_collection_finish():
    gc.freeze()


def pytest_runtest_logfinish():
    # Dropped graphs pile up otherwise, and one collection of them all takes a minute.
    if next(_finished) % 20 == 0:
        gc.collect()
