"""Checks the settings of a job, and then times a collective under them."""

import contextlib
import difflib
import io
import os
import socket
import statistics
import time
from collections.abc import Iterator

import tensorflow as tf

from mirrorflow._tf.strategies import workers_of
from mirrorflow.cluster import description, discovery, transport_names
from mirrorflow.cluster.description import Cluster
from mirrorflow.cluster.health.limits import Limits
from mirrorflow.core.tuning import Tuning
from mirrorflow.doctor.findings import NOTE, OK, PROBLEM, Finding
from mirrorflow.errors import MirrorflowError
from mirrorflow.parameter_server.tasks import Tasks
from mirrorflow.strategy.multi_worker import MultiWorkerMirroredStrategy
from mirrorflow.testing.workers import run_on_workers

VARIABLES = [
    f"MIRRORFLOW_{name}"
    for name in """COMPILE_UPDATE COMPRESSION HEARTBEAT_TIMEOUT JOB LAUNCHER_FD NO_MPI RESTART_COUNT
    SECRET SHARD_OPTIMIZER STRICT TIMEOUT TRACE_ONCE TRANSPORT""".split()  # noqa: SIM905
]
_PATIENCE_SECONDS = 60
_ELEMENTS = 1 << 20
_ROUNDS = 9


def findings() -> Iterator[Finding]:
    yield from _misspelled()
    problems = [*_settings()]
    try:
        cluster, account = _cluster()
    except ValueError as error:
        problems.append(Finding(PROBLEM, "cluster", str(error)))
    else:
        yield Finding(OK, "cluster", account)
        problems += _unreachable(cluster)
    yield from problems
    if problems:
        yield Finding(NOTE, "collective", "Not tried. Mend the settings, and run this again.")
    else:
        yield _collective(cluster)


def _misspelled() -> Iterator[Finding]:
    for name in sorted(os.environ):
        if name.upper().startswith("MIRRORFLOW_") and name not in VARIABLES:
            (closest,) = difflib.get_close_matches(name.upper(), VARIABLES, 1, 0)
            yield Finding(NOTE, "settings", f"{name} has no effect. Did you mean {closest}?")


def _settings() -> Iterator[Finding]:
    for read in (
        Limits.from_environment,
        Tuning.from_environment,
        transport_names.from_environment,
    ):
        try:
            read()
        except ValueError as error:
            yield Finding(PROBLEM, "settings", str(error))


def _cluster() -> tuple[Cluster, str]:
    """The workers that train in step with this process, and a line about the whole job."""
    jobs, _, _ = description.read_tf_config(os.environ.get("TF_CONFIG", "").strip() or "{}")
    if "ps" in map(description.job_name, jobs):
        tasks = Tasks.from_jobs(jobs, "TF_CONFIG")
        counts = f"{len(tasks.servers)} parameter servers and {len(tasks.workers)} workers"
        return description.alone(), f"{counts}, which are not contacted"
    cluster = discovery.find()
    if cluster.size == 1:
        return cluster, "none in TF_CONFIG, or from mpiexec or srun"
    return cluster, f"worker {cluster.rank} of {cluster.size}, at {cluster.addresses[cluster.rank]}"


def _unreachable(cluster: Cluster) -> Iterator[Finding]:
    for rank, address in enumerate(cluster.addresses):
        try:
            socket.getaddrinfo(*address)
        except (OSError, UnicodeError):
            text = f"Worker {rank}'s host {address.host!r} does not resolve. Give its IP address."
            yield Finding(PROBLEM, "cluster", text)


def _collective(cluster: Cluster) -> Finding:
    os.environ.setdefault("MIRRORFLOW_TIMEOUT", str(_PATIENCE_SECONDS))
    try:
        if cluster.size > 1:
            return Finding(OK, "collective", measure())
        if len(tf.config.list_physical_devices("GPU")) < 2:
            os.environ["CUDA_VISIBLE_DEVICES"] = ""  # Two workers cannot share a GPU.
        with contextlib.redirect_stdout(io.StringIO()):
            return Finding(OK, "collective", f"on this machine, {run_on_workers(measure)[0]}")
    except MirrorflowError as error:
        return Finding(PROBLEM, "collective", str(error))


def measure() -> str:
    """On every worker of a job."""
    strategy = MultiWorkerMirroredStrategy()
    workers, ones, seconds = workers_of(strategy), tf.ones([_ELEMENTS]), []
    for _ in range(_ROUNDS):
        start = time.perf_counter()
        (total,) = workers.sum("the doctor's sum", [ones])
        seconds.append(time.perf_counter() - start)
        if not tf.reduce_all(total == workers.size):
            raise MirrorflowError(
                f"Expected a sum of {workers.size}, received another over {workers.transport}. "
                "Choose another MIRRORFLOW_TRANSPORT."
            )
    size, median = _ELEMENTS * ones.dtype.size, statistics.median(seconds)
    return (
        f"{workers.size} workers over {workers.transport} sum {size >> 20} MiB in "
        f"{median * 1e3:.1f} ms: {size / median / 2**20:.0f} MiB/s"
    )
