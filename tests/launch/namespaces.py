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
def lone_host(address="127.0.0.1"):
    """It has only loopback. Skips the test where the machine allows no namespaces."""
    host = Host(f"mirrorflow-{secrets.token_hex(4)}", address)
    _or_skip(f"netns add {host.namespace}")
    try:
        host.ip("link set lo up")
        yield host
    finally:
        _ip(f"netns delete {host.namespace}")


@contextlib.contextmanager
def two_hosts():
    """Every port is free on both hosts."""
    with lone_host("10.77.0.1") as first, lone_host("10.77.0.2") as second:
        peer = f"peer name {second.interface} netns {second.namespace}"
        _or_skip(f"-n {first.namespace} link add {first.interface} type veth {peer}")
        for host in first, second:
            host.ip(f"address add {host.address}/24 dev {host.interface}")
            host.ip(f"link set {host.interface} up")
        wait_until(lambda: first.is_up() and second.is_up())
        yield first, second


def _or_skip(command):
    try:
        _ip(command)
    except (FileNotFoundError, subprocess.CalledProcessError) as error:
        pytest.skip(f"No network namespaces here: {getattr(error, 'stderr', error)}")


def _ip(command):
    return subprocess.check_output(["ip", *command.split()], stderr=subprocess.PIPE, text=True)
