"""Finds out whether the launcher can start the installed MPI, and how to set it up."""

import contextlib
import fcntl
import ipaddress
import json
import os
import re
import socket
import struct
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from mirrorflow.errors import ClusterError

_PROBE_SECONDS = 60
_PROBE = """
import importlib.util, json
if importlib.util.find_spec("mpi4py"):
    import mpi4py
    mpi4py.rc.initialize = False
    from mpi4py import MPI
    print("\\n" + json.dumps([*MPI.get_vendor(), MPI.Get_library_version()]))
else:
    print("\\nnull")
"""
_MPICH_FAMILY = ("MPICH", "MVAPICH", "Intel MPI")
# Builds of MPICH that speak only to their site's process manager.
_FOREIGN_START_UP = re.compile(r"CRAY MPICH|--with-pmix(?!=no)|--with-pmi(lib)?=(pmix|slurm|cray)")
_INSTALL = "Install it with `pip install 'mirrorflow[mpi]'`"
_SIOCGIFADDR = 0x8915


class Support(NamedTuple):
    library: str = ""
    #: A clause that says why MPI cannot serve; empty if it can.
    obstacle: str = ""
    remedy: str = _INSTALL


def probe(transport: str) -> Support:
    if transport not in ("auto", "mpi"):
        return Support()
    support = _ask_mpi4py()
    if transport == "mpi" and support.obstacle:
        raise ClusterError(
            f"Expected a usable MPI for the mpi transport, but {support.obstacle}. "
            f"{support.remedy}, or use --transport ring."
        )
    return support


def _ask_mpi4py() -> Support:
    # In another process, because loading a broken MPI library can crash.
    try:
        answer = subprocess.run(
            [sys.executable, "-P", "-c", _PROBE],
            env=without_outer_job(os.environ),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            check=True,
            timeout=_PROBE_SECONDS,
        )
        found = json.loads(answer.stdout.splitlines()[-1])
    except (subprocess.SubprocessError, ValueError, IndexError):
        return Support(obstacle="mpi4py cannot load an MPI library")
    if found is None:
        return Support(obstacle="mpi4py is not installed")
    vendor, version, build = found
    library = f"{vendor} {'.'.join(map(str, version))}"
    if not vendor.startswith(_MPICH_FAMILY) or _FOREIGN_START_UP.search(build):
        obstacle = f"this {library} needs the job to be started with its own mpiexec"
        return Support(library, obstacle, "Start it that way")
    return Support(library)


def without_outer_job(environment: Mapping[str, str]) -> dict[str, str]:
    """Under srun or mpiexec the launcher has a rank of its own, which no worker may take."""
    outer = ("PMI_", "PMIX_", "OMPI_", "MPI_LOCALNRANKS", "MPI_LOCALRANKID")
    return {name: value for name, value in environment.items() if not name.startswith(outer)}


def default_settings(host: str | None) -> dict[str, str]:
    """Settings of MPICH and its network layers. `host` is None for a job on one host."""
    settings = {"UCX_DEBUG_SIGNO": "0"}  # Or UCX takes SIGHUP as a request for debug output.
    if host is None:
        # Or every worker listens on every interface, though all go through shared memory.
        return settings | {"UCX_TLS": "self,sm", "FI_TCP_IFACE": "lo", "FI_SOCKETS_IFACE": "lo"}
    if interface := _interface_of(host):
        settings |= {"FI_TCP_IFACE": interface, "FI_SOCKETS_IFACE": interface}
        # Naming an Ethernet device would turn InfiniBand off.
        if not any(Path("/sys/class/infiniband").glob("*")):
            settings["UCX_NET_DEVICES"] = interface
    return settings


def shared_memory_files(job: str, node_rank: int) -> list[str]:
    """What MPICH leaves behind unless it is finalized. It names them by the job's FNV-1a hash."""
    digest = 0x811C9DC5
    for byte in job.encode():
        digest = (digest ^ byte) * 0x01000193 % 2**32
    return [f"/dev/shm/mpich_{kind}_{digest:x}_{node_rank}" for kind in ("shm", "vci")]


def _interface_of(host: str) -> str | None:
    if sys.platform != "linux":
        return None
    address = ipaddress.ip_address(host)
    if address.is_loopback:
        return "lo"
    if address.version == 6:
        rows = map(str.split, Path("/proc/net/if_inet6").read_text().splitlines())
        return next((row[-1] for row in rows if row[0] == address.packed.hex()), None)
    with socket.socket() as handle:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):  # An interface without an address.
                reply = fcntl.ioctl(handle, _SIOCGIFADDR, struct.pack("40s", os.fsencode(name)))
                if reply[20:24] == address.packed:
                    return name
    return None
