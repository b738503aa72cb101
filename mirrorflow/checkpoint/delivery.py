"""Gives every worker the chief's checkpoint, so that they need no shared disk."""

import atexit
import hashlib
import os
import shutil
import tempfile
from typing import Any

import numpy as np
import tensorflow as tf

from mirrorflow._tf import graphs
from mirrorflow.checkpoint.store import FAILURES
from mirrorflow.core.protocols import Workers

_PURPOSE = "the restore of a checkpoint"
_CHUNK_BYTES = 32 << 20


def readable_everywhere(prefix: str, workers: Workers | None) -> str:
    """Takes the chief's prefix on all workers, and returns one with the same content here."""
    if workers is None:
        return prefix
    listings = workers.share(_PURPOSE, _listing(prefix))
    if all(listing == listings[0] for listing in listings):
        return prefix
    own = prefix
    if listings[workers.rank] != listings[0]:
        folder = tempfile.mkdtemp(prefix="mirrorflow-")
        # Variables that are made later are restored then.
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
        own = os.path.join(folder, "tensors")
    for suffix, size in listings[0]["sizes"].items():
        _send(prefix + suffix, size, workers, None if own == prefix else own + suffix)
    return own


def _listing(prefix: str) -> dict[str, Any] | None:
    """The index holds a checksum of each tensor, so it stands for all files."""
    folder, stem = os.path.split(prefix)
    try:
        with tf.io.gfile.GFile(f"{prefix}.index", "rb") as file:
            index = hashlib.sha256(file.read()).hexdigest()
        names = tf.io.gfile.listdir(folder or ".")
        data = [name.removeprefix(stem) for name in names if name.startswith(f"{stem}.data-")]
        sizes = {one: tf.io.gfile.stat(prefix + one).length for one in [".index", *sorted(data)]}
    except FAILURES:
        return None
    return {"index": index, "sizes": sizes}


def _send(source: str, size: int, workers: Workers, destination: str | None) -> None:
    with open(destination or os.devnull, "wb") as copy:
        for start in range(0, size, _CHUNK_BYTES):
            chunk = np.zeros(min(size - start, _CHUNK_BYTES), np.uint8)
            if workers.rank == 0:
                with tf.io.gfile.GFile(source, "rb") as file:
                    file.seek(start)
                    chunk = np.frombuffer(file.read(len(chunk)), np.uint8)
            copy.write(graphs.array_of(workers.broadcast(_PURPOSE, [tf.constant(chunk)])[0]))
