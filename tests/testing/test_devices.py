import pytest

import mirrorflow


def test_too_late():
    mirrorflow.MirroredStrategy()
    assert mirrorflow.testing.logical_cpus(4) == ["CPU:0", "CPU:1", "CPU:2", "CPU:3"]
    with pytest.raises(RuntimeError, match=r"too late.*4 CPU.*Call it first"):
        mirrorflow.testing.logical_cpus(2)


@pytest.mark.parametrize("count", [0, -1, 1.5, "2", True, 10**9])
def test_bad_count(count):
    with pytest.raises(ValueError, match="Expected"):
        mirrorflow.testing.logical_cpus(count)
