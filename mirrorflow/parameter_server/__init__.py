"""Asynchronous training, with the variables on servers and the steps on workers."""
