"""Distributed variables, and the policies that decide what reading and writing them means."""
