"""Helpers for users' own tests."""

from mirrorflow.testing.devices import logical_cpus

__all__ = ["logical_cpus"]
