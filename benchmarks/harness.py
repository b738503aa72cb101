"""Runs rivals in turn, each in its own processes, and compares their results round by round."""

import contextlib
import functools
import itertools
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from multiprocessing import connection
from pathlib import Path
from typing import Any

from benchmarks import devices, network

Samples = dict[str, list[float]]
#: So many on this host, or one on each host of a network.
Workers = int | network.Network

BURSTS = 9
BURST_SECONDS = 0.4
_SOCKET = "BENCHMARK_SOCKET"


def environment() -> dict[str, str]:
    quiet = {"TF_CPP_MIN_LOG_LEVEL": "3", "KERAS_BACKEND": "tensorflow"}
    return os.environ | quiet | devices.environment()


def strategy_for(library: str, replicas: int) -> Any:
    """Returns a mirrored strategy, or for "one_device" the default one."""
    import tensorflow as tf

    import mirrorflow

    if library == "one_device":
        return tf.distribute.get_strategy()
    names = devices.for_tensorflow(replicas)
    if library == "mirrorflow":
        return mirrorflow.MirroredStrategy(names)
    if library == "tf.distribute":
        return tf.distribute.MirroredStrategy(names)
    # "tuned": the fastest that we found of tf.distribute's documented settings.
    tf.config.threading.set_intra_op_parallelism_threads(max((os.cpu_count() or 1) // replicas, 1))
    return tf.distribute.MirroredStrategy(names, tf.distribute.ReductionToOneDevice())


def next_burst(milliseconds: float) -> int:
    """In each of a rival's workers: hands in the time of a call, first that of the warm-up.

    Returns, once it is the rival's turn, how many calls to time next, or 0 at the end.
    """
    _link().send_bytes(json.dumps(milliseconds).encode())
    slowest = json.loads(_link().recv_bytes())
    return max(round(1000 * BURST_SECONDS / slowest), 3) if slowest else 0


def time_calls(call: Callable[[], object], warm_up: int) -> None:
    count = warm_up
    while count:
        ends = [time.perf_counter()]
        for _ in range(count):
            call()
            devices.wait()
            ends.append(time.perf_counter())
        count = next_burst(1000 * statistics.median(b - a for a, b in itertools.pairwise(ends)))


@functools.cache
def _link() -> connection.Connection:
    return connection.Client(os.environ[_SOCKET])


class _Rival:
    """Processes that sleep between their bursts. Several share out the cores."""

    def __init__(
        self,
        module: str,
        arguments: Sequence[str],
        workers: Workers,
        launcher: Sequence[str],
    ) -> None:
        self._resources = contextlib.ExitStack()
        folder = Path(self._resources.enter_context(tempfile.TemporaryDirectory()))
        self._log, address = folder / "log", str(folder / "socket")
        self._listener = self._resources.enter_context(socket.socket(socket.AF_UNIX))
        self._listener.bind(address)
        self._listener.listen()
        self._links: list[connection.Connection] = []
        if isinstance(workers, network.Network):
            self._workers, starts = workers.size, workers.new_job()
        else:
            self._workers, starts = workers, [network.Start([], {})]
            launcher = ["-m", "mirrorflow", "run", "-n", str(workers)] if workers > 1 else launcher
        with self._log.open("w") as log:
            self._processes = [
                subprocess.Popen(
                    [*prefix, sys.executable, *launcher, "-m", module, "--measure", *arguments],
                    stdout=log,
                    stderr=log,
                    env=environment() | own | {_SOCKET: address},
                )
                for prefix, own in starts
            ]

    def result(self) -> float:
        try:
            while len(self._links) < self._workers:
                if any(process.poll() is not None for process in self._processes):
                    raise EOFError
                if connection.wait([self._listener], 0.1):
                    self._links.append(connection.Connection(self._listener.accept()[0].detach()))
            self._last = max(json.loads(link.recv_bytes()) for link in self._links)
        except EOFError:
            sys.exit(f"{self._processes[0].args} failed:\n{self._log.read_text()}")
        return self._last

    def burst(self) -> float:
        for link in self._links:
            link.send_bytes(json.dumps(self._last).encode())
        return self.result()

    def move_on(self) -> None:
        for link in self._links:
            link.send_bytes(b"null")

    def close(self) -> None:
        for link in self._links:
            link.close()
        for process in self._processes:
            process.terminate()
        for process in self._processes:
            process.wait()
        self._resources.close()


def alternate(
    module: str,
    rivals: Mapping[str, Sequence[str]],
    rounds: int,
    workers: int | Mapping[str, Workers] = 1,
    launcher: Sequence[str] = (),
) -> Samples:
    """Returns each rival's median burst in each round. A round starts fresh processes.

    A shared machine's speed drifts within seconds, so the rivals take many short turns.
    """
    return alternate_cases(module, rivals, rounds, workers, 1, launcher)[0]


def alternate_cases(
    module: str,
    rivals: Mapping[str, Sequence[str]],
    rounds: int,
    workers: int | Mapping[str, Workers],
    cases: int,
    launcher: Sequence[str] = (),
) -> list[Samples]:
    """Like `alternate`, for rivals that time several cases, one after the other."""
    names = list(rivals)
    places = dict.fromkeys(names, workers) if isinstance(workers, int) else workers
    results: list[Samples] = [{name: [] for name in names} for _ in range(cases)]
    for _ in range(rounds):
        with contextlib.ExitStack() as running:
            started = {
                name: running.enter_context(
                    contextlib.closing(_Rival(module, arguments, places[name], launcher))
                )
                for name, arguments in rivals.items()
            }
            for samples in results:
                for rival in started.values():
                    rival.result()
                bursts: Samples = {name: [] for name in names}
                for turn in range(BURSTS):
                    first = turn % len(names)
                    for name in names[first:] + names[:first]:
                        bursts[name].append(started[name].burst())
                for name, rival in started.items():
                    samples[name].append(statistics.median(bursts[name]))
                    rival.move_on()
    return results


def ratios(samples: Samples, numerator: str, denominator: str) -> list[float]:
    return [a / b for a, b in zip(samples[numerator], samples[denominator], strict=True)]


def spread(values: Sequence[float]) -> str:
    extremes = f" ({min(values):.2f} to {max(values):.2f})" if len(values) > 1 else ""
    return f"{statistics.median(values):.2f}{extremes}"


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*cells: str) -> None:
    print(f"{devices.description()}\n")
    print_row(*cells)
    print("|" + "---|" * len(cells))


def print_comparison(
    models: Sequence[str],
    rivals: Sequence[str],
    pairs: Sequence[tuple[str, str]],
    measure: Callable[[str], Samples],
) -> None:
    """A row for each model: the rivals' times, and each pair's ratio."""
    print_header("Model", *rivals, *map(" / ".join, pairs))
    medians = []
    for model in models:
        samples = measure(model)
        columns = [ratios(samples, *pair) for pair in pairs]
        medians.append([*map(statistics.median, columns)])
        times = [f"{statistics.median(samples[rival]):.1f}" for rival in rivals]
        print_row(model, *times, *map(spread, columns))
    means = [f"{statistics.geometric_mean(column):.2f}" for column in zip(*medians, strict=True)]
    print_row("geometric mean", *[""] * len(rivals), *means)
