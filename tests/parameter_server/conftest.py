import pytest

from tests.workers.pool import Pool


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    pool = Pool(1, 1, tmp_path_factory.mktemp("servers"), ["-n", 2, "--ps", 2], gpus=2)
    yield pool
    pool.close()


@pytest.fixture
def chief(cluster):
    """`chief(work)` calls `work(strategy)` on the chief of 2 ps and 2 workers, with 3 shards."""
    return lambda work: cluster.run(work)[0]
