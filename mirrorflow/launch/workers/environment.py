"""The environment variables that tell a worker its place in the job."""

import json
import os

from mirrorflow.cluster import restarting
from mirrorflow.cluster.access import interfaces
from mirrorflow.cluster.mpi import settings
from mirrorflow.launch.plan import Plan
from mirrorflow.launch.workers.resources import Share

_WITHHELD = ("MIRRORFLOW_SECRET", "MIRRORFLOW_NO_MPI", restarting.STATE_FOLDER, restarting.ELASTIC)


def inherited() -> dict[str, str]:
    """What every worker starts from, and every spare."""
    common = {k: v for k, v in settings.without_outer_job(os.environ).items() if k not in _WITHHELD}
    # Or each process would order a set of strings, and so a vocabulary or a loop's sums, otherwise.
    return common | {"PYTHONHASHSEED": common.get("PYTHONHASHSEED") or "0"}


def for_workers(plan: Plan, node_rank: int, shares: list[Share]) -> list[dict[str, str]]:
    """One environment for each of this node's workers, without the inherited descriptors."""
    common = inherited()
    common["MIRRORFLOW_TRANSPORT"] = plan.transport
    common["MIRRORFLOW_JOB"] = plan.name
    common[restarting.RUN] = plan.history.run
    common[restarting.ATTEMPT] = str(plan.history.stamp)
    common["MIRRORFLOW_RESTART_COUNT"] = str(plan.history.attempt)
    if plan.uses_mpi:
        interface = interfaces.having(plan.nodes[node_rank].host)
        common = settings.defaults(one_host=len(plan.nodes) == 1, interface=interface) | common
        common |= {"PMI_SIZE": str(plan.size), "MPI_LOCALNRANKS": str(len(shares))}
    elif plan.mpi_obstacle:
        common["MIRRORFLOW_NO_MPI"] = plan.mpi_obstacle

    cluster = plan.cluster
    environments = []
    for local_rank, (rank, share) in enumerate(zip(plan.ranks(node_rank), shares, strict=True)):
        own = share.environment(common)
        task = dict(zip(("type", "index"), plan.task(rank), strict=True))
        own["TF_CONFIG"] = json.dumps({"cluster": cluster, "task": task})
        if task["type"] != "worker":
            own["CUDA_VISIBLE_DEVICES"] = ""
        if plan.uses_mpi:
            own |= {"PMI_RANK": str(rank), "MPI_LOCALRANKID": str(local_rank)}
        environments.append(own)
    return environments
