"""The private folder through which a caller and its workers talk."""

from pathlib import Path
from typing import NamedTuple


class Files(NamedTuple):
    folder: Path

    @property
    def call(self) -> Path:
        return self.folder / "call"

    @property
    def log(self) -> Path:
        """The launcher's output."""
        return self.folder / "log"

    @property
    def chief_streams(self) -> tuple[Path, Path]:
        """Named pipes for its standard output and error, if the job is live."""
        return self.folder / "stdout", self.folder / "stderr"

    def result(self, rank: int) -> Path:
        return self.folder / f"result{rank}"

    def error(self, rank: int) -> Path:
        return self.folder / f"error{rank}"

    def traceback(self, rank: int) -> Path:
        return self.folder / f"traceback{rank}"

    def stack(self, rank: int) -> Path:
        return self.folder / f"stack{rank}"
