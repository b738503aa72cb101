"""Reduce, gather and broadcast between devices."""
