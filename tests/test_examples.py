import gzip
import re
import subprocess
import sys

import numpy as np
import pytest

from tests.support import ROOT, python

TRAIN = ROOT / "examples/train_keras.py"


def last_percentage(output):
    return float(re.findall(r"([\d.]+)%", output)[-1])


def write_idx(path, array):
    content = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
    content += array.astype("uint8").tobytes()
    path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)


@pytest.fixture
def idx_folder(tmp_path):
    labels = np.arange(200) % 2
    images = np.ones((200, 8, 8)) * 255 * labels[:, None, None]
    for prefix, suffix in (("train", ".gz"), ("t10k", "")):
        write_idx(tmp_path / f"{prefix}-images-idx3-ubyte{suffix}", images)
        write_idx(tmp_path / f"{prefix}-labels-idx1-ubyte{suffix}", labels)
    return tmp_path


def test_demo_learns_digits_on_two_replicas():
    output = python(TRAIN)
    assert re.search(r"2 replica\(s\) on (CPU:0, CPU:1|GPU:0, GPU:1)", output)
    assert last_percentage(output) >= 97


@pytest.mark.sampled(0)
def test_demo_reads_idx_files_gzipped_or_not(idx_folder):
    flags = [f"--fashion_mnist={idx_folder}", "--strategy=central", "--replicas=3", "--epochs=15"]
    output = python(TRAIN, *flags)
    assert "3 replica(s)" in output
    assert last_percentage(output) == 100


def test_demo_trains_on_two_workers(idx_folder):
    flags = [f"--fashion_mnist={idx_folder}", "--epochs=15"]
    output = python("-m", "mirrorflow", "run", "-n", 2, TRAIN, *flags)
    assert output.count("Ran 2 replica(s) on CPU:0 of each of 2 workers") == 2
    assert output.count("Test accuracy: 100.00%") == 2
    assert output.count("Epoch 15/15") == 1


def test_demo_names_a_damaged_file(idx_folder):
    damaged = idx_folder / "t10k-images-idx3-ubyte"
    damaged.write_bytes(damaged.read_bytes()[:-1])
    command = [sys.executable, TRAIN, f"--fashion_mnist={idx_folder}"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    assert done.returncode == 1
    assert f"Expected an IDX file in {damaged}" in done.stderr


def test_custom_loop_learns_digits():
    assert last_percentage(python(ROOT / "examples/custom_loop.py")) >= 95
