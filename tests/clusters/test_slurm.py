"""The batch script, under a stand-in for `srun` that gives each task Slurm's variables."""

import os
import re
import sys
from pathlib import Path

import pytest

from tests.clusters.srun import write_srun
from tests.support import ROOT

SCRIPT = ROOT / "examples/clusters/slurm.sbatch"


@pytest.mark.sampled(0)
def test_the_tasks_find_each_other(start, tmp_path):
    write_srun(tmp_path)
    code, output = start.command(
        ["bash", SCRIPT, "-m", "mirrorflow", "doctor"],
        PATH=os.pathsep.join([str(tmp_path), str(Path(sys.executable).parent), os.environ["PATH"]]),
        SLURM_JOB_ID=str(os.getpid()),
        SLURM_CPUS_PER_TASK=re.search(r"#SBATCH --cpus-per-task=(\d+)", SCRIPT.read_text())[1],
    )()
    assert code == 0, output
    assert sorted(re.findall(r"worker (\d) of 2, at localhost", output)) == ["0", "1"]
    assert output.count("2 workers over ring sum") == 2
