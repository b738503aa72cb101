"""The entry point of the `mirrorflow` command."""

import asyncio
import os
import signal
import sys
from collections.abc import Sequence

from mirrorflow.errors import ClusterError, WorkerError
from mirrorflow.launch import environment, mpi, options, rendezvous, resources
from mirrorflow.launch.output import Console
from mirrorflow.launch.restarts import Restarts
from mirrorflow.launch.servers import ServerSupervisor
from mirrorflow.launch.supervisor import Supervisor

BAD_INPUT = 2


def main(arguments: Sequence[str] | None = None) -> int:
    _fill_standard_descriptors()
    console = Console()
    try:
        chosen = options.parse(sys.argv[1:] if arguments is None else arguments)
        return asyncio.run(_run(chosen, console))
    except (ClusterError, WorkerError) as error:
        console.say(str(error))
        return BAD_INPUT if isinstance(error, ClusterError) else 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    finally:
        console.close()


async def _run(chosen: options.Options, console: Console) -> int:
    shares = resources.share_out(chosen.workers, console.say)
    if chosen.servers:
        shares = resources.beside_servers(shares, chosen.servers)
    plan, bus = await rendezvous.meet(chosen, mpi.probe(chosen.transport), console.say)
    try:
        fewest = plan.size if plan.servers else chosen.fewest_workers
        restarts = Restarts(chosen.node_rank, fewest, shares, bus, console.say)
        while True:
            kind = ServerSupervisor if plan.servers else Supervisor
            supervisor = kind(plan, chosen.node_rank, bus, console)
            environments = environment.for_workers(plan, chosen.node_rank, restarts.shares)
            outcome = await supervisor.run(chosen.command, environments, restarts.shares)
            if (following := await restarts.next_plan(plan, outcome)) is None:
                console.last_words = outcome.verdict
                return outcome.code
            plan = following
    finally:
        await bus.close()


def _fill_standard_descriptors() -> None:
    """After `>&-`, the next pipe or socket would become the standard output."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(descriptor)
