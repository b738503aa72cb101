"""Helpers for users' own tests."""

from mirrorflow.testing.devices import logical_cpus
from mirrorflow.testing.in_sync import assert_in_sync
from mirrorflow.testing.single_device import assert_matches_single_device

__all__ = ["assert_in_sync", "assert_matches_single_device", "logical_cpus"]
