"""Reads the manual's pages, and runs their Python: `python -m tests.manual PAGE ...`."""

import contextlib
import re
import runpy
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parent.parent
PAGES = {path.name: path for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]}


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", PAGES[page].read_text())


def run(page):
    """A page's blocks are one script. Returns the names that it leaves."""
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        script = Path(folder, f"{PAGES[page].stem}_page.py")
        script.write_text("\n".join(blocks(page, "python")))
        return runpy.run_path(str(script))


if __name__ == "__main__":
    import mirrorflow

    mirrorflow.testing.logical_cpus(2)
    for name in sys.argv[1:]:
        run(name)
        print("Ran", name)
