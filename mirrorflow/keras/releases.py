"""All that differs between the releases of Keras that we support, as far as it concerns us.

The rest of the adapter is written for the newest. Nothing here compares version numbers, and
nothing imports Keras.
"""

import random
import weakref
from collections.abc import Iterator
from typing import Any

#: The modules and classes that 3.16 renamed, with their earlier names.
_FORMER_MODULES = {
    "backend.tensorflow.ops.core": "backend.tensorflow.core",
    "backend.tensorflow.ops.numpy": "backend.tensorflow.numpy",
}
_FORMER_CLASSES = {"Trainer": "TensorFlowTrainer", "BaseTrainer": "Trainer"}
#: The public classes that not every release has, with the first that does.
_LATER_CLASSES = {"OrbaxCheckpoint": "3.13", "MultiOptimizer": "3.15"}


def places(module: str, path: str) -> Iterator[tuple[str, str]]:
    """Where a private name may be, given its place in the newest release."""
    yield module, path
    first, dot, rest = path.partition(".")
    yield _FORMER_MODULES.get(module, module), _FORMER_CLASSES.get(first, first) + dot + rest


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


def number_epochs(adapter: Any) -> None:
    """Has a `PyDataset`'s adapter count its epochs in `_epoch`, and shuffle by that, as in 3.16.

    Earlier ones shuffle with Python's global generator on a thread of their own, in an order that
    a resumed run cannot repeat. Call it when `fit` has reset its input, which counts as an epoch.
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

    def batches() -> Iterator[Any]:
        for index in _order(dataset, weak._epoch):
            yield weak._standardize_batch(dataset[index])

    def start_enqueuer() -> None:
        own = weak.enqueuer
        if not own.is_running():
            own.py_dataset = _Reordered(dataset, weak._epoch)
        type(own).start(own)

    adapter.on_epoch_begin, adapter.on_epoch_end = on_epoch_begin, on_epoch_end
    if adapter.shuffle and dataset.num_batches is not None:
        adapter._finite_generator = batches
        if enqueuer is not None:
            enqueuer.shuffle, enqueuer.start = False, start_enqueuer


def _order(dataset: Any, epoch: int) -> list[int]:
    order = [*range(dataset.num_batches)]
    random.Random(epoch).shuffle(order)
    return order


class _Reordered:
    """A `PyDataset` for its threads or processes, with the batches in one epoch's order."""

    def __init__(self, dataset: Any, epoch: int) -> None:
        self._dataset, self._order = dataset, _order(dataset, epoch)
        self.num_batches = len(self._order)

    def __getitem__(self, index: int) -> Any:
        return self._dataset[self._order[index]]
