"""Which GPUs each worker takes. tests/gpu/test_shares.py runs whole jobs."""

import json
import os
import random
from unittest import mock

import pytest
import tensorflow as tf

from mirrorflow.cluster import description, gpu_shares, gpus
from mirrorflow.errors import ClusterError


def taken(*workers):
    """Each worker is its host, its count of GPUs, its environment, and the driver's listing."""
    jobs = {"worker": [f"{worker[0]}:{port}" for port, worker in enumerate(workers, 1)]}
    views, shares = [], []

    def machine(rank, action):
        _, count, environment, listing = workers[rank]
        cards = [tf.config.PhysicalDevice(f"/physical_device:GPU:{i}", "GPU") for i in range(count)]
        config = mock.Mock()
        config.list_physical_devices.return_value = config.get_visible_devices.return_value = cards
        config.get_logical_device_configuration.return_value = None
        config.experimental.get_memory_growth.return_value = None
        with (
            mock.patch.object(tf, "config", config),
            mock.patch.object(gpus, "listed", return_value=listing),
            mock.patch.dict(os.environ, environment, clear=True),
        ):
            action()
        call = config.set_visible_devices.call_args
        return [cards.index(card) for card in (call.args[0] if call else cards)]

    for rank in range(len(workers)):
        cluster = description.from_jobs(jobs, "worker", rank, "a test")
        machine(rank, lambda cluster=cluster: views.append(gpu_shares.own_view(cluster)))
    views = [gpu_shares.View(*view) for view in json.loads(json.dumps(views))]
    for rank in range(len(workers)):
        shares.append(machine(rank, lambda rank=rank: gpu_shares.take_share(views, rank)))
    return shares, gpu_shares.nccl_obstacle(views)


def listing(text):
    return {gpus.VISIBLE: text}


@pytest.mark.parametrize("seed", range(10))
def test_no_gpu_has_two_workers_in_any_order_of_hosts(seed):
    choose = random.Random(seed)
    each, count = choose.randint(1, 4), choose.randint(4, 8)
    hosts = choose.sample(["a", "b", "c"] * each, 3 * each)
    shares, obstacle = taken(*((host, count, {}, [host] * (seed % 2)) for host in hosts))
    owned = [(host, gpu) for host, share in zip(hosts, shares, strict=True) for gpu in share]
    assert len({*owned}) == len(owned) == 3 * each * (count // each)
    assert obstacle is None


@pytest.mark.parametrize(
    ("first", "second", "shares"),
    [
        ((listing("2,3"), []), (listing(" 2, 3"), []), [[0], [1]]),
        (({}, []), (listing("0,1"), []), [[0], [1]]),
        ((listing("0,1"), []), (listing("2,3"), []), [[0, 1], [0, 1]]),
        ((listing("GPU-a,GPU-b"), []), (listing("GPU-c,GPU-d"), []), [[0, 1], [0, 1]]),
        # CUDA had read the variable before it was set.
        ((listing("0"), []), (listing("1"), []), [[0], [1]]),
        # Slurm's control groups number each task's own GPUs from 0.
        ((listing("0,1"), ["a", "b"]), (listing("0,1"), ["c", "d"]), [[0, 1], [0, 1]]),
        (*[(listing("0,1") | {"SLURM_GPUS_PER_TASK": "a100:2"}, [])] * 2, [[0, 1], [0, 1]]),
        # `mpiexec` in such an allocation sees the GPUs of all its tasks.
        (*[(listing("0,1") | {"SLURM_GPUS_PER_TASK": "1"}, [])] * 2, [[0], [1]]),
        (*[(listing("0,1") | {"SLURM_GPUS_PER_TASK": "2"}, ["a", "b"])] * 2, [[0], [1]]),
    ],
)
def test_a_choice_for_the_job_is_divided_and_one_for_the_worker_is_kept(first, second, shares):
    assert taken(("a", 2, *first), ("a", 2, *second)) == (shares, None)


def test_containers_that_are_given_the_same_gpus():
    assert taken(("a", 2, {}, ["x", "y"]), ("b", 2, {}, ["x", "y"])) == ([[0], [1]], None)


@pytest.mark.parametrize(
    ("count", "environment", "uuids"),
    [(1, {}, []), (2, listing("0,1"), []), (1, listing("0"), ["x"])],
)
def test_too_few_gpus_are_refused(count, environment, uuids):
    with pytest.raises(ClusterError, match=f"3 workers on the host of worker 1, found {count}"):
        taken(("a", 1, {}, []), *[("b", count, environment, uuids)] * 3)


def test_gpus_are_shared_with_memory_growth_or_in_doubt_and_then_without_nccl():
    growing = "a", 2, {"TF_FORCE_GPU_ALLOW_GROWTH": "true"}, ["x", "y"]
    assert taken(*[growing] * 3) == ([[0], [1], [0]], "worker 0 shares its GPU")
    assert taken(*[("a", 1, listing("0"), [])] * 2) == ([[0]] * 2, "worker 0 shares its GPU")


def test_a_worker_without_a_gpu_keeps_all_from_nccl():
    assert taken(("a", 1, {}, []), ("b", 0, {}, [])) == ([[0], []], "worker 1 has no GPU")
