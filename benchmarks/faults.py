"""How soon a fault is reported, and what the checks cost."""

import contextlib
import json
import os
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from absl import app, flags

from benchmarks import harness, workers
from mirrorflow.cluster.addresses import free_ports

ROUNDS = flags.DEFINE_integer("rounds", 3, "Jobs per case.", lower_bound=1)
WANTED = flags.DEFINE_list("tables", "errors,cost", "Which tables to make.")
MEASURE = flags.DEFINE_bool("measure", False, "Be a worker of CASE.")

FAULTS = ("killed", "frozen", "exception")
STARTERS = ("TF_CONFIG", "ring", "mpi")
WORKER = ["-m", "benchmarks.faults", "--measure"]


def note(event: str) -> None:
    print(f"\n@{event} {time.time()}", flush=True)


def train(fault: str, directory: str) -> None:
    """Worker 1 fails after step 20."""
    import keras
    import tensorflow as tf

    import mirrorflow
    from benchmarks.workloads import WORKLOADS

    strategy = mirrorflow.MultiWorkerMirroredStrategy()
    rank = strategy.cluster_resolver.task_id
    with strategy.scope():
        model = WORKLOADS["mlp"].compiled_model()

    def after_step(step: int, logs: object) -> None:
        if rank == 1 and step == 20:
            note("fault")
            if fault == "exception":
                raise KeyError(step)
            signal.raise_signal(signal.SIGKILL if fault == "killed" else signal.SIGSTOP)

    callbacks = [keras.callbacks.LambdaCallback(on_train_batch_end=after_step)]
    callbacks.append(mirrorflow.keras.Resume(directory, every_steps=10))
    try:
        batches = tf.data.Dataset.from_tensors(WORKLOADS["mlp"].batch()).repeat(30)
        model.fit(batches, shuffle=False, verbose=0, callbacks=callbacks)
    except mirrorflow.errors.WorkerError:
        note("error")
        raise
    finally:
        print(f"@pid{rank} {os.getpid()}", flush=True)


def run_job(starter: str, fault: str) -> dict[str, float]:
    """When each event first happened. `exit` is the end of worker 0."""
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("a") as log:
        arguments, times = [*WORKER, fault, f"{folder}/run"], {}
        if starter == "TF_CONFIG":
            cluster = {"worker": [f"localhost:{port}" for port in free_ports(2)]}
            configs = ({"cluster": cluster, "task": {"type": "worker", "index": i}} for i in (0, 1))
            jobs = [(arguments, {"TF_CONFIG": json.dumps(config)}) for config in configs]
        else:
            options = ["-n", "2", "--transport", starter]
            jobs = [(["-m", "mirrorflow", "run", *options, *arguments], {})]
        started = [
            subprocess.Popen(
                [sys.executable, *command], stdout=log, stderr=log, env=harness.environment() | own
            )
            for command, own in jobs
        ]
        while not (found := re.search(r"@pid0 (\d+)", Path(log.name).read_text())):
            time.sleep(0.01)
        while started[0].poll() is None and Path(f"/proc/{found[1]}").exists():
            time.sleep(0.005)
        times["exit"] = time.time()
        for process in started[1:]:
            process.kill()  # With no launcher, a frozen worker gets ten minutes to keep its step.
        for process in started:
            process.wait()
        for event, moment in re.findall(r"@([a-z]+) ([\d.]+)", Path(log.name).read_text()):
            times.setdefault(event, float(moment))
        return times


def print_errors() -> None:
    print(f"\nSeconds from the fault to the error / to the exit, slowest of {ROUNDS.value} jobs\n")
    harness.print_header("Fault", *STARTERS)
    for fault in FAULTS:
        cells = []
        for starter in STARTERS:
            jobs = [run_job(starter, fault) for _ in range(ROUNDS.value)]
            delays = (max(job[event] - job["fault"] for job in jobs) for event in ("error", "exit"))
            cells.append(" / ".join(f"{delay:.2f}" for delay in delays))
        harness.print_row(fault, *cells)


def time_checks(library: str, name: str) -> None:
    """Turns the checks on and off within one `fit`, which no other process could match as well."""
    strategy = workers.strategy_for(library)
    import keras
    import tensorflow as tf

    from benchmarks.workloads import WORKLOADS
    from mirrorflow._tf import source_lines

    watch, of_caller = strategy._team.workers._link.watch, source_lines.of_caller
    ends: list[float] = []

    @contextlib.contextmanager
    def unwatched(*_: object) -> Iterator[object]:
        yield lambda: None

    def switch(step: int, logs: object) -> None:
        ends.append(time.perf_counter())
        source_lines.of_caller = of_caller if step % 2 else str
        vars(watch).pop("waiting", None) if step % 2 else vars(watch).update(waiting=unwatched)

    def monitor_seconds() -> float:
        return int(Path(f"/proc/{watch._monitor.pid}/schedstat").read_text().split()[0]) / 1e9

    with strategy.scope():
        model = WORKLOADS[name].compiled_model()
    batches = tf.data.Dataset.from_tensors(WORKLOADS[name].batch()).repeat(1000)
    model.fit(batches.take(5), shuffle=False, verbose=0)
    before, clock = monitor_seconds(), keras.callbacks.LambdaCallback(on_train_batch_end=switch)
    model.fit(batches, shuffle=False, verbose=0, callbacks=[clock])
    off, on = (statistics.median(map(float.__sub__, ends[i + 1 :: 2], ends[i::2])) for i in (0, 1))
    monitor = (monitor_seconds() - before) / (ends[-1] - ends[0])
    print(f"@cost {1000 * on} {100 * (on / off - 1)} {100 * monitor}")


def print_cost() -> None:
    print(f"\nThe checks in a `fit` step of the quickest model, over {ROUNDS.value} jobs\n")
    harness.print_header("Transport", "Step, ms", "In the worker, %", "Its monitor, % of a core")
    for library in workers.OURS:
        command = [sys.executable, "-m", "mirrorflow", "run", "-n", "2", *WORKER, "cost", library]
        runs = []
        for _ in range(ROUNDS.value):
            done = subprocess.run(
                command, capture_output=True, text=True, env=harness.environment()
            )
            runs.append([*map(float, re.findall(r"\[0\] @cost (.*)", done.stdout)[0].split())])
        harness.print_row(library, *map(harness.spread, zip(*runs, strict=True)))


def main(argv: list[str]) -> None:
    if not MEASURE.value:
        for table in WANTED.value:
            {"errors": print_errors, "cost": print_cost}[table]()
    elif argv[1] == "cost":
        time_checks(argv[2], "recsys")
    else:
        train(*argv[1:])


if __name__ == "__main__":
    app.run(main)
