"""Runs the checks in turn, and prints each finding as it comes."""

import argparse
import importlib
import os
import warnings
from collections.abc import Iterator, Sequence

import mirrorflow
from mirrorflow import versions
from mirrorflow.doctor.findings import OK, PROBLEM, Finding
from mirrorflow.errors import CompatibilityWarning


def main(arguments: Sequence[str]) -> int:
    argparse.ArgumentParser(
        prog="mirrorflow doctor",
        description="Checks versions, devices, transports and cluster settings, times a "
        "collective, and compares training on the GPUs with one CPU. In a cluster, run it on "
        "every worker, as you would the training script.",
        epilog="It exits with 1 if it finds a problem.",
    ).parse_args(arguments)
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    warnings.simplefilter("ignore", CompatibilityWarning)  # It becomes a finding.
    problems = 0
    for finding in _findings():
        print(finding, flush=True)
        problems += finding.level == PROBLEM
    print(f"{problems or 'No'} problem{'' if problems == 1 else 's'} found.")
    return 1 if problems else 0


def _findings() -> Iterator[Finding]:
    yield Finding(OK, "mirrorflow", mirrorflow.__version__)
    try:
        installation, job = (
            importlib.import_module(f"mirrorflow.doctor.{name}") for name in ("installation", "job")
        )
    except Exception as error:
        remedy = (
            f"In a new environment, install tensorflow{versions.specifier('TensorFlow')} and "
            f"keras{versions.specifier('Keras')}."
        )
        yield Finding(PROBLEM, "TensorFlow", f"It cannot be used ({error!r:.300}). {remedy}")
        return
    yield from installation.findings()
    yield from job.findings()
