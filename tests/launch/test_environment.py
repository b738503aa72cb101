import json
import os

import pytest

REPORT = """
cores = sorted(os.sched_getaffinity(0))
print(json.dumps({**os.environ, "cores": cores, "stdin": sys.stdin.read()}))
"""


def reports(job):
    return [json.loads(line.partition(" ")[2]) for line in job.succeeded().lines]


def on_cores(count):
    cores = sorted(os.sched_getaffinity(0))[:count]
    if len(cores) < count:
        pytest.skip(f"Needs {count} cores")
    return cores, ["taskset", "-c", ",".join(map(str, cores))]


@pytest.fixture
def gpus(tmp_path):
    """The environment of a host where nvidia-smi lists five GPUs."""
    listing = "".join(f"GPU {index}: Imaginary (UUID: GPU-{index})\n" for index in range(5))
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\nprintf '{listing}'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    return {"PATH": str(tmp_path), "CUDA_VISIBLE_DEVICES": None}


def test_workers_learn_their_place(launch, tmp_path):
    stale = ["PMI_RANK", "PMI_FD", "PMIX_RANK", "OMPI_COMM_WORLD_SIZE", "MIRRORFLOW_NO_MPI"]
    env = dict.fromkeys([*stale, "TF_CONFIG", "MIRRORFLOW_SECRET"], "7")
    with open(__file__) as stdin:
        workers = reports(launch(REPORT, "-n 3 --transport NCCL", env=env, stdin=stdin))
    addresses = json.loads(workers[0]["TF_CONFIG"])["cluster"]["worker"]
    assert len(set(addresses)) == len(workers) == 3
    assert all(address.startswith("localhost:") for address in addresses)
    for rank, worker in enumerate(workers):
        task = {"type": "worker", "index": rank}
        assert json.loads(worker["TF_CONFIG"]) == {"cluster": {"worker": addresses}, "task": task}
        assert (worker["MIRRORFLOW_TRANSPORT"], worker["stdin"]) == ("nccl", "")
        assert not worker.keys() & {*stale, "MIRRORFLOW_SECRET"}
    assert not (tmp_path / ".config").exists()


@pytest.mark.parametrize(("given", "used"), [(None, "0"), ("", "0"), ("7", "7")])
def test_all_workers_order_a_set_of_strings_alike(launch, given, used):
    source = "print(json.dumps([os.environ['PYTHONHASHSEED'], *set('abcdefghijklmnop')]))"
    first, second = reports(launch(source, env={"PYTHONHASHSEED": given}))
    assert first == second
    assert first[0] == used


def test_cores_are_shared_out(launch):
    cores, prefix = on_cores(2)
    workers = reports(launch(REPORT, prefix=prefix))
    assert sorted(worker["cores"] for worker in workers) == [[core] for core in cores]
    names = ["OMP_NUM_THREADS", "TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS"]
    assert [[worker[name] for name in names] for worker in workers] == [["1", "1", "2"]] * 2


def test_crowded_workers_are_not_pinned_and_the_users_settings_stay(launch):
    cores, prefix = on_cores(2)
    workers = reports(launch(REPORT, "-n 3", prefix=prefix, env={"OMP_NUM_THREADS": "5"}))
    assert [(w["cores"], w["OMP_NUM_THREADS"]) for w in workers] == [(cores, "5")] * 3


@pytest.mark.parametrize(
    ("visible", "expected"),
    [
        (None, ["0,1", "2,3"]),
        ("3, GPU-ab", ["3", "GPU-ab"]),
        ("", ["", ""]),
        ("-1", ["-1", "-1"]),
    ],
)
def test_gpus_are_shared_equally(launch, gpus, visible, expected):
    job = launch(REPORT, env=gpus | {"CUDA_VISIBLE_DEVICES": visible})
    assert [worker["CUDA_VISIBLE_DEVICES"] for worker in reports(job)] == expected
    assert ("unused: 4" in job.errors) == (visible is None)


def test_too_few_gpus_are_refused(launch, gpus):
    assert "6 workers, found 5. Use -n 5" in launch("", "-n 6", env=gpus).refusal()


def test_a_host_without_nvidia_smi_has_no_gpus(launch, tmp_path):
    env = {"PATH": str(tmp_path), "CUDA_VISIBLE_DEVICES": None}
    assert ["CUDA_VISIBLE_DEVICES" in w for w in reports(launch(REPORT, env=env))] == [False] * 2
