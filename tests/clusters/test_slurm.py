"""The batch script, under a stand-in for `srun` that gives each task Slurm's variables."""

import os
import re
import sys
from pathlib import Path

from tests.support import ROOT

SCRIPT = ROOT / "examples/clusters/slurm.sbatch"
SRUN = """\
import itertools, os, subprocess, sys
command = [*itertools.dropwhile(lambda word: word.startswith("--"), sys.argv[1:])]
step = {"STEP_ID": 0, "STEP_NUM_TASKS": 2, "STEP_NODELIST": "localhost", "STEP_TASKS_PER_NODE": 2}
tasks = []
for rank in 0, 1:
    own = {f"SLURM_{name}": str(value) for name, value in (step | {"PROCID": rank}).items()}
    tasks.append(subprocess.Popen(command, env=os.environ | own))
sys.exit(max(task.wait() for task in tasks))
"""


def test_the_tasks_find_each_other(start, tmp_path):
    (tmp_path / "srun").write_text(f"#!{sys.executable}\n{SRUN}")
    (tmp_path / "srun").chmod(0o755)
    code, output = start.command(
        ["bash", SCRIPT, "-m", "mirrorflow", "doctor"],
        PATH=os.pathsep.join([str(tmp_path), str(Path(sys.executable).parent), os.environ["PATH"]]),
        SLURM_JOB_ID=str(os.getpid()),
        SLURM_CPUS_PER_TASK=re.search(r"#SBATCH --cpus-per-task=(\d+)", SCRIPT.read_text())[1],
    )()
    assert code == 0, output
    assert sorted(re.findall(r"worker (\d) of 2, at localhost", output)) == ["0", "1"]
    assert output.count("2 workers over ring sum") == 2
