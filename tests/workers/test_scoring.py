"""The example that writes each worker's predictions to files."""

import os
import re
from pathlib import Path

import numpy as np
import pytest

import mirrorflow
from examples import score_to_files as example
from tests.jobs import RUN
from tests.support import ROOT, mirrored, python
from tests.workers.support import on_each_shape

SCRIPT = ROOT / "examples/score_to_files.py"


def assert_scored(folder, rows):
    """Every id is there once, with one device's prediction."""
    found = []
    for path in folder.glob("*.npz"):
        with np.load(path) as file:
            found += zip(file["ids"].tolist(), file["predictions"], strict=True)
    ids, images = next(iter(example.make_dataset(rows, rows)))
    names = [one.decode() for one in ids.numpy()]
    assert sorted(name for name, _ in found) == sorted(names)
    predictions = [*map(dict(found).get, names)]
    np.testing.assert_allclose(predictions, example.make_model()(images), rtol=1e-4, atol=1e-5)
    assert [path.name for path in folder.iterdir() if path.suffix != ".npz"] == ["_SUCCESS"]


def score(strategy, folder, dataset):
    with strategy.scope():
        model = example.make_model()
    example.score(strategy, model, dataset, folder, rows_per_file=8)


@pytest.mark.sampled(1, gpus=1)
@on_each_shape
def test_each_id_is_written_once_though_the_last_batch_has_one_row(job, tmp_path):
    job(lambda strategy: score(strategy, tmp_path, example.make_dataset(43, 7)))
    assert_scored(tmp_path, 43)
    assert len({path.name.partition("-")[0] for path in tmp_path.glob("*.npz")}) == job.workers


def test_one_process_scores_too_and_refuses_an_earlier_runs_folder(tmp_path):
    score(mirrored(3), tmp_path, example.make_dataset(23, 7))
    with pytest.raises(SystemExit, match="Expected an empty folder"):
        score(mirrored(3), tmp_path, example.make_dataset(23, 7))
    assert_scored(tmp_path, 23)


def test_a_file_that_is_not_complete_has_no_final_name(tmp_path, monkeypatch):
    def fail_on_the_second(_):
        if [*tmp_path.glob("*.npz")]:
            assert len([*tmp_path.iterdir()]) == 2
            raise OSError("the disk is full")

    monkeypatch.setattr(os, "fsync", fail_on_the_second)
    with pytest.raises(OSError, match="the disk is full"):
        score(mirrored(2), tmp_path, example.make_dataset(40, 8))
    assert {path.name for path in tmp_path.iterdir()} == {"all-00000.npz", "all-00001.unfinished"}


@pytest.mark.sampled(0)
def test_the_script_runs_under_the_launcher(tmp_path):
    flags = [f"--output={tmp_path}", "--rows=1001", "--batch_size=100", "--rows_per_file=150"]
    output = python(*RUN[1:], "-n", 3, SCRIPT, *flags, gpus=3)
    assert output.count("Wrote the predictions of 1,001 rows") == 1
    assert_scored(tmp_path, 1001)


def peak_bytes(rows, folder):
    """Without a folder, it calls `predict`."""
    strategy = mirrorflow.MultiWorkerMirroredStrategy()
    with strategy.scope():
        model = example.make_model()
    dataset = example.make_dataset(rows, 128)
    if folder:
        example.score(strategy, model, dataset, folder, rows_per_file=2000)
    else:
        model.predict(dataset.map(lambda _, images: images), verbose=0)
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


@pytest.mark.cpus_only
@pytest.mark.sampled(0)
def test_memory_stays_flat_at_ten_times_the_rows_where_that_of_predict_grows(tmp_path):
    few, many = 20_000, 200_000
    more_output = (many - few) * 256 * 4

    def growth(folder_for):
        before, after = (
            np.array(mirrorflow.testing.run_on_workers(peak_bytes, args=(rows, folder_for(rows))))
            for rows in (few, many)
        )
        print(f"Peak MiB of each worker: {before >> 20}, and then {after >> 20}")
        return after - before

    assert max(growth(lambda rows: tmp_path / str(rows))) < more_output / 10
    written = [len(np.load(path)["ids"]) for path in (tmp_path / str(many)).glob("*.npz")]
    assert sum(written) == many
    assert min(growth(lambda _: None)) > more_output
