"""Runs rivals in turn, each in its own process, and compares their results round by round."""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from typing import IO, Any

Samples = dict[str, list[float]]

BURSTS = 9
BURST_SECONDS = 0.4
_MARK = "result:"


def strategy_for(library: str, replicas: int) -> Any:
    """Splits the CPU and returns a mirrored strategy, or for "one_device" the default one."""
    import tensorflow as tf

    import mirrorflow

    if library == "one_device":
        return tf.distribute.get_strategy()
    module = {"tf.distribute": tf.distribute, "mirrorflow": mirrorflow}[library]
    return module.MirroredStrategy(mirrorflow.testing.logical_cpus(replicas))


def report(value: float | None) -> bool:
    """In a rival: hands in a burst's result, or None once ready. True asks for another burst."""
    print(_MARK, json.dumps(value), flush=True)
    return bool(sys.stdin.readline())


class _Rival:
    """A process that sleeps between its bursts."""

    def __init__(self, module: str, arguments: Sequence[str], log: IO[str]) -> None:
        self._log = log
        self.process = subprocess.Popen(
            [sys.executable, "-m", module, "--measure", *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
            env={**os.environ, "TF_CPP_MIN_LOG_LEVEL": "3", "KERAS_BACKEND": "tensorflow"},
        )

    def result(self) -> float:
        for line in self.process.stdout:
            if line.startswith(_MARK):
                return json.loads(line.removeprefix(_MARK))
        self._log.seek(0)
        sys.exit(f"{self.process.args} failed:\n{self._log.read()}")

    def burst(self) -> float:
        print(file=self.process.stdin, flush=True)
        return self.result()


def alternate(module: str, rivals: Mapping[str, Sequence[str]], rounds: int) -> Samples:
    """Returns each rival's median burst in each round. A round starts fresh processes.

    A shared machine's speed drifts within seconds, so the rivals take many short turns.
    """
    names = list(rivals)
    samples: Samples = {name: [] for name in names}
    for _ in range(rounds):
        bursts: Samples = {name: [] for name in names}
        with contextlib.ExitStack() as running:
            started = {}
            for name in names:
                log = running.enter_context(tempfile.TemporaryFile("w+"))
                started[name] = _Rival(module, rivals[name], log)
                running.enter_context(started[name].process)
            for rival in started.values():
                rival.result()
            for turn in range(BURSTS):
                first = turn % len(names)
                for name in names[first:] + names[:first]:
                    bursts[name].append(started[name].burst())
        for name in names:
            samples[name].append(statistics.median(bursts[name]))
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
