"""Contexts, values, devices, options, and the Protocols that lower layers see of higher ones."""
