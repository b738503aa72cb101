import contextlib
import os
import pty
import signal
import subprocess
from pathlib import Path

from mirrorflow.launch.workers.output import MAX_LINE_BYTES
from tests.launch.support import HASTY, assert_gone, wait_until

PROGRESS_BAR = """
print("Epoch 1")
for step in range(1, 4):
    sys.stdout.write("\\b" * 3 + f"\\r{step}/3")
    if step == 2:
        wait_for("seen")
print()
"""


def test_streams_stay_apart_and_bytes_stay_as_they_are(launch):
    source = r"""
    os.write(1, b"\xff\xfe\n\nwindows\r\nno newline")
    os.write(2, b"trouble\n")
    """
    job = launch(source, "-n 1").succeeded()
    assert job.output == b"[0] \xff\xfe\n[0] \n[0] windows\n[0] no newline\n"
    assert job.errors == "[0] trouble\n"


def test_lines_never_interleave(launch):
    source = """
    for line in range(20):
        for piece in range(10):
            os.write(1 + line % 2, str(rank).encode() * 20_000)
        os.write(1 + line % 2, b"\\n")
    """
    job = launch(source, "-n 3", stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    lines = sorted(job.process.communicate()[0].decode().splitlines())
    assert lines == [f"[{rank}] " + str(rank) * 200_000 for rank in range(3) for _ in range(20)]


def test_an_endless_line_is_broken_between_characters(launch):
    job = launch(f"sys.stdout.buffer.write('€'.encode() * {MAX_LINE_BYTES})", "-n 1").succeeded()
    assert len(job.lines) == 4
    assert "".join(line.removeprefix("[0] ") for line in job.lines) == "€" * MAX_LINE_BYTES


def test_memory_stays_bounded(launch):
    source = """
    for text in (b"x" * 2**20, b"\\b\\b\\rbar" * 2**17):
        for _ in range(100):
            os.write(1, text)
    (here / "written").touch()
    wait_for("measured")
    """
    job = launch(source, "-n 1", stdout=subprocess.DEVNULL)
    wait_until((launch.directory / "written").exists)
    status = Path(f"/proc/{job.process.pid}/status").read_text()
    assert int(status.partition("VmHWM:")[2].split()[0]) < 80_000


def test_a_log_gets_a_progress_bars_last_state(launch, tmp_path):
    (tmp_path / "seen").touch()
    assert launch(PROGRESS_BAR, "-n 1").succeeded().output == b"[0] Epoch 1\n[0] 3/3\n"


def test_a_log_gets_snapshots_of_a_slow_progress_bar(launch, tmp_path):
    job = launch(PROGRESS_BAR, "-n 1", constants={"output._SNAPSHOT_SECONDS": 0})
    wait_until(lambda: b"[0] 2/3\n" in job.output)
    (tmp_path / "seen").touch()
    assert job.succeeded().output.endswith(b"[0] 3/3\n")


def test_a_terminal_shows_a_progress_bar_as_it_moves(launch, tmp_path):
    screen, terminal = pty.openpty()
    job = launch(PROGRESS_BAR, "-n 1", stdout=terminal)
    os.close(terminal)
    shown = b""
    with contextlib.suppress(OSError):  # The end of a terminal's output.
        while chunk := os.read(screen, 1000):
            shown += chunk
            if b"[0] 2/3" in shown:
                (tmp_path / "seen").touch()
    os.close(screen)
    assert job.wait() == 0
    assert shown.endswith(b"\r\x1b[K[0] 3/3\r\n")


def test_a_closed_output_ends_the_job(launch):
    source = "while True: print(os.getpid())"
    job = launch(source, stdout=subprocess.PIPE, constants=HASTY)
    pids = set()
    with job.process.stdout as pipe:
        while len(pids) < 2:
            pids.add(int(pipe.readline().split()[1]))
    assert job.wait() == 128 + signal.SIGPIPE
    assert job.errors == "mirrorflow: The job failed: the launcher's output was closed.\n"
    assert_gone(pids)


def test_a_stalled_reader_does_not_hold_up_signals(launch):
    source = "print(os.getpid())\nwhile True: print('x' * 10_000)"
    job = launch(source, "-n 1", stdout=subprocess.PIPE)
    pid = int(job.process.stdout.readline().split()[1])
    job.process.terminate()
    assert_gone([pid])
    job.process.communicate()
    assert job.wait() == 128 + signal.SIGTERM


def test_a_full_disk_does_not_end_the_job(launch):
    with open("/dev/full", "wb") as full:
        job = launch("print('x' * 200_000); print('done', file=sys.stderr)", "-n 1", stdout=full)
    assert job.succeeded().errors == "[0] done\n"


def test_the_verdict_comes_after_a_line_that_was_never_finished(launch):
    source = """
    if rank == 0:
        wait_for("written")
        sys.exit(3)
    sys.stderr.write("half a line")
    (here / "written").touch()
    time.sleep(100)
    """
    job = launch(source, constants=HASTY)
    assert job.wait() == 3
    assert job.errors.endswith(
        "[1] half a line\nmirrorflow: The job failed: worker 0 exited with code 3.\n"
    )
