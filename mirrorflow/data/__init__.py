"""Distributed datasets, and the multi-device iterator that carries their batches."""

from mirrorflow.data.multi_device_iterator import MultiDeviceIterator

__all__ = ["MultiDeviceIterator"]
