"""Faults in real jobs, over each transport, and with and without the launcher."""

import os
import re
import signal
import threading

import pytest
import tensorflow as tf

from mirrorflow import errors
from tests.hardware import cards
from tests.jobs import RUN, tf_config
from tests.launch.namespaces import two_hosts
from tests.launch.support import wait_until
from tests.workers import lines
from tests.workers.support import on, worker

TRAINING = """
    strategy = mirrorflow.MultiWorkerMirroredStrategy()
    rank = strategy.cluster_resolver.task_id
    step = tf.function(lambda: strategy.reduce("SUM", tf.ones([1 << 16])))

    def read_next_file():
        {fault}

    for number in range(10**9):
        step()
        if number == 5:
            print("training", os.getpid())
        if number == 20 and rank == {victim}:
            read_next_file()
"""
FAULTS = {
    "killed": ("os.kill(os.getpid(), 9)", 1, "WorkerLostError: .* but worker 1 was killed"),
    "chief killed": ("os.kill(os.getpid(), 9)", 0, "WorkerLostError: .* but worker 0 was killed"),
    "frozen": (f"os.kill(os.getpid(), {signal.SIGSTOP})", 1, "LostError: .* worker 1 is frozen"),
    "exception": ("{}['age']", 1, "WorkerFailedError: .* but worker 1 raised KeyError: 'age'"),
    "skips": (
        "time.sleep(100)",
        1,
        r"WorkerTimeoutError: .*script0.py:\d+.* worker 1 did not come(.*\n)+.*in read_next_file",
    ),
}


@pytest.mark.sampled(1)
@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("starter", ["plain", "ring", "mpi"])
def test_the_others_say_who_failed_and_exit(start, starter, fault):
    statement, victim, error = FAULTS[fault]
    source = TRAINING.format(fault=statement, victim=victim)
    if fault == "skips":  # Start-up keeps the usual limit.
        source = source.replace(
            "    rank =", "    strategy._team.workers._calls.timeout = 3\n    rank ="
        )
    if starter == "plain":
        code, log = start.plain(source, 2)[1 - victim]()
    else:
        code, log = start(source, [*RUN, "-n", 2, "--transport", starter])()
        assert re.match(f"mirrorflow: The job failed: .*worker {victim} ", log.splitlines()[-1])
    assert code in (1, 128 + signal.SIGKILL, -signal.SIGKILL)  # A slow exit is cut short.
    assert re.search(rf"(?m)^(\[{1 - victim}\] )?mirrorflow.errors.\w*{error}", log), log


@pytest.mark.sampled(0)
@pytest.mark.parametrize("starter", ["plain", "ring", "mpi"])
def test_a_cut_cable(start, starter):
    source = TRAINING.format(fault="pass", victim=0)
    with two_hosts() as hosts:
        addresses = [f"{host.address}:2222" for host in hosts]
        flags = ["--nnodes", 2, "--coordinator", addresses[0], "--transport", starter]
        jobs = [
            start(
                source,
                [*host.prefix, RUN[0]],
                TF_CONFIG=tf_config(addresses, rank),
                **cards(1, rank),
            )
            if starter == "plain"
            else start(
                source,
                [*host.prefix, *RUN, *flags, "--node-rank", rank],
                MIRRORFLOW_SECRET="s",
                **cards(1, rank),
            )
            for rank, host in enumerate(hosts)
        ]
        wait_until(lambda: all("training" in job.output for job in jobs))
        hosts[1].ip(f"link set {hosts[1].interface} down")
        for rank, job in enumerate(jobs):
            code, log = job()
            assert code == 1, log
            assert re.search(f"WorkerLostError: .* worker {1 - rank} has been silent", log), log


@pytest.mark.sampled(0)
@pytest.mark.parametrize("transport", ["ring", "mpi"])
def test_a_worker_that_never_makes_its_strategy(start, transport):
    source = """
        time.sleep(100 * json.loads(os.environ["TF_CONFIG"])["task"]["index"])
        mirrorflow.MultiWorkerMirroredStrategy()
    """
    code, log = start(source, [*RUN, "-n", 2, "--transport", transport], MIRRORFLOW_TIMEOUT="1")()
    assert code == 1
    assert "Worker 0 has waited 0.5 s at the creation of a strategy: worker 1 never made" in log
    assert re.search("WorkerTimeoutError: .* after 1 s, worker 1 never made a strategy", log)


@on("2x1-ring", "2x2-mpi")
@pytest.mark.parametrize("traced", [False, True])
def test_a_mismatch_keeps_its_type_and_gives_both_lines(job, traced):
    def work(strategy):
        run = tf.function(lines.run) if traced else lines.run
        with pytest.raises(errors.ReplicaMismatchError) as caught:
            run(strategy, lines.tall if worker(strategy) else lines.wide)
        assert isinstance(caught.value, tf.errors.OpError) == traced
        return str(caught.value)

    for message in job(work):
        assert message.startswith("Expected all workers at the same collective")
        message = message.replace(", sent as float32 [6]", "")  # NCCL takes a flat pack.
        assert f"[2, 3]) from {lines.of('wide')} and" in message
        assert f"[3, 2]) from {lines.of('tall')}." in message


@pytest.mark.cpus_only
@pytest.mark.sampled(0)
@on("2x1-ring", "2x1-mpi")
def test_no_threads_pile_up(job, pytestconfig):
    count = 100_000 if pytestconfig.getoption("soak") else 1000

    def work(strategy):
        reduce = tf.function(lines.many)
        reduce(strategy, tf.constant(count // 10))  # gRPC sizes its pool to the load.
        before = len(os.listdir("/proc/self/task")), threading.active_count()
        reduce(strategy, tf.constant(count))
        return len(os.listdir("/proc/self/task")) - before[0], threading.active_count() - before[1]

    for native, python in job(work):
        assert max(native, python) <= 2  # Pools start their threads on demand.
