"""Network namespaces on one switch, which stand in for hosts with links of a set speed."""

import contextlib
import itertools
import json
import os
import secrets
import subprocess
from collections.abc import Iterator
from typing import NamedTuple

from mirrorflow.launch.workers import resources

INTERFACE = "cable"
#: What a link may send at once after a pause. More would hide a part of each step's sending.
_BURST_BYTES = 128 << 10
_FIRST_PORT = 20_000


class Start(NamedTuple):
    """What goes before one process's command, and into its environment."""

    prefix: list[str]
    environment: dict[str, str]


class Network:
    def __init__(self, namespaces: list[str]) -> None:
        self._namespaces, self.size = namespaces, len(namespaces)
        self._ports = itertools.count(_FIRST_PORT)

    def limit(self, bytes_per_second: float) -> None:
        """Each host then sends that much at most, with the packets' headers."""
        bucket = f"tbf rate {8 * bytes_per_second:.0f}bit burst {_BURST_BYTES} latency 100ms"
        for namespace in self._namespaces:
            _run(f"tc -n {namespace} qdisc replace dev {INTERFACE} root {bucket}")

    def new_job(self) -> list[Start]:
        """A worker on each host, with the cores that the launcher would give it."""
        port = next(self._ports)
        cluster = {"worker": [f"{_address(rank)}:{port}" for rank in range(self.size)]}
        shares, starts = resources.share_out(self.size, print), []
        for rank, (namespace, share) in enumerate(zip(self._namespaces, shares, strict=True)):
            pin = ["taskset", "-c", ",".join(map(str, share.cores))] if share.cores else []
            own = {
                "TF_CONFIG": json.dumps(
                    {"cluster": cluster, "task": {"type": "worker", "index": rank}}
                ),
                "GLOO_SOCKET_IFNAME": INTERFACE,
                # Or MPI and NCCL would notice the common kernel, and bypass the link.
                "UCX_TLS": "tcp,self",
                "MPIR_CVAR_NOLOCAL": "1",
                "NCCL_P2P_DISABLE": "1",
                "NCCL_SHM_DISABLE": "1",
            }
            starts.append(Start(["ip", "netns", "exec", namespace, *pin], share.environment(own)))
        return starts


def is_possible() -> bool:
    return os.path.isdir("/proc/sys/net") and os.geteuid() == 0


@contextlib.contextmanager
def of_hosts(count: int) -> Iterator[Network]:
    with contextlib.ExitStack() as made:
        switch, *hosts = [f"mirrorflow-{secrets.token_hex(4)}" for _ in range(count + 1)]
        for namespace in switch, *hosts:
            _run(f"ip netns add {namespace}")
            made.callback(_run, f"ip netns delete {namespace}")
            _run(f"ip -n {namespace} link set lo up")
        _run(f"ip -n {switch} link add switch up type bridge")
        for rank, host in enumerate(hosts):
            _run(f"ip -n {switch} link add port{rank} type veth peer name {INTERFACE} netns {host}")
            _run(f"ip -n {switch} link set port{rank} master switch up")
            _run(f"ip -n {host} address add {_address(rank)}/24 dev {INTERFACE}")
            _run(f"ip -n {host} link set {INTERFACE} up")
        yield Network(hosts)


def _address(rank: int) -> str:
    return f"10.77.0.{rank + 1}"


def _run(command: str) -> None:
    subprocess.run(command.split(), check=True)
