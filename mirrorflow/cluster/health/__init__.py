"""Finds out which worker has failed or is late. Nothing here imports TensorFlow."""
