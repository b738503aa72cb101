"""Base classes that make our values composite tensors and graph elements."""

import abc
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.types import distribute as markers

CompositeTensor: Any = tf.__internal__.CompositeTensor


class Composite(CompositeTensor):
    """A value that `tf.function` and `tf.nest` can take apart and put together again."""

    @abc.abstractmethod
    def _spec(self) -> "CompositeSpec": ...

    @property
    def _type_spec(self) -> "CompositeSpec":
        return self._spec()


class CompositeSpec(tf.TypeSpec):
    @abc.abstractmethod
    def arguments(self) -> tuple[Any, ...]:
        """The constructor's arguments."""

    @abc.abstractmethod
    def part_specs(self) -> Any: ...

    @abc.abstractmethod
    def take_apart(self, value: Any) -> Any: ...

    @abc.abstractmethod
    def put_together(self, parts: Any) -> Any: ...

    def _serialize(self) -> tuple[Any, ...]:
        return self.arguments()

    @property
    def _component_specs(self) -> Any:
        return self.part_specs()

    def _to_components(self, value: Any) -> Any:
        return self.take_apart(value)

    def _from_components(self, components: Any) -> Any:
        return self.put_together(components)


class ValuesBase(tf.distribute.DistributedValues):
    """A value with a part for each replica. Valid in cross-replica context; `run` unpacks it."""

    def __init__(self, values: Sequence[Any]) -> None:
        self._values = tuple(values)

    @property
    def values(self) -> tuple[Any, ...]:
        """One component per device."""
        return self._values


class PerReplicaBase(ValuesBase, Composite, markers.PerReplica):
    pass


class MirroredBase(ValuesBase, markers.Mirrored, tf.__internal__.types.Tensor):
    """Acts as `local()` in arithmetic, `Session.run` and `tf.control_dependencies`."""

    __array_priority__ = 100

    def local(self) -> Any:
        raise NotImplementedError

    def _as_graph_element(self) -> Any:
        local = self.local()
        return local._as_graph_element() if isinstance(local, tf.Variable) else local


def _delegate(operator: str) -> Callable[..., Any]:
    def method(self: MirroredBase, *args: Any) -> Any:
        return getattr(tf.convert_to_tensor(self.local()), operator)(*args)

    return method


for _operator in tf.Tensor.OVERLOADABLE_OPERATORS - {"__eq__", "__ne__"}:
    setattr(MirroredBase, _operator, _delegate(_operator))
for _operator in ("__array__", "__bool__", "__float__", "__int__", "__iter__"):
    setattr(MirroredBase, _operator, _delegate(_operator))
