"""Tells the launcher under which conditions the script makes its imports."""

import contextlib
import itertools
import json
import os
import sys
from typing import Any

from mirrorflow.launch.spares.conditions import FRAMEWORKS, Baseline, Conditions


class Reporter:
    """Sends notices, unless the script has closed the socket."""

    def __init__(self, slot: int) -> None:
        self._slot, self._pid = slot, os.getpid()
        self._descriptor = int(os.environ["MIRRORFLOW_LAUNCHER_FD"])
        self._socket = os.fstat(self._descriptor)

    @property
    def is_worker(self) -> bool:
        return os.getpid() == self._pid

    def tell(self, **notice: Any) -> None:
        rest = json.dumps({"slot": self._slot, **notice}).encode() + b"\n"
        with contextlib.suppress(OSError):
            if os.path.samestat(self._socket, os.fstat(self._descriptor)):
                while rest:
                    rest = rest[os.write(self._descriptor, rest) :]


class Recorder:
    """A finder that finds nothing."""

    def __init__(self, slot: int, baseline: Baseline) -> None:
        self._reporter, self._baseline = Reporter(slot), baseline
        self._conditions: dict[str, Conditions] = {}
        self._awaits_framework = self._awaits_mirrorflow = True

    def skip_framework(self) -> None:
        self._awaits_framework = False

    def find_spec(self, name: str, *_: object) -> None:
        package, is_submodule, _rest = name.partition(".")
        if not self._awaits_framework:
            is_first_use = self._awaits_mirrorflow and name.startswith("mirrorflow._tf.")
            if is_first_use and self._reporter.is_worker:
                self._awaits_mirrorflow = False
                self._reporter.tell(uses_mirrorflow=self._baseline.now())
        elif not is_submodule:
            if name != "mirrorflow" and name not in sys.stdlib_module_names:
                self._conditions[name] = self._baseline.now()
        # A search for the package itself may only ask whether it is installed.
        elif package in FRAMEWORKS and package in self._conditions:
            self._awaits_framework = False
            loaded = {key: one for key, one in self._conditions.items() if key in sys.modules}
            # A forked child may have conditions of its own, and cannot start over.
            if self._reporter.is_worker and not _has_hidden_variables():
                self._reporter.tell(imports=[package, loaded, _finished_modules_of_ours()])
            else:
                self._reporter.tell(needs_cold=True)


def _has_hidden_variables() -> bool:
    """Whether C code sees variables that `os.environ` does not show, as after `os.putenv`."""
    import ctypes  # Not before the script has set its path.

    table = ctypes.POINTER(ctypes.c_char_p).in_dll(ctypes.CDLL(None), "environ")
    entries = itertools.takewhile(bool, (table[index] for index in itertools.count()))
    seen = dict(entry.partition(b"=")[::2] for entry in entries)
    differences = {name for name, _ in seen.items() ^ os.environb.items()}
    return bool(differences - {b"LINES", b"COLUMNS"})  # `readline` sets these.


def _finished_modules_of_ours() -> list[str]:
    ours = [name for name in list(sys.modules) if name.startswith("mirrorflow.")]
    specs = {name: getattr(sys.modules.get(name), "__spec__", None) for name in ours}
    return [name for name, spec in specs.items() if not getattr(spec, "_initializing", False)]
