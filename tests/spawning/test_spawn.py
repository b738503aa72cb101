"""Most of these workers import no TensorFlow, and so start in a moment."""

import contextlib
import io
import json
import os
import pty
import re
import select
import signal
import subprocess
import sys
import threading
import time
import tracemalloc

import numpy as np
import pytest

import mirrorflow
from mirrorflow.errors import ClusterError, ContextError, WorkerFailedError, WorkerTimeoutError
from mirrorflow.spawning import routine_lines
from tests.launch.support import PATIENCE, assert_gone, state, wait_until
from tests.support import PYTHONPATH

INFO = "I0000 00:00:1798776000.123456    4242 port.cc:153] oneDNN custom operations are on.\n"
CUDNN = "E0000 00:00:1798776000.123456    4242 cuda_dnn.cc:522] Could not create cudnn handle\n"


def rank():
    return json.loads(os.environ["TF_CONFIG"])["task"]["index"]


def test_only_the_chiefs_result_and_output_come_back(capsys):
    def work(factor, *, label):
        print(f"\r1/2\b\b\b\r2/2 ━ from {rank()}")
        os.write(2, f"{INFO}{CUDNN}mirrorflow: Worker {rank()} has waited.\n".encode())
        return threading.Lock() if rank() else (label, factor * 2)

    assert mirrorflow.spawn(work, 3, (2,), kwargs={"label": "a"}) == ("a", 4)
    output, errors = capsys.readouterr()
    assert output == "\r1/2\b\b\b\r2/2 ━ from 0\n"
    assert sorted(errors.splitlines()) == [
        CUDNN.strip(),
        "[1] mirrorflow: Worker 1 has waited.",
        "[2] mirrorflow: Worker 2 has waited.",
        "mirrorflow: Worker 0 has waited.",
    ]


@pytest.mark.parametrize(
    ("line", "is_routine"),
    [
        (INFO, True),
        (f"[1] {INFO}", True),
        (f"{INFO}=== Source Location Trace: ===\nxla/cuda_status.cc:50\n\n", True),
        ("2027-01-01 04:00:00.1: I tensorflow/core/util/port.cc:153] oneDNN is on.\n", True),
        ("E0000 00:00:1.1  7 cuda_dnn.cc:8579] Unable to register cuDNN factory: twice\n", True),
        ("E0000 00:00:1.1  7 cuda_platform.cc:52] failed call to cuInit: UNKNOWN (303)\n", True),
        ("E0000 00:00:1.1  7 cuda_platform.cc:52] failed call to cuInit: DRIVER_MISMATCH\n", False),
        (CUDNN, False),
        ("W0000 00:00:1.1  7 bfc_allocator.cc:501] Allocator ran out of memory\n", False),
        ("F0000 00:00:1.1  7 tensor.cc:1] Check failed\n", False),
        ("I0101 04:00:00.123456 140 train.py:12] The user's own log\n", False),
    ],
)
def test_only_routine_lines_are_hidden(line, is_routine):
    assert routine_lines.removed_from(f"a\n{line}b") == f"a\n{'' if is_routine else line}b"


class Settings:
    def limit(self):
        return LIMIT


LIMIT = 1


def test_a_class_that_comes_back_is_the_callers_own_and_unchanged(monkeypatch):
    settings, limit = mirrorflow.spawn(lambda: (Settings(), Settings().limit()), 1)
    monkeypatch.setitem(globals(), "LIMIT", 2)
    assert (type(settings), limit, settings.limit()) == (Settings, 1, 2)


@pytest.mark.sampled(0)
def test_a_large_array_is_sent_without_a_copy_and_can_be_written():
    table = np.ones(1 << 23)

    def work():
        table[0] = 2
        return table.sum()

    mirrorflow.spawn(int, 1)  # Its imports would count.
    tracemalloc.start()
    try:
        assert mirrorflow.spawn(work) == table.size + 1
        assert tracemalloc.get_traced_memory()[1] < table.nbytes / 4
    finally:
        tracemalloc.stop()


def test_an_exception_comes_with_its_traceback_and_what_its_worker_printed(capsys):
    def work():
        if rank():
            os.write(2, f"{INFO}reading part 7\n".encode())
            raise KeyError("label")

    with pytest.raises(KeyError, match="label") as caught:
        mirrorflow.spawn(work)
    printed, traceback = caught.value.__notes__
    assert printed == "The last output of worker 1:\n[1] reading part 7"
    assert traceback.startswith("Raised on worker 1:\nTraceback")
    assert 'raise KeyError("label")' in traceback
    assert capsys.readouterr() == ("", "")


class UnpicklableError(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


class MissingColumnError(Exception):
    def __init__(self, column):
        super().__init__(f"no column {column}")
        self.column = column


def test_an_exception_that_words_its_own_message_keeps_it():
    with pytest.raises(MissingColumnError) as caught:
        mirrorflow.spawn(lambda: throw(MissingColumnError("age")), 1)
    assert (str(caught.value), caught.value.column) == ("no column age", "age")


def throw(error):
    raise error


def crash():
    os.write(2, b"Check failed: size > 0\n")
    os.kill(os.getpid(), signal.SIGSEGV)


@pytest.mark.sampled(0)
@pytest.mark.parametrize(
    ("culprit", "fail", "kind", "text"),
    [
        (0, lambda: throw(UnpicklableError(1, 2)), WorkerFailedError, "UnpicklableError: 1 and 2"),
        (1, crash, WorkerFailedError, r"(?s)Check failed.* in crash.*1 was killed by SIGSEGV"),
        (1, lambda: sys.exit("no data"), WorkerFailedError, "no data"),
        (0, sys.exit, WorkerFailedError, "Worker 0 exited before the function returned"),
        (0, threading.Lock, TypeError, "Expected a result that can be pickled"),
    ],
)
def test_other_failures_are_explained(culprit, fail, kind, text):
    with pytest.raises(kind, match=text):
        mirrorflow.spawn(lambda: fail() if rank() == culprit else None)


@pytest.mark.sampled(0)
def test_a_timeout_shows_the_stacks():
    with pytest.raises(WorkerTimeoutError, match=r"Worker 1 is at:\n +File .* in <lambda>"):
        mirrorflow.spawn(lambda: time.sleep(100), timeout=5)


class Interrupter(io.StringIO):
    """Interrupts its writer whenever the chief asks for that."""

    def write(self, text):
        if "interrupt me" in text:
            raise KeyboardInterrupt
        return super().write(text)


def interrupted(folder, answer):
    """Calls `answer` on each worker after the first interrupt."""

    def work():
        try:
            (folder / str(os.getpid())).touch()
            while len([*folder.iterdir()]) < 2:
                time.sleep(0.01)
            print("interrupt me")
            time.sleep(100)
        except KeyboardInterrupt:
            return answer()

    try:
        with contextlib.redirect_stdout(Interrupter()):
            return mirrorflow.spawn(work)
    finally:
        assert {state(path.name) for path in folder.iterdir()} <= {"X", "Z"}


def test_a_second_interrupt_kills_the_workers(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        interrupted(tmp_path, lambda: (print("interrupt me"), time.sleep(1000)))


@pytest.mark.sampled(0)
def test_a_function_that_catches_the_interrupt_returns_its_result(tmp_path):
    assert interrupted(tmp_path, lambda: "so far") == "so far"


@pytest.mark.sampled(0)
def test_a_save_that_fails_after_an_interrupt_is_not_hidden(tmp_path):
    with pytest.raises(KeyboardInterrupt) as caught:
        interrupted(tmp_path, lambda: throw(OSError("the disk is full")))
    assert str(caught.value.__cause__) == "the disk is full"


def test_bad_input():
    lock = threading.Lock()
    with pytest.raises(TypeError, match="`lock` cannot be"):
        mirrorflow.spawn(lambda: lock)
    with pytest.raises(TypeError, match=r"`args\[1\]` cannot be"):
        mirrorflow.spawn(print, args=(1, lock))
    with pytest.raises(TypeError, match=r"received NoneType and tuple. Write `spawn\("):
        mirrorflow.spawn(None)
    with pytest.raises(TypeError, match="a tuple of `args`"):
        mirrorflow.spawn(print, args=np.ones(3))
    with pytest.raises(TypeError, match="`kwargs`"):
        mirrorflow.spawn(print, kwargs=[1])
    for workers in 0, (1,), "2", None, True:
        with pytest.raises(ValueError, match="`workers`"):
            mirrorflow.spawn(print, workers)
    with pytest.raises(ValueError, match="`timeout`"):
        mirrorflow.spawn(print, timeout=-1)


@pytest.mark.sampled(0)
def test_too_few_gpus_are_refused(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    with pytest.raises(ClusterError, match=r"a GPU for each of 2 workers.*-n is `workers`"):
        mirrorflow.spawn(print)


UNGUARDED = """
import os, mirrorflow

def work():
    pass

os.environ["DEPTH"] += "+"
assert len(os.environ["DEPTH"]) < 3, "Workers would start workers without end."
mirrorflow.{}(work, 1)
"""


@pytest.mark.sampled(0)
@pytest.mark.parametrize("name", ["spawn", "testing.run_on_workers"])
def test_a_module_that_starts_workers_when_it_is_imported_is_refused(tmp_path, monkeypatch, name):
    (tmp_path / "unguarded.py").write_text(UNGUARDED.format(name))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("DEPTH", "")
    with pytest.raises(ContextError, match=rf"`{name.split('.')[-1]}` outside .*__main__"):
        __import__("unguarded")


#: As `pip install -e` leaves one, for a module whose folder is not on `sys.path`.
FINDER = """
import importlib.util, sys

class Finder:
    def find_spec(self, name, path=None, target=None):
        if name == "editable":
            return importlib.util.spec_from_file_location(name, {!r})

sys.meta_path.append(Finder())
"""
EDITABLE = """
import threading

lock = threading.Lock()

def work():
    with lock:
        return 7
"""


@pytest.mark.sampled(0)
def test_the_workers_import_a_module_of_an_editable_install(tmp_path, monkeypatch):
    (module := tmp_path / "editable.py").write_text(EDITABLE)
    (site := tmp_path / "site").mkdir()
    (site / "sitecustomize.py").write_text(finder := FINDER.format(str(module)))
    monkeypatch.setenv("PYTHONPATH", f"{site}{os.pathsep}{PYTHONPATH}")
    monkeypatch.setattr(sys, "meta_path", [*sys.meta_path])
    exec(finder, {})
    try:
        assert mirrorflow.spawn(__import__("editable").work, 1) == 7
    finally:
        del sys.modules["editable"]


SCRIPT = """
import os, signal, sys, time
from pathlib import Path
import mirrorflow

def work():
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(print("saved") or 143))
    Path(sys.argv[0]).with_name(f"pid{os.getpid()}").touch()
    time.sleep(100)

print("top level")
print("result", mirrorflow.spawn(lambda: 7))
mirrorflow.spawn(work)
"""


@pytest.mark.sampled(0)
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_script_needs_no_guard_and_leaves_nothing_when_it_is_ended(start, tmp_path, number):
    (temporary := tmp_path / "tmp").mkdir()
    script = start(SCRIPT, prelude="", TMPDIR=str(temporary))
    wait_until(lambda: len([*tmp_path.glob("pid*")]) == 2)
    assert [*temporary.glob("mirrorflow-call-*")]
    script.popen.send_signal(number)
    code, output = script()
    assert (code, output.count("top level"), output.count("result 7")) == (-number, 1, 1)
    assert ("saved" in output) == (number == signal.SIGTERM)
    assert_gone([path.name.removeprefix("pid") for path in tmp_path.glob("pid*")])
    wait_until(lambda: not [*temporary.glob("mirrorflow-*")])


ON_A_TERMINAL = """
import fcntl, os, termios, time, keras, mirrorflow
fcntl.ioctl(0, termios.TIOCSCTTY)

def work():
    mirrorflow.MultiWorkerMirroredStrategy()  # It waits until both are in the function.
    bar = keras.utils.Progbar(9, interval=0)
    bar.update(1), bar.update(2)
    time.sleep(100)

mirrorflow.spawn(work)
"""


@pytest.mark.sampled(0)
def test_a_terminal_shows_the_bar_in_place_and_takes_ctrl_c(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", PYTHONPATH)
    ours, theirs = pty.openpty()
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], theirs)
    shown = b""

    def read_until(text):
        nonlocal shown
        while text not in shown:
            assert select.select([ours], [], [], PATIENCE)[0], shown
            shown += os.read(ours, 4096)

    command = [sys.executable, "-c", ON_A_TERMINAL]
    script = subprocess.Popen(command, start_new_session=True, **streams)
    try:
        read_until(b"2/9")
        assert re.search(rb"1/9[^\n]*\r[^\n]*2/9", shown)
        os.write(ours, b"\x03")
        read_until(b"Raised on worker")
        assert script.wait(PATIENCE) == -signal.SIGINT
    finally:
        script.kill()
        script.wait()
        os.close(ours)
        os.close(theirs)
