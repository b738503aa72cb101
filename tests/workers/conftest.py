import functools

import pytest

from tests.workers.pool import Pool
from tests.workers.support import SHAPES


@pytest.fixture(scope="session")
def pools(tmp_path_factory):
    made = {name: Pool(*shape, tmp_path_factory.mktemp(name)) for name, shape in SHAPES.items()}
    yield made
    for pool in made.values():
        pool.close()


@pytest.fixture
def job(pools, where):
    """`job(work)` calls `work(strategy)` on every worker, and returns the results."""
    shape, transport = where.split("-")
    run = functools.partial(pools[shape].run, transport=transport)
    run.workers, run.devices = SHAPES[shape]
    run.replicas = run.workers * run.devices
    return run
