"""Option and context records, with the names and fields of `tf.distribute`'s."""

import dataclasses
import enum
import numbers
from typing import Any, TypeVar

import tensorflow as tf

from mirrorflow._tf.autograph import unconverted

ReduceOp: Any = tf.distribute.ReduceOp
InputReplicationMode: Any = tf.distribute.InputReplicationMode
CommunicationImplementation: Any = tf.distribute.experimental.CommunicationImplementation

E = TypeVar("E", bound=enum.Enum)


def parse_enum(kind: type[E], value: Any, argument: str) -> E:
    """Accepts a member of `kind`, or its name in any case."""
    if isinstance(value, kind):
        return value
    if isinstance(value, str) and value.strip().upper() in kind.__members__:
        return kind[value.strip().upper()]
    raise ValueError(
        f"Expected one of {', '.join(kind.__members__)} for `{argument}`, received {value!r}. "
        f"Pass one of these names, or a member of {kind.__name__}."
    )


def parse_reduce_op(value: Any) -> Any:
    return parse_enum(ReduceOp, value, "reduce_op")


def require_count(value: Any, argument: str, *, minimum: int = 0) -> int:
    """Returns `value` as an int, if it is a whole number of at least `minimum`."""
    if isinstance(value, float) and value.is_integer():  # Such as 1e6.
        value = int(value)
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < minimum:
        raise ValueError(
            f"Expected a whole number of at least {minimum} for `{argument}`, received {value!r}."
        )
    return int(value)


@dataclasses.dataclass(frozen=True)
class RunOptions:
    """Accepted by `Strategy.run`. All three fields concern TPUs and have no effect elsewhere."""

    experimental_enable_dynamic_batch_size: bool = True
    experimental_bucketizing_dynamic_shape: bool = False
    experimental_xla_options: Any = None


@dataclasses.dataclass(frozen=True)
class InputOptions:
    """How a distributed dataset reaches the replicas.

    Attributes:
      experimental_fetch_to_device: False leaves batches on the host.
      experimental_replication_mode: PER_REPLICA calls a dataset function once per replica.
      experimental_place_dataset_on_device: with PER_REPLICA, builds each on its replica's device.
      experimental_per_replica_buffer_size: batches prefetched per replica; 0 turns prefetch off.
    """

    experimental_fetch_to_device: bool | None = None
    experimental_replication_mode: Any = InputReplicationMode.PER_WORKER
    experimental_place_dataset_on_device: bool = False
    experimental_per_replica_buffer_size: int = 1

    def __post_init__(self) -> None:
        if self.experimental_fetch_to_device is None:
            object.__setattr__(self, "experimental_fetch_to_device", True)
        field = "experimental_replication_mode"
        mode = parse_enum(InputReplicationMode, self.experimental_replication_mode, field)
        object.__setattr__(self, field, mode)
        require_count(
            self.experimental_per_replica_buffer_size, "experimental_per_replica_buffer_size"
        )


@dataclasses.dataclass(frozen=True)
class CommunicationOptions:
    """Hints for a reduction.

    Attributes:
      bytes_per_pack: how many bytes to fuse into one transfer; 0 leaves it to the algorithm.
      timeout_seconds: how long to wait for other workers; None or 0 sets no limit.
      implementation: the transport between workers. It is read when the strategy is made.
    """

    bytes_per_pack: int = 0
    timeout_seconds: float | None = None
    implementation: Any = CommunicationImplementation.AUTO

    def __post_init__(self) -> None:
        require_count(self.bytes_per_pack, "bytes_per_pack")
        timeout = self.timeout_seconds
        if timeout is not None and not (isinstance(timeout, numbers.Real) and timeout >= 0):
            raise ValueError(
                f"Expected a number of at least 0 for `timeout_seconds`, received {timeout!r}. "
                "Pass None to wait without limit."
            )
        chosen = parse_enum(CommunicationImplementation, self.implementation, "implementation")
        object.__setattr__(self, "implementation", chosen)


@unconverted
@dataclasses.dataclass(frozen=True)
class InputContext:
    """Tells a dataset function which part of the input it is to produce."""

    num_input_pipelines: int = 1
    input_pipeline_id: int = 0
    num_replicas_in_sync: int = 1

    def get_per_replica_batch_size(self, global_batch_size: int) -> int:
        """Returns each replica's share of a global batch, which must divide evenly."""
        size, left_over = divmod(global_batch_size, self.num_replicas_in_sync)
        if left_over:
            raise ValueError(
                f"Expected a `global_batch_size` divisible by the {self.num_replicas_in_sync} "
                f"replicas, received {global_batch_size}. Choose a multiple, or use "
                "`experimental_distribute_dataset`, which splits batches of any size."
            )
        return size


@dataclasses.dataclass(frozen=True)
class ValueContext:
    """Tells a value function which replica it is producing a value for."""

    replica_id_in_sync_group: int = 0
    num_replicas_in_sync: int = 1
