"""Runs before any test or example touches TensorFlow."""

import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ["KERAS_BACKEND"] = "tensorflow"

import mirrorflow

mirrorflow.testing.logical_cpus(4)
