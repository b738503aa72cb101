import json
import os
from pathlib import Path

import keras
import numpy as np
import pytest

on_the_cluster = pytest.mark.xdist_group("servers")


def pid_of(job, index):
    """On the chief: of a task that the same launcher has started."""
    launcher = os.getppid()
    for pid in Path(f"/proc/{launcher}/task/{launcher}/children").read_text().split():
        task = json.dumps({"type": job, "index": index}).encode()
        if task in Path(f"/proc/{pid}/environ").read_bytes():
            return int(pid)
    return None


def embedding_network():
    layers = keras.layers.Embedding(20, 4), keras.layers.Flatten(), keras.layers.Dense(2)
    return keras.Sequential([keras.Input((3,), dtype="int32"), *layers])


def lookups(rows):
    ids = np.random.default_rng(0).integers(0, 20, (rows, 3))
    return ids, np.sin(ids[:, :2]).astype("float32")
