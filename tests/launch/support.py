"""Starts real launchers, and watches them."""

import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
PATIENCE = 150

PRELUDE = """\
import json, os, signal, subprocess, sys, time
from pathlib import Path
config = json.loads(os.environ["TF_CONFIG"])
rank = config["task"]["index"]
here = Path(__file__).parent

def wait_for(name):
    while not (here / name).exists():
        time.sleep(0.01)

def leave():
    os.write(int(os.environ["MIRRORFLOW_LAUNCHER_FD"]), b'{"leaving": true}\\n')
"""

SLEEP = """
print("pid", os.getpid())
time.sleep(100)
"""

ALL_REDUCE = """
import array
from mpi4py import MPI
world = MPI.COMM_WORLD
values = array.array("d", [rank + 1]) * 200_000
world.Dup().Allreduce(MPI.IN_PLACE, values)
neighbours = world.Split_type(MPI.COMM_TYPE_SHARED).size
print(f"rank {world.rank} of {world.size}, {neighbours} here, sum {set(values)}")
"""

# The real graces are too long for a test to sit through.
_WITH_CONSTANTS = """\
import importlib, sys
for name, value in {!r}.items():
    module, _, constant = name.rpartition(".")
    module = importlib.import_module(module)
    getattr(module, constant)
    setattr(module, constant, value)
from mirrorflow.__main__ import main
sys.exit(main())
"""
HASTY = {"shutdown.FAILURE_GRACE_SECONDS": 0.1}


def _in_full(constants):
    """Tests name a module by its file alone."""
    files = [*ROOT.glob("mirrorflow/cluster/*.py"), *ROOT.glob("mirrorflow/launch/**/*.py")]

    def in_full(name):
        stem, constant = name.split(".")
        (path,) = (one for one in files if one.stem == stem and constant in one.read_text())
        return ".".join([*path.parent.relative_to(ROOT).parts, name])

    return {in_full(name): value for name, value in constants.items()}


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.01)
    return result


def state(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
    except (FileNotFoundError, ProcessLookupError):
        return "X"


def assert_gone(pids):
    assert pids
    wait_until(lambda: all(state(pid) in "XZ" for pid in pids))


class Launcher:
    def __init__(self, command, logs, **options):
        self._stdout, self._stderr = logs.with_suffix(".out"), logs.with_suffix(".err")
        with self._stdout.open("wb") as stdout, self._stderr.open("wb") as stderr:
            self.process = subprocess.Popen(
                command, **{"stdout": stdout, "stderr": stderr, **options}
            )

    @property
    def output(self):
        return self._stdout.read_bytes()

    @property
    def lines(self):
        return sorted(self.output.decode().splitlines())

    @property
    def errors(self):
        return self._stderr.read_text()

    def wait(self):
        return self.process.wait(PATIENCE)

    def succeeded(self):
        assert self.wait() == 0, self.errors
        return self

    def refusal(self):
        """The one line that answers bad input."""
        assert self.wait() == 2, self.errors
        [line] = [line for line in self.errors.splitlines() if "Waiting for" not in line]
        assert line.startswith("mirrorflow: Expected ")
        assert not self.output
        return line

    def pids(self, count):
        """Waits until the workers have printed `pid N` that many times."""

        def printed():
            found = [int(line.split()[-1]) for line in self.lines if "] pid " in line]
            return found if len(found) == count else None

        return wait_until(printed)


class Launchers:
    """Each has `directory` as its home and working directory, and the ring transport."""

    def __init__(self, directory):
        self.directory = directory
        self.started = []
        ours = ("MIRRORFLOW_", "TF_NUM_", "OMP_", "CUDA_", "UCX_", "FI_", "MPIR_", "XDG_")
        self._environment = {k: v for k, v in os.environ.items() if not k.startswith(ours)} | {
            "HOME": str(directory),
            "PYTHONPATH": str(ROOT),
            "CUDA_VISIBLE_DEVICES": "",
            "MIRRORFLOW_TRANSPORT": "ring",
        }

    def script(self, source):
        path = self.directory / f"script{len(self.started)}.py"
        path.write_text(PRELUDE + textwrap.dedent(source))
        return path

    def fake_mpi4py(self, source):
        """The environment in which `mpi4py.MPI` is `source`."""
        package = self.directory / "fakes/mpi4py"
        package.mkdir(parents=True)
        (package / "__init__.py").write_text("class rc: pass")
        (package / "MPI.py").write_text(source)
        return self.importing_from(package.parent)

    def importing_from(self, directory):
        return {"PYTHONPATH": f"{ROOT}:{directory}"}

    def command(self, *arguments, env=None, constants=None, prefix=(), **options):
        """A value of None in `env` removes a variable."""
        entry = ["-m", "mirrorflow"]
        if constants:
            entry = ["-c", _WITH_CONSTANTS.format(_in_full(constants))]
        merged = self._environment | (env or {})
        launcher = Launcher(
            [*prefix, sys.executable, *entry, *map(str, arguments)],
            self.directory / f"launcher{len(self.started)}",
            env={name: value for name, value in merged.items() if value is not None},
            cwd=self.directory,
            **options,
        )
        self.started.append(launcher)
        return launcher

    def __call__(self, source, flags="-n 2", **options):
        return self.command("run", *flags.split(), self.script(source), **options)

    def close(self):
        for launcher in self.started:
            launcher.process.kill()
            launcher.process.wait()
