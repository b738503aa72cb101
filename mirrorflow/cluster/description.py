"""The tasks of a job, checked and put in rank order."""

import dataclasses
import json
import re
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from mirrorflow.cluster.addresses import Address
from mirrorflow.errors import ClusterError

_ALIASES = {"master": "chief"}
#: In rank order.
_TRAINING_JOBS = ("chief", "worker")
_EXAMPLE = '{"cluster": {"worker": ["a:2222", "b:2222"]}, "task": {"type": "worker", "index": 0}}'


@dataclasses.dataclass(frozen=True)
class Cluster:
    """`addresses` has the chief first, and is empty for a process that trains by itself."""

    addresses: tuple[Address, ...]
    rank: int
    resolver: Any = dataclasses.field(compare=False)

    @property
    def size(self) -> int:
        return max(len(self.addresses), 1)


def alone() -> Cluster:
    return Cluster((), 0, _resolver({}, None, None))


def from_tf_config(text: str) -> Cluster:
    return from_jobs(*read_tf_config(text), "TF_CONFIG")


def read_tf_config(text: str) -> tuple[Mapping[str, Any], Any, Any]:
    """The jobs, and this task's type and index, as they are written."""
    try:
        config = json.loads(text.strip().removeprefix("\ufeff"))
    except (ValueError, RecursionError) as error:
        raise ClusterError(
            f"Expected JSON in TF_CONFIG, received {text!r:.60} ({error}). Write it like {_EXAMPLE}"
        ) from None
    jobs = _mapping(config, "TF_CONFIG").get("cluster")
    task = _mapping(config.get("task") or {}, 'the "task" of TF_CONFIG')
    if not jobs and (
        config.keys() - {"cluster", "task", "environment", "job"} or task.get("index")
    ):
        raise ClusterError(
            f'Expected a "cluster" in TF_CONFIG, received the keys {list(config)!r:.80}. Write it '
            f"like {_EXAMPLE}"
        )
    jobs = _mapping(jobs or {}, 'the "cluster" of TF_CONFIG')
    _require_grpc(config.get("rpc_layer"), "TF_CONFIG")
    return jobs, task.get("type"), task.get("index")


def from_resolver(resolver: Any) -> Cluster:
    found = from_jobs(*read_resolver(resolver), type(resolver).__name__)
    return dataclasses.replace(found, resolver=resolver)


def read_resolver(resolver: Any) -> tuple[Mapping[str, Any], Any, Any]:
    if not isinstance(resolver, tf.distribute.cluster_resolver.ClusterResolver):
        raise TypeError(
            f"Expected a `ClusterResolver` as `cluster_resolver`, received {resolver!r:.80}. Wrap "
            "a `tf.train.ClusterSpec` in `mirrorflow.cluster_resolver.SimpleClusterResolver`."
        )
    # First: some resolvers find their task while they list the cluster.
    jobs = resolver.cluster_spec().as_dict()
    _require_grpc(getattr(resolver, "rpc_layer", None), type(resolver).__name__)
    return jobs, resolver.task_type, resolver.task_id


def _require_grpc(layer: Any, source: str) -> None:
    if layer and str(layer).strip().lower() != "grpc":
        raise ClusterError(
            f"Expected the `rpc_layer` grpc in {source}, received {layer!r:.40}. Leave it out; "
            "MIRRORFLOW_TRANSPORT chooses how workers talk."
        )


def addresses_by_job(given: Mapping[str, Any], source: str) -> dict[str, list[Address]]:
    jobs: dict[str, list[Address]] = {}
    for name, tasks in given.items():
        jobs.setdefault(job_name(name), []).extend(_addresses(tasks, f"job {name!r} of {source}"))
    return jobs


def from_jobs(given: Mapping[str, Any], task_type: Any, task_id: Any, source: str) -> Cluster:
    if not given:
        return alone()
    jobs = addresses_by_job(given, source)
    training = [address for job in _TRAINING_JOBS for address in jobs.get(job, [])]
    job = job_name(task_type)
    if job != "evaluator":
        require_usable(jobs, source)
        if job not in _TRAINING_JOBS or not jobs.get(job):
            present = " or ".join(repr(name) for name in _TRAINING_JOBS if jobs.get(name))
            raise ClusterError(
                f"Expected the task type {present} in {source}, received {task_type!r:.40}. Set "
                "it to the job that lists this process's address."
            )
    index = task_index(task_id, len(jobs.get(job) or [None]), job, source)
    resolver = _resolver(jobs, job, index)
    if job == "evaluator":
        return Cluster((), 0, resolver)
    return Cluster(tuple(training), training.index(jobs[job][index]), resolver)


def _mapping(value: Any, what: str) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise ClusterError(
            f"Expected an object as {what}, received {value!r:.60}. Write it like {_EXAMPLE}"
        )
    return value


def job_name(name: Any) -> str:
    spelled = str(name).strip().lower()
    return _ALIASES.get(spelled, spelled)


def _addresses(tasks: Any, where: str) -> list[Address]:
    if isinstance(tasks, str):
        tasks = tasks.split(",")
    elif isinstance(tasks, Mapping):
        numbered = {str(index).strip(): address for index, address in tasks.items()}
        tasks = [numbered.get(str(index)) for index in range(len(numbered))]
    return [Address.parse(task, where) for task in (tasks if isinstance(tasks, list) else [tasks])]


def require_usable(jobs: Mapping[str, list[Address]], source: str) -> None:
    unknown = sorted(jobs.keys() - {*_TRAINING_JOBS, "ps", "evaluator"})
    if not any(map(jobs.get, _TRAINING_JOBS)) or any(
        name.startswith(_TRAINING_JOBS) for name in unknown
    ):
        raise ClusterError(
            f"Expected the training tasks of {source} in the jobs 'worker' and 'chief', received "
            f"the jobs {sorted(jobs)!r:.80}. List each training process under one of those names."
        )
    if len(jobs.get("chief", [])) > 1:
        raise ClusterError(
            f"Expected at most one chief in {source}, received {len(jobs['chief'])}. List the "
            "others under 'worker'."
        )
    seen: set[Address] = set()
    for address in (address for tasks in jobs.values() for address in tasks):
        if address.identity() in seen:
            raise ClusterError(
                f"Expected a different address for each task in {source}, received {address} "
                "twice. Give each process on a host its own port."
            )
        seen.add(address.identity())


def task_index(given: Any, count: int, job: str, source: str) -> int:
    if given is None and count == 1:
        return 0
    match = re.fullmatch(r"\s*([0-9]{1,9})(\.0*)?\s*", str(given))
    if not match or int(match[1]) >= count:
        raise ClusterError(
            f"Expected a task index from 0 to {count - 1} for job {job!r} in {source}, received "
            f"{given!r:.40}. Number the tasks of each job from 0."
        )
    return int(match[1])


def _resolver(jobs: Mapping[str, list[Address]], job: str | None, index: int | None) -> Any:
    spec = tf.train.ClusterSpec({name: [*map(str, tasks)] for name, tasks in jobs.items()})
    return tf.distribute.cluster_resolver.SimpleClusterResolver(
        spec, task_type=job, task_id=index, rpc_layer="grpc"
    )
