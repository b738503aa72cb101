"""Helpers for users' own tests."""

from mirrorflow.testing.devices import logical_cpus
from mirrorflow.testing.in_sync import assert_in_sync
from mirrorflow.testing.single_device import assert_matches_single_device
from mirrorflow.testing.workers import run_on_workers

__all__ = ["assert_in_sync", "assert_matches_single_device", "logical_cpus", "run_on_workers"]
