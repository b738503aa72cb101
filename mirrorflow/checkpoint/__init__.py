"""Saves a training run as it goes, and carries on from there after a restart."""

from mirrorflow.checkpoint.loop import Resume

__all__ = ["Resume"]
