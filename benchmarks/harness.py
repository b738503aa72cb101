"""Runs rivals in turn, each in a fresh process, and compares their results round by round."""

import json
import os
import statistics
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import Any

Samples = dict[str, list[float]]


def strategy_for(library: str, replicas: int) -> Any:
    """Splits the CPU and returns a mirrored strategy, or for "one_device" the default one."""
    import tensorflow as tf

    import mirrorflow

    if library == "one_device":
        return tf.distribute.get_strategy()
    module = {"tf.distribute": tf.distribute, "mirrorflow": mirrorflow}[library]
    return module.MirroredStrategy(mirrorflow.testing.logical_cpus(replicas))


def measure(module: str, arguments: Sequence[str]) -> float:
    """Returns the number on the last line that `python -m module --measure ...` prints."""
    done = subprocess.run(
        [sys.executable, "-m", module, "--measure", *arguments],
        capture_output=True,
        text=True,
        env={**os.environ, "TF_CPP_MIN_LOG_LEVEL": "3", "KERAS_BACKEND": "tensorflow"},
        timeout=900,
        check=False,
    )
    if done.returncode:
        sys.exit(f"{module} {' '.join(arguments)} failed:\n{done.stderr}")
    return float(json.loads(done.stdout.splitlines()[-1]))


def alternate(module: str, rivals: Mapping[str, Sequence[str]], rounds: int) -> Samples:
    """Measures every rival once per round. The order turns, so that none always goes first."""
    names = list(rivals)
    samples: Samples = {name: [] for name in names}
    for turn in range(rounds):
        first = turn % len(names)
        for name in names[first:] + names[:first]:
            samples[name].append(measure(module, rivals[name]))
    return samples


def ratios(samples: Samples, numerator: str, denominator: str) -> list[float]:
    return [a / b for a, b in zip(samples[numerator], samples[denominator], strict=True)]


def spread(values: Sequence[float]) -> str:
    return f"{statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*cells: str) -> None:
    print_row(*cells)
    print("|" + "---|" * len(cells))
