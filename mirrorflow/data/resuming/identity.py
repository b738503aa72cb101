"""What a run knows of its data, by which a later run tells whether it has the same."""

import dataclasses
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from mirrorflow._tf import dataset_parts
from mirrorflow.data import python_sources, summaries
from mirrorflow.data.sharding.plan import Sharding


@dataclasses.dataclass(frozen=True)
class Source:
    """What decides a dataset's examples and batches."""

    contents: summaries.Contents
    #: By name, what Python code holds. Only names that both runs have are compared.
    held: Mapping[str, Any]
    #: Of batches that are cut from one order of examples, which no other size would change.
    batch_size: int | None
    #: Any other numbers that shape the batches.
    other_sizes: Sequence[int | None]
    #: The generators or the `PyDataset` that the dataset reads.
    python: Sequence[Any] = ()
    #: If Keras shuffles the examples, which of its ways it has. A summary without one means 0.
    way_to_shuffle: int | None = None

    @classmethod
    def of(cls, dataset: tf.data.Dataset) -> "Source":
        generators = dataset_parts.generators(dataset)
        held = {n: v for one in generators for n, v in python_sources.data_of(one).items()}
        return cls(
            summaries.contents_of(dataset), held, *dataset_parts.batch_sizes(dataset), generators
        )

    def summary(self) -> dict[str, Any]:
        held = {name: python_sources.contents_of({name: v}) for name, v in self.held.items()}
        return {
            "contents": summaries.summarize(self.contents),
            "held": {name: summaries.summarize(one) for name, one in held.items() if one},
            "way_to_shuffle": self.way_to_shuffle,
        }

    def changing(self) -> set[str]:
        return {name for one in self.python for name in python_sources.changing_in(one)}


def compare(earlier: dict[str, Any], now: dict[str, Any], source: Source) -> summaries.Comparison:
    """Takes two results of `Source.summary`. The order of what Python holds is not compared."""
    if len({earlier.get("way_to_shuffle", 0), source.way_to_shuffle} - {None}) > 1:
        return summaries.Comparison("order, since this Keras release shuffles in another way", [])
    names = earlier["held"].keys() & now["held"].keys()
    names = {n for n in names if summaries.compare(earlier["held"][n], now["held"][n]).different}
    if names and (names := names - source.changing()):
        return summaries.Comparison(min(names), [])
    return summaries.compare(earlier["contents"], now["contents"])


def digest_of_version_1(sharding: Sharding) -> int:
    """All that such a checkpoint holds of the data: its seeds, rows and their order."""

    def digests(array: tf.Tensor) -> tuple[str, int]:
        is_empty = not array.shape.num_elements()
        rows = np.zeros(8, np.uint8) if is_empty else tf.fingerprint(array).numpy()
        total = rows.view(np.uint64).sum()
        return f"{array.dtype.name} {array.shape} {total}", zlib.crc32(rows.data)

    return zlib.crc32(repr([sharding.given_seeds, [*map(digests, sharding.arrays)]]).encode())
