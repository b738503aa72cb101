"""Runs a function on workers of this machine, for `spawn` and `testing.run_on_workers`."""
