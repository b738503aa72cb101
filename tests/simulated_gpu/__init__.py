"""Simulated GPUs for TensorFlow. See README.md."""

import contextlib
import ctypes
import os
from collections.abc import Iterator

from .build import library

_PLUGIN = "TF_PLUGGABLE_DEVICE_LIBRARY_PATH"


def environment(gpus: int) -> dict[str, str]:
    """This process's environment, changed so that a new process's host has `gpus` GPUs."""
    inherited = {name: text for name, text in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
    return {**inherited, _PLUGIN: str(library()), "SIMULATED_GPUS": str(gpus)}


def is_loaded() -> bool:
    return _PLUGIN in os.environ and "SIMULATED_GPUS" in os.environ


def nccl_bytes() -> int:
    """How many bytes this process has given to NCCL."""
    return _read("SimulatedNcclBytes")


def bytes_to_host() -> int:
    """How many bytes this process has copied from GPUs to the host, also for NCCL's stand-in."""
    return _read("SimulatedBytesToHost")


@contextlib.contextmanager
def metering() -> Iterator[None]:
    """For `metered_bytes`, around the first call of a function."""
    switch = ctypes.CDLL(os.environ[_PLUGIN]).SimulatedSetMeter
    switch(1)
    try:
        yield
    finally:
        switch(0)


def metered_bytes(node: str) -> int:
    """What a GPU's `_Send`, `_Recv` or `EagerPyFunc` node of a placed graph was last given."""
    size = _read("SimulatedMeteredBytes", node.encode())
    if size < 0:
        raise LookupError(f"No node {node} has run under the meter.")
    return size


def opened_cards() -> list[int]:
    """The GPUs that this process holds, by the host's numbers."""
    bits = _read("SimulatedOpenedCards")
    return [card for card in range(bits.bit_length()) if bits >> card & 1]


def _read(counter: str, *arguments: bytes) -> int:
    function = ctypes.CDLL(os.environ[_PLUGIN])[counter]
    function.restype = ctypes.c_int64
    return function(*arguments)
