"""Simulated GPUs for TensorFlow. See README.md."""

import ctypes
import os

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


def opened_cards() -> list[int]:
    """The GPUs that this process holds, by the host's numbers."""
    bits = _read("SimulatedOpenedCards")
    return [card for card in range(bits.bit_length()) if bits >> card & 1]


def _read(counter: str) -> int:
    function = ctypes.CDLL(os.environ[_PLUGIN])[counter]
    function.restype = ctypes.c_uint64
    return function()
