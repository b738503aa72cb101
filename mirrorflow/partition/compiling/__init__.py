"""Chooses the parts of a schedule that XLA compiles."""
