"""`examples/finetune_gpt2.py`, on a small model in a folder and on distilgpt2 from the hub."""

import re
import signal
import sys

import h5py
import numpy as np
import pytest

from tests.ecosystem import gpt2
from tests.jobs import RUN
from tests.keras.support import assert_close
from tests.support import ROOT

EXAMPLE = ROOT / "examples/finetune_gpt2.py"
SCRIPT = """
import os, runpy, warnings
import keras, mirrorflow
warnings.simplefilter("error", mirrorflow.errors.FallbackWarning)
{change}
runpy.run_path({example!r}, run_name="__main__")
"""
NO_STRATEGY = "mirrorflow.MultiWorkerMirroredStrategy = mirrorflow.get_strategy"
NO_DROPOUT = f"{NO_STRATEGY}\nkeras.layers.Dropout.call = lambda self, x, training=False: x"
# A signal from outside could come too late.
SIGNAL_IN_STEP_5 = """
def signalling(self, batch, logs=None):
    is_victim = self.model.distribute_strategy.cluster_resolver.task_id == {victim}
    is_first = os.environ["MIRRORFLOW_RESTART_COUNT"] == "0"
    if is_victim and is_first and int(self.model.optimizer.iterations.numpy()) == 5:
        os.kill(os.getpid(), {number})

keras.callbacks.History.on_train_batch_end = signalling
"""
WORKERS = [*RUN, "-n", 2]


class Example:
    def __init__(self, start, folder, lines, *flags):
        (folder / "text").write_text("\n".join(lines), encoding="utf-8")
        self._start, self._folder, self._flags = start, folder, [f"--text={folder}/text", *flags]

    def run(self, name, launch=(sys.executable,), change="", code=0, **environment):
        script = self._folder / f"{name}.py"
        script.write_text(SCRIPT.format(change=change, example=str(EXAMPLE)))
        command = [*launch, script, *self._flags, f"--output={self._folder / name}"]
        received, self.output = self._start.command(command, **environment)()
        assert received == code, self.output
        return None if code else self._results(name)

    def _results(self, name):
        with h5py.File(self._folder / name / "weights.lora.h5") as file:
            paths = []
            file.visit(paths.append)
            weights = [file[path][()] for path in paths if "lora_kernel" in path]
        assert weights
        assert all(np.any(weight) for weight in weights)  # Half of them start as zeros.
        (loss,) = re.findall(r"Loss on the first lines: ([\d.]+)", self.output)
        (text,) = re.findall(r"Generated: (.*)", self.output)
        return [float(loss), *weights], text


@pytest.fixture(scope="module")
def preset(tmp_path_factory):
    return gpt2.save_preset(tmp_path_factory.mktemp("preset"))


@pytest.fixture
def small(start, tmp_path, preset):
    return Example(
        start, tmp_path, gpt2.LINES, f"--preset={preset}", "--epochs=3", "--save_every=2"
    )


def assert_like_one_device(example, **environment):
    numbers, text = example.run("workers", WORKERS, **environment)
    assert "Replicas: 2" in example.output
    wanted, wanted_text = example.run("alone", change=NO_STRATEGY, **environment)
    assert_close(numbers, wanted, atol=1e-5)
    assert text == wanted_text
    assert len(text) > len("'The'")
    without, _ = example.run("no_dropout", change=NO_DROPOUT, **environment)
    assert max(np.abs(a - b).max() for a, b in zip(without[1:], wanted[1:], strict=True)) > 1e-3


def test_two_workers_match_one_device_with_dropout(small):
    assert_like_one_device(small)


def test_distilgpt2_does_too_when_both_workers_download_it(start, tmp_path):
    example = Example(start, tmp_path, gpt2.LINES, "--length=12")
    assert_like_one_device(example, HF_HUB_CACHE=str(tmp_path / "cache"))
    assert len([*(tmp_path / "cache").glob("*/snapshots/*/model.safetensors")]) == 1


def test_a_stopped_or_killed_run_changes_no_bit(small):
    undisturbed = small.run("undisturbed", WORKERS)

    def assert_resumes(*how):
        np.testing.assert_equal(small.run(*how), undisturbed)
        # The tokenizer holds a table, so a kill goes back to the last checkpoint that was written.
        assert re.search(r"Resuming from .* after [245] steps", small.output), small.output

    small.run("stopped", WORKERS, SIGNAL_IN_STEP_5.format(victim=1, number=signal.SIGTERM), 143)
    assert_resumes("stopped", WORKERS)
    for victim in 0, 1:
        kill = SIGNAL_IN_STEP_5.format(victim=victim, number=signal.SIGKILL)
        assert_resumes(f"killed{victim}", [*WORKERS, "--max-restarts", 1], kill)
    np.testing.assert_equal(small.run("undisturbed", WORKERS), undisturbed)
    assert "Epoch" not in small.output


@pytest.mark.parametrize(("content", "message"), [(b" \n", "found none"), (b"\xff", "UTF-8")])
def test_a_bad_text_is_named(start, tmp_path, content, message):
    (tmp_path / "text").write_bytes(content)
    code, output = start.command([sys.executable, EXAMPLE, f"--text={tmp_path / 'text'}"])()
    assert code == 1
    assert message in output.splitlines()[-1]
