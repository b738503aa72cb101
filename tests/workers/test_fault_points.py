"""A fault at each collective of a run in turn.

All workers raise it there, so that they can go on to the next. `test_kept_steps.py` kills them.
"""

import contextlib
import itertools
import logging
import re
import shutil

import keras
import numpy as np
import pytest

from mirrorflow.checkpoint.keeping import last_step
from mirrorflow.cluster import restarting
from mirrorflow.collectives.workers.turns import Turns
from mirrorflow.errors import WorkerLostError
from tests.hardware import ON_GPUS
from tests.keras.support import assert_close
from tests.workers import survivors
from tests.workers.support import on, worker
from tests.workers.survivors import LARGE, SMALL

NO_BATCH = "a resumed epoch would have no batch"


class Attempts:
    """Of one program, on a worker that stands for a host with its own disk."""

    def __init__(self, strategy, program, width, folder):
        self._strategy, self._folder = strategy, folder
        self._train = survivors.PROGRAMS[program](strategy, width)
        self._start = [variable.numpy() for variable in self._train.variables]
        self._numbers = itertools.count()
        self.host = folder / str(worker(strategy))

    def run(self, step=None, collectives=0):
        """It fails that many collectives after `step` has begun. Returns the result or None."""
        self.host.mkdir(exist_ok=True)
        keras.utils.set_random_seed(1)
        for variable, value in zip(self._train.variables, self._start, strict=True):
            variable.assign(value)
        self.lines, self.ended, self.purpose, left, take = [], 0, None, [], Turns.take

        def visit(moment, number):
            self.ended = number if moment == "end" else self.ended
            left.extend([collectives] * (moment == "begin" and number == step))

        def failing(turns, call, part_of=None):
            if left and not left[0]:
                self.purpose = self.purpose or call.purpose
                if part_of is not None:  # The workers must be in step for the next attempt.
                    with take(turns, call, part_of) as patience:
                        part_of.complete(patience)
                raise WorkerLostError("A worker was lost.")
            left[:] = [count - 1 for count in left]
            return take(turns, call, part_of)

        def log(message, *arguments):
            self.lines.append(message % arguments)

        with pytest.MonkeyPatch.context() as patch, contextlib.suppress(WorkerLostError):
            patch.setenv(restarting.STATE_FOLDER, str(self.host))
            patch.setenv(restarting.RUN, "run")
            patch.setenv(restarting.ATTEMPT, str(next(self._numbers)))
            patch.setattr(logging.getLogger("mirrorflow"), "warning", log)
            patch.setattr(last_step, "_loops", [])  # As in a new process.
            patch.setattr(Turns, "take", failing)
            workers = self._strategy._team.workers
            patch.setattr(workers, "take_charge_of_fault", lambda: self.purpose is not None)
            return self._train(self.host / "run", visit, self._folder / "log", every_steps=1000)
        return None

    def lose(self, *ranks):
        if worker(self._strategy) in ranks:
            shutil.rmtree(self.host)
        self._strategy.barrier()

    def log_file(self):
        self._strategy.barrier()
        path = self._folder / "log"
        return np.loadtxt(path, delimiter=",", skiprows=1) if path.exists() else 0


def sweep(strategy, program, width, folder, points):
    """From the last step of an epoch on. Returns each fault's place, cost and reason for that."""
    attempts, outcomes = Attempts(strategy, program, width, folder), []
    wanted, rows = attempts.run(), attempts.log_file()
    for point in points:
        attempts.lose(0, 1)
        assert attempts.run(survivors.STEPS, point) is None
        purpose, ended, said = attempts.purpose, attempts.ended, " ".join(attempts.lines)
        attempts.lose(0)
        survivors.assert_undisturbed(attempts.run(), wanted)
        assert_close(attempts.log_file(), rows, rtol=1e-6)
        resumed = re.search(r"Resuming from .* after (\d+) steps", " ".join(attempts.lines))
        reason = re.search(r"keeps no step, because (.*?)\.", said)
        outcomes.append([purpose, ended - int(resumed[1] if resumed else 0), reason and reason[1]])
    return outcomes


def outcomes_of(job, program, width, folder, points):
    """The chief's host is lost after each fault."""
    chiefs, others = job(lambda strategy: sweep(strategy, program, width, folder, points))
    return [(*chief[:2], other[2]) for chief, other in zip(chiefs, others, strict=True)]


@on("2x1-mpi")
def test_a_small_model_goes_back_to_the_last_pause(job, tmp_path):
    assert outcomes_of(job, "loop", SMALL, tmp_path, [0, 1]) == [
        ("a sum of gradients", 0, None),
        ("the next step of a dataset", 1, None),
    ]


@pytest.mark.sampled(0)
@on("2x1-mpi")
def test_a_large_model_is_kept_before_its_writes_and_after_its_callbacks(job, tmp_path):
    assert outcomes_of(job, "fit", LARGE, tmp_path, [6, 7]) == [
        ("a sum of gradients", 0, None),
        ("the end of a step of `fit`", 0, None),
    ]


@pytest.mark.sampled(0)
@on("2x1-mpi")
@pytest.mark.parametrize(
    ("program", "width", "points", "most"),
    [
        ("fit", SMALL, [2, 7, 9, 22, 24, 34, 36, 40], 1),
        ("fit", LARGE, [0, 3, 8, 9, 22, 36, 42, 47], 0),
        ("accumulating", SMALL, [0, 7, 22], 2),
        ("python", LARGE, [7, 22, 52, 54, 55, 56], 0),
        ("loop", SMALL, range(10), 1),
        # Up to the end of the pass. NCCL has one bucket, where the host has two and their header.
        ("uncompiled", 2 * LARGE, range(3 if ON_GPUS else 6), 0),
        ("gan", SMALL, range(3), 1),
    ],
)
def test_a_fault_anywhere_costs_a_step_at_most(job, tmp_path, program, width, points, most):
    outcomes = outcomes_of(job, program, width, tmp_path, points)
    assert all(cost <= most for _, cost, _ in outcomes), outcomes


@pytest.mark.sampled(0)
@on("2x2-ring")
@pytest.mark.parametrize(("program", "width"), [("loop", SMALL), ("bare", LARGE)])
def test_workers_with_several_replicas(job, tmp_path, program, width):
    outcomes = outcomes_of(job, program, width, tmp_path, range(2))
    assert all(cost <= 1 for _, cost, _ in outcomes), outcomes


@pytest.mark.sampled(0)
@on("2x1-mpi")
@pytest.mark.parametrize(
    ("program", "reasons"),
    [
        ("bare", set()),
        ("gan", {"the step that failed may have written some weights already"}),
        ("loop", {"the lost worker had a part of the metrics of the last step"}),
    ],
)
def test_what_a_large_model_cannot_keep_is_named(job, tmp_path, program, reasons):
    outcomes = outcomes_of(job, program, LARGE, tmp_path, range(10))
    assert {why for _, _, why in outcomes} == {None, NO_BATCH, *reasons}, outcomes
    assert all(why or not cost for _, cost, why in outcomes), outcomes
    assert outcomes[0][2] is None
    assert all((cost <= 1) == (why is None) for _, cost, why in outcomes), outcomes
