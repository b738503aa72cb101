"""`make test-ecosystem` runs this folder. No file is named `test_*`, so `make test` does not."""

import functools
import warnings

import pytest

from mirrorflow.errors import FallbackWarning
from tests.support import mirrored


@pytest.fixture(params=["replicas", "workers"])
def job(request, pools):
    """`job(work)` lists each process's `work(strategy)`, on two replicas or on two workers."""

    def run(work):
        strict = functools.partial(without_fallbacks, work)
        return pools["2x1"].run(strict) if request.param == "workers" else [strict(mirrored(2))]

    return run


def without_fallbacks(work, strategy):
    with warnings.catch_warnings(action="error", category=FallbackWarning):
        return work(strategy)
