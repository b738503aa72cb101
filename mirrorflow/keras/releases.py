"""All that differs between the releases of Keras that we support, as far as it concerns us.

The rest of the adapter is written for the newest. Nothing here compares version numbers, and
nothing imports Keras.
"""

import random
import weakref
from collections.abc import Iterator
from typing import Any

#: 3.16 moved a backend's modules into `ops`, and renamed these classes, here with their old names.
_FORMER_CLASSES = {"Trainer": "TensorFlowTrainer", "BaseTrainer": "Trainer"}
#: The public classes that not every release has, with the first that does.
_LATER_CLASSES = {"OrbaxCheckpoint": "3.13", "MultiOptimizer": "3.15"}


def places(module: str, path: str) -> Iterator[tuple[str, str]]:
    """Where a private name may be, given its place in the newest release."""
    yield module, path
    first, dot, rest = path.partition(".")
    yield module.replace(".ops.", "."), _FORMER_CLASSES.get(first, first) + dot + rest


def if_present(namespace: Any, name: str) -> tuple[type, ...]:
    """One of the later classes, or none."""
    assert name in _LATER_CLASSES
    return (getattr(namespace, name),) if hasattr(namespace, name) else ()


def renormalizes(batch_normalization: Any) -> bool:
    """The option came in 3.14."""
    return bool(getattr(batch_normalization, "renorm", False))


def fan_axes(initializer: Any) -> tuple[Any, ...]:
    """What `compute_fans` takes after the shape, which before 3.15 is nothing."""
    has_axes = hasattr(initializer, "input_axes")
    return (initializer.input_axes, initializer.output_axes) if has_axes else ()


def way_to_shuffle(array_adapter: Any) -> int:
    """Checkpoints hold it. 3.16 shuffles by a seed of its own, and earlier ones by TensorFlow's."""
    return 0 if hasattr(array_adapter, "_tf_shuffle") else 1


def make_resumable(adapter: Any) -> None:
    """Has a `PyDataset`'s adapter count its epochs in `_epoch`, and shuffle repeatably, as in 3.16.

    With `workers`, earlier ones draw an order from Python's global generator on another thread,
    at a moment that a resumed run cannot repeat. The same order is now drawn before that thread
    starts. Call it when `fit` has reset its input, which counts as an epoch.
    """
    if hasattr(adapter, "_epoch"):
        return
    adapter._epoch, kind = 1, type(adapter)
    weak: Any = weakref.proxy(adapter)
    dataset, enqueuer = adapter.py_dataset, adapter.enqueuer

    def on_epoch_begin() -> None:
        """Its threads must not read before the dataset has begun the epoch."""
        own, weak.enqueuer = weak.enqueuer, None
        try:
            kind.on_epoch_begin(weak)
        finally:
            weak.enqueuer = own
        if own is not None:
            own.start()

    def on_epoch_end() -> None:
        kind.on_epoch_end(weak)
        weak._epoch += 1

    def start_enqueuer() -> None:
        own = weak.enqueuer
        if not own.is_running():
            own.py_dataset = _Shuffled(dataset)
        type(own).start(own)

    adapter.on_epoch_begin, adapter.on_epoch_end = on_epoch_begin, on_epoch_end
    if enqueuer is not None and enqueuer.shuffle and dataset.num_batches is not None:
        enqueuer.shuffle, enqueuer.start = False, start_enqueuer


class _Shuffled:
    """A `PyDataset` for its threads or processes, with the batches in one epoch's order."""

    def __init__(self, dataset: Any) -> None:
        self._dataset, self.num_batches = dataset, dataset.num_batches
        self._order = [*range(self.num_batches)]
        random.shuffle(self._order)

    def __getitem__(self, index: int) -> Any:
        return self._dataset[self._order[index]]
