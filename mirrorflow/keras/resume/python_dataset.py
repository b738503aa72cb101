"""A `PyDataset` as it stands between two epochs."""

import contextlib
from typing import Any

import keras
import tensorflow as tf

from mirrorflow.data.resuming.python_state import PythonState
from mirrorflow.data.samples import Sample, sample_of, samples_agree
from mirrorflow.keras import releases

#: Augmentation may leave a batch as it is now and then.
_READS = 20


class PythonDataset:
    def __init__(self, adapter: Any) -> None:
        releases.make_resumable(adapter)
        self.adapter, self._dataset = adapter, adapter.py_dataset
        self._state = PythonState(self._dataset, owns_values=True)

    def state(self) -> dict[str, Any]:
        return self._state.state()

    def restore(self, epochs: int, state: dict[str, Any] | None) -> None:
        """The calls of `epochs` epochs are made first, for any state that is hidden from us."""
        while self.adapter._epoch < epochs:
            self._dataset.on_epoch_begin()
            self._dataset.on_epoch_end()
            self.adapter._epoch += 1
        if state is not None:
            self._state.restore(state)

    def is_same_batch(self, earlier: Sample, now: Sample) -> bool:
        """Only the tensors that change from one read to the next may differ."""
        differing = {
            i for i, pair in enumerate(zip(earlier, now, strict=False)) if len({*pair}) > 1
        }
        first = self._sample() if differing else []
        for _ in range(_READS):
            differing -= {
                i for i, one in enumerate(self._sample() if differing else []) if one != first[i]
            }
        return not differing and (samples_agree(earlier, now) or not self._state.has_hidden_rows())

    def _sample(self) -> Sample:
        def hashed(leaf: Any) -> int | None:
            with contextlib.suppress(TypeError, ValueError):  # It is sparse or ragged.
                return sample_of([tf.convert_to_tensor(leaf)])[0]
            return None

        return [hashed(leaf) for leaf in keras.tree.flatten(self._dataset[0]) if leaf is not None]
