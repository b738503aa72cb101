"""Strategies, their scopes, and the runner that calls a function on each replica."""
