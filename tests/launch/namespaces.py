"""Two network namespaces joined by a virtual cable, which stand in for two hosts."""

import contextlib
import json
import secrets
import subprocess
from typing import NamedTuple

import pytest

from tests.launch.support import wait_until


class Host(NamedTuple):
    namespace: str
    address: str
    interface: str = "cable"

    @property
    def prefix(self):
        """Put before a command, runs it on this host, under the process id that Popen reports."""
        # MPI would otherwise notice the common kernel, and bypass the cable through memory.
        return ["ip", "netns", "exec", self.namespace, "env", "UCX_TLS=tcp,self"]

    @property
    def bytes_sent(self):
        return self._link()["stats64"]["tx"]["bytes"]

    def is_up(self):
        return self._link()["operstate"] == "UP"

    def ip(self, command):
        return _ip(f"-n {self.namespace} {command}")

    def _link(self):
        return json.loads(self.ip(f"-json -stats link show {self.interface}"))[0]


@contextlib.contextmanager
def two_hosts():
    """Skips the test where the machine allows no namespaces. Every port is free on both hosts."""
    name = f"mirrorflow-{secrets.token_hex(4)}"
    first, second = hosts = [Host(f"{name}-{index}", f"10.77.0.{index + 1}") for index in (0, 1)]
    with contextlib.ExitStack() as cleanup:
        try:
            for host in hosts:
                _ip(f"netns add {host.namespace}")
                cleanup.callback(_ip, f"netns delete {host.namespace}")
            peer = f"peer name {second.interface} netns {second.namespace}"
            first.ip(f"link add {first.interface} type veth {peer}")
        except (FileNotFoundError, subprocess.CalledProcessError) as error:
            pytest.skip(f"No network namespaces here: {getattr(error, 'stderr', error)}")
        for host in hosts:
            host.ip(f"address add {host.address}/24 dev {host.interface}")
            host.ip(f"link set {host.interface} up")
            host.ip("link set lo up")
        wait_until(lambda: first.is_up() and second.is_up())
        yield first, second


def _ip(command):
    return subprocess.check_output(["ip", *command.split()], stderr=subprocess.PIPE, text=True)
