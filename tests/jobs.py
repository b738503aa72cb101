"""Starts whole jobs of real processes."""

import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

from mirrorflow.cluster.addresses import free_ports
from tests import hardware
from tests.support import PYTHONPATH

RUN = [sys.executable, "-m", "mirrorflow", "run"]
MPIEXEC = [Path(sys.executable).with_name("mpiexec"), "-iface", "lo", "-hosts", "localhost"]
PRELUDE = """\
import json, os, sys, time
from pathlib import Path
import tensorflow as tf, mirrorflow
here = Path(__file__).parent

def listening_ports():
    own = {os.path.realpath(fd).partition("[")[2][:-1] for fd in Path("/proc/self/fd").iterdir()}
    tables = [path.read_text() for path in Path("/proc/self/net").glob("tcp*")]
    rows = [line.split() for table in tables for line in table.splitlines()[1:]]
    return sorted({int(row[1][-4:], 16) for row in rows if row[3] == "0A" and row[9] in own})
"""


class Process:
    """Calling it waits for the exit code and the output."""

    def __init__(self, command, log, environment):
        self._log = log
        with log.open("w") as output:
            self.popen = subprocess.Popen(
                [*map(str, command)],
                stdout=output,
                stderr=output,
                env=os.environ | {"PYTHONPATH": PYTHONPATH, "PYTHONUNBUFFERED": "1"} | environment,
            )

    @property
    def output(self):
        return self._log.read_text()

    def __call__(self):
        return self.popen.wait(400), self.output


class Starter:
    def __init__(self, folder):
        self._folder, self._started, self._scripts = folder, [], {}

    def __call__(self, source, command=(sys.executable,), prelude=PRELUDE, **environment):
        script = self._scripts.setdefault(source, self._folder / f"script{len(self._scripts)}.py")
        if not script.exists():
            script.write_text(prelude + textwrap.dedent(source))
        return self.command([*command, script], **environment)

    def command(self, command, **environment):
        """On GPUs, the job has two unless `environment` says otherwise."""
        environment = hardware.cards(2) | environment
        log = self._folder / f"{len(self._started)}.log"
        self._started.append(Process(command, log, environment))
        return self._started[-1]

    def plain(self, source, size, ranks=None, **options):
        """Each worker with a `TF_CONFIG` of its own, and no launcher."""
        addresses = [f"localhost:{port}" for port in free_ports(size)]
        return [
            self(source, TF_CONFIG=tf_config(addresses, rank), **options)
            for rank in ranks or range(size)
        ]

    def close(self):
        for process in self._started:
            process.popen.kill()
            process.popen.wait()


def tf_config(addresses, rank):
    task = {"type": "worker", "index": rank}
    return json.dumps({"cluster": {"worker": addresses}, "task": task})
