import pytest

from tests.hardware import ON_GPUS
from tests.keras.support import assert_close

#: Workers, and devices of each.
SHAPES = {"2x1": (2, 1), "3x1": (3, 1), "2x2": (2, 2)}


def on(*places):
    """Runs a test's `job` on these shapes and transports. A shape stays in one test process.

    On GPUs, nccl stands in for mpi as the default, and mpi for the ring as the other choice.
    """
    if ON_GPUS:
        places = [p.replace("mpi", "nccl").replace("ring", "mpi") for p in places]
    marked = [pytest.param(p, marks=pytest.mark.xdist_group(p.split("-")[0])) for p in places]
    return pytest.mark.parametrize("where", marked)


everywhere = on(*(f"{shape}-{transport}" for shape in SHAPES for transport in ("mpi", "ring")))
on_each_shape = on("2x1-ring", "3x1-mpi", "2x2-mpi")
on_two = on("2x1-mpi")


def worker(strategy):
    return strategy.cluster_resolver.task_id


def like_one_device(job, work, **tolerance):
    """`work(strategy)` must give on every worker what `work(None)` gives here."""
    results = job(work)
    wanted = work(None)
    for result in results:
        assert_close(result, wanted, **tolerance)
    return results


def joined(lists):
    return [item for items in lists for item in items]
