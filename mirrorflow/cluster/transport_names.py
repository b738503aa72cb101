"""The transports as users name them. The launcher reads these too, and needs no TensorFlow."""

import os

from mirrorflow.errors import ClusterError

VARIABLE = "MIRRORFLOW_TRANSPORT"
_NAMES = ("auto", "mpi", "ring", "nccl")


def parse(text: str, source: str) -> str:
    if (name := text.strip().lower()) not in _NAMES:
        raise ClusterError(
            f"Expected one of {', '.join(_NAMES)} in {source}, received {text!r:.40}. Leave it "
            "out to get the fastest that is available."
        )
    return name


def from_environment() -> str:
    return parse(os.environ.get(VARIABLE, "").strip() or "auto", VARIABLE)
