"""Values with one component per replica."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from mirrorflow._tf.autograph import unconverted
from mirrorflow._tf.values import CompositeSpec, MirroredBase, PerReplicaBase
from mirrorflow.core import context, devices


@unconverted
class PerReplica(PerReplicaBase):
    """A different value on each replica. `Strategy.run` hands each replica its own."""

    def _spec(self) -> "PerReplicaSpec":
        return PerReplicaSpec(*map(tf.type_spec_from_value, self.values))

    def __tf_tensor__(self, dtype: Any = None, name: str | None = None) -> tf.Tensor:
        component = context.frame().component
        if component is None:
            raise ValueError(
                f"Expected one tensor, received a PerReplica of {len(self.values)} values in "
                f"{context.describe()}. Pass it to `strategy.run`, or combine it with "
                "`strategy.reduce`, `strategy.gather` or `strategy.experimental_local_results`."
            )
        return tf.convert_to_tensor(self.values[component], dtype=dtype, name=name)

    def __repr__(self) -> str:
        return f"PerReplica({', '.join(map(repr, self.values))})"


class PerReplicaSpec(CompositeSpec):
    """The type of a `PerReplica`, as used in an `input_signature`."""

    value_type = PerReplica

    def __init__(self, *value_specs: tf.TypeSpec) -> None:
        self._value_specs = value_specs

    def arguments(self) -> tuple[tf.TypeSpec, ...]:
        return self._value_specs

    def part_specs(self) -> tuple[tf.TypeSpec, ...]:
        return self._value_specs

    def most_specific_common_supertype(self, others: Sequence[Any]) -> Any:
        """Relaxes all replicas alike.

        Static and dynamic shapes trace to different ops. A tape may then watch a collective on
        one replica only, and its gradient would find no partner.
        """
        merged = super().most_specific_common_supertype(others)
        if merged is None or merged == self:
            return merged
        first, *rest = merged.part_specs()
        widest = first.most_specific_common_supertype(rest)
        return merged if widest is None else PerReplicaSpec(*[widest] * (1 + len(rest)))

    def take_apart(self, value: PerReplica) -> tuple[Any, ...]:
        return value.values

    def put_together(self, parts: Sequence[Any]) -> PerReplica:
        return PerReplica(parts)


@unconverted
class Mirrored(MirroredBase):
    """The same value on several devices. It can be used wherever that value can."""

    def local(self) -> Any:
        """The copy on the current device, or else the first."""
        here = devices.current()
        on_device = (v for v in self.values if devices.canonical(devices.of(v)) == here)
        return next(on_device, self.values[0])

    def __tf_tensor__(self, dtype: Any = None, name: str | None = None) -> tf.Tensor:
        return tf.convert_to_tensor(self.local(), dtype=dtype, name=name)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.local(), name)

    def __repr__(self) -> str:
        return f"Mirrored({', '.join(map(repr, self.values))})"
