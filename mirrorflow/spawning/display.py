"""Shows a job's output while it runs, through `sys.stdout` and `sys.stderr`, as notebooks need."""

import codecs
import contextlib
import os
import re
import sys
from pathlib import Path
from typing import TextIO

from mirrorflow.spawning import routine_lines
from mirrorflow.spawning.files import Files

_CHUNK_BYTES = 1 << 20
#: What mirrorflow says in the launcher or on another worker, and nothing else repeats.
_NOTICE = re.compile(
    r"(\[\d+\] )?mirrorflow: (?!The job failed|Passed SIG|Expected |Saving after|Worker \d+ stops)"
)


class Display:
    """The chief's output is shown as it is, apart from TensorFlow's routine lines."""

    def __init__(self, files: Files, at_end: contextlib.ExitStack) -> None:
        for pipe in files.chief_streams:
            os.mkfifo(pipe)
        self._stdout, self._stderr, self._log = (
            _Source(path, at_end) for path in (*files.chief_streams, files.log)
        )
        self._unfinished = ""
        self._is_in_line = False

    def update(self) -> None:
        sources = self._stdout, self._stderr, self._log
        output, errors, logged = (source.read() for source in sources)
        *lines, self._unfinished = (self._unfinished + logged).split("\n")
        if output:
            _write(sys.stdout, output)
            self._is_in_line = not output.endswith("\n")
        self.say(routine_lines.removed_from(errors))
        self.say("".join(f"{line}\n" for line in lines if _NOTICE.match(line)))

    def finish(self) -> None:
        """One read empties a pipe, and a daemon that holds it must not keep us here."""
        self.update()
        self._end_line()

    def say(self, text: str) -> None:
        if text:
            if text.startswith("mirrorflow: "):
                self._end_line()
            _write(sys.stderr, text)

    def _end_line(self) -> None:
        if self._is_in_line:
            _write(sys.stdout, "\n")
            self._is_in_line = False


class _Source:
    """A named pipe or a growing file."""

    def __init__(self, path: Path, at_end: contextlib.ExitStack) -> None:
        self._descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        at_end.callback(os.close, self._descriptor)
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def read(self) -> str:
        try:
            return self._decoder.decode(os.read(self._descriptor, _CHUNK_BYTES))
        except BlockingIOError:
            return ""


def _write(stream: TextIO | None, text: str) -> None:
    # A full disk or a lost terminal is no reason to lose the job.
    with contextlib.suppress(OSError):
        if stream is not None:
            encoding = getattr(stream, "encoding", None) or "utf-8"
            stream.write(text.encode(encoding, "replace").decode(encoding))
            stream.flush()
