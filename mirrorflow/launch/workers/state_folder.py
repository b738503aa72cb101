"""The folder in which this host's workers keep a step from one attempt to the next."""

import contextlib
import tempfile
from collections.abc import Iterator

from mirrorflow.launch.workers.processes import start_guard

# Workers that are being killed may still write.
_REMOVER = """
import os, shutil, sys, time
os.read(0, 1)
for _ in range(20):
    shutil.rmtree(sys.argv[1], ignore_errors=True)
    if not os.path.exists(sys.argv[1]):
        break
    time.sleep(0.1)
"""


@contextlib.contextmanager
def temporary(purpose: str = "state") -> Iterator[str]:
    """It may hold a whole model, so it is removed even if this process is killed."""
    folder = tempfile.mkdtemp(prefix=f"mirrorflow-{purpose}-")
    remover = start_guard(_REMOVER, folder)
    try:
        yield folder
    finally:
        remover.communicate()
