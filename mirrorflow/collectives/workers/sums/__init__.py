"""Sums between workers in host memory: how arrays are packed, and how gradients overlap."""
