"""The releases that `make test-matrix` runs. `setup.py` reads this file, so it stands alone."""

import re
import sys
from collections.abc import Mapping

#: The oldest and the newest minor release of each.
TESTED = {
    "Python": ((3, 11), (3, 14)),
    "TensorFlow": ((2, 20), (2, 22)),
    "Keras": ((3, 12), (3, 16)),
}
PYTHON = ".".join(map(str, sys.version_info[:3]))


def specifier(name: str) -> str:
    """As pip takes it."""
    oldest, newest = TESTED[name]
    return f">={oldest[0]}.{oldest[1]},<{newest[0]}.{newest[1] + 1}"


def objection(installed: Mapping[str, str]) -> str:
    """One message about all of these versions that are untested, or nothing."""
    untested = [name for name, version in installed.items() if not _is_tested(name, version)]
    if not untested:
        return ""
    expected = " and ".join(f"{name}{specifier(name)}" for name in untested)
    received = " and ".join(f"{name} {installed[name]}" for name in untested)
    return (
        f"Expected {expected}, received {received}. mirrorflow relies on private hooks, and is "
        "untested there. Install a release in that range, or upgrade mirrorflow."
    )


def _is_tested(name: str, version: str) -> bool:
    oldest, newest = TESTED[name]
    return oldest <= tuple(map(int, re.findall(r"\d+", version)[:2])) <= newest
