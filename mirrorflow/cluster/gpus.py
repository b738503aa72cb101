"""The GPUs of this host, as the driver and the environment name them. It needs no TensorFlow."""

import itertools
import os
import subprocess
from collections.abc import Callable, Sequence
from typing import TypeVar

from mirrorflow.errors import ClusterError

T = TypeVar("T")

VISIBLE = "CUDA_VISIBLE_DEVICES"
_LISTING_SECONDS = 60


def listed() -> list[str]:
    """The driver's line, with a UUID, for each GPU or part of one that this process may open."""
    try:
        listing = subprocess.run(
            ["nvidia-smi", "-L"],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=_LISTING_SECONDS,
        ).stdout
    except OSError:
        return []
    except subprocess.TimeoutExpired:
        raise ClusterError(
            f"Expected `nvidia-smi -L` to list the GPUs, received no answer in {_LISTING_SECONDS} "
            f"s. Check the driver, or set {VISIBLE} to nothing to train on CPUs."
        ) from None
    return [line for line in listing.splitlines() if "UUID" in line]


def chosen() -> list[str] | None:
    """The GPUs that the environment names, or None if it leaves all of them visible."""
    if VISIBLE not in os.environ:
        return None
    # CUDA ignores an invalid entry, such as -1, and all that follow it.
    entries = (entry.strip() for entry in os.environ[VISIBLE].split(","))
    return list(itertools.takewhile(_names_a_gpu, entries))


def usable() -> list[str]:
    if (names := chosen()) is not None:
        return names
    return [str(index) for index in range(sum(line.startswith("GPU ") for line in listed()))]


def equal_shares(gpus: Sequence[T], workers: int, say: Callable[[str], None]) -> list[list[T]]:
    each = len(gpus) // workers
    if unused := ",".join(map(str, gpus[each * workers :])):
        say(f"{workers} workers cannot share {len(gpus)} GPUs equally; unused: {unused}.")
    return [list(gpus[each * index : each * (index + 1)]) for index in range(workers)]


def _names_a_gpu(entry: str) -> bool:
    return entry.isdecimal() or entry.startswith(("GPU-", "MIG-"))
