import pytest

from tests import simulated_gpu

#: For tests that read the plugin's counters, or decide how many GPUs a host has.
simulated_only = pytest.mark.skipif(not simulated_gpu.is_loaded(), reason="needs the simulated GPU")


def memory_of(tensor):
    return tensor.backing_device.rpartition("device:")[2]
