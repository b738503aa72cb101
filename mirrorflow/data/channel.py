"""The receiving end of an input pipeline on one device."""

from typing import Any

import tensorflow as tf

from mirrorflow._tf.data import Layout, optional_from


class Channel:
    """An iterator resource. Its ops run on the device that holds it."""

    def __init__(self, resource: tf.Tensor, layout: Layout, device: str | None = None) -> None:
        self._device = device or resource.device or None
        self.resource = resource
        self.layout = layout

    def get_next(self) -> Any:
        with tf.device(self._device):
            tensors = tf.raw_ops.IteratorGetNext(iterator=self.resource, **self.layout.attributes)
            return self.layout.element(tensors)

    def get_next_as_optional(self) -> tf.experimental.Optional:
        with tf.device(self._device):
            variant = tf.raw_ops.IteratorGetNextAsOptional(
                iterator=self.resource, **self.layout.attributes
            )
        return optional_from(variant, self.layout.spec)
