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


class RunOptions(tf.distribute.RunOptions):
    """Its fields concern TPUs, so `Strategy.run` takes only their defaults. Valid anywhere."""


def require_default_run_options(options: Any) -> None:
    if options is not None and not (
        isinstance(options, tf.distribute.RunOptions) and options == RunOptions()
    ):
        raise ValueError(
            f"Expected no `options` for `run`, or the default `RunOptions`, received "
            f"{options!r:.200}. Its fields concern TPUs: leave them out."
        )


class InputOptions(tf.distribute.InputOptions):
    """How a distributed dataset reaches the replicas. Valid anywhere.

    Attributes:
      experimental_fetch_to_device: False leaves batches on the host.
      experimental_replication_mode: PER_REPLICA calls a dataset function once per replica.
      experimental_place_dataset_on_device: with PER_REPLICA, builds each on its replica's device.
      experimental_per_replica_buffer_size: batches prefetched per replica; 0 turns prefetch off.
    """

    def __new__(
        cls,
        experimental_fetch_to_device: bool | None = None,
        experimental_replication_mode: Any = InputReplicationMode.PER_WORKER,
        experimental_place_dataset_on_device: bool = False,
        experimental_per_replica_buffer_size: int = 1,
    ) -> "InputOptions":
        options: InputOptions = super().__new__(
            cls,
            experimental_fetch_to_device,
            parse_enum(
                InputReplicationMode, experimental_replication_mode, "experimental_replication_mode"
            ),
            experimental_place_dataset_on_device,
            require_count(
                experimental_per_replica_buffer_size, "experimental_per_replica_buffer_size"
            ),
        )
        return options


def parse_input_options(given: Any) -> InputOptions:
    if not isinstance(given, tf.distribute.InputOptions | None):
        raise TypeError(
            f"Expected `InputOptions` as `options`, received {type(given).__name__}. Give "
            "`tf.data.Options` to the dataset, with `dataset.with_options`."
        )
    options = InputOptions(*given or ())
    per_replica = options.experimental_replication_mode == InputReplicationMode.PER_REPLICA
    if options.experimental_place_dataset_on_device and not per_replica:
        raise ValueError(
            "Expected InputReplicationMode.PER_REPLICA with "
            "`experimental_place_dataset_on_device`, received PER_WORKER. Change one of the two."
        )
    return options


@dataclasses.dataclass(frozen=True)
class CommunicationOptions:
    """Settings of a collective, or of all that a strategy makes. Valid anywhere.

    Attributes:
      bytes_per_pack: how many bytes to fuse into one transfer; 0 leaves it to the algorithm.
      timeout_seconds: how long to wait for other workers; None or 0 means MIRRORFLOW_TIMEOUT.
      implementation: the transport between workers. A call cannot change its strategy's.
    """

    bytes_per_pack: int = 0
    timeout_seconds: float | None = None
    implementation: Any = CommunicationImplementation.AUTO

    def __post_init__(self) -> None:
        size = require_count(self.bytes_per_pack, "bytes_per_pack")
        object.__setattr__(self, "bytes_per_pack", size)
        timeout = self.timeout_seconds
        if timeout is not None and not (isinstance(timeout, numbers.Real) and timeout >= 0):
            raise ValueError(
                f"Expected a number of at least 0 for `timeout_seconds`, received {timeout!r}. "
                "Pass None to use MIRRORFLOW_TIMEOUT."
            )
        chosen = parse_enum(CommunicationImplementation, self.implementation, "implementation")
        object.__setattr__(self, "implementation", chosen)


class CollectiveHints(CommunicationOptions):
    """The older spelling of `CommunicationOptions`. Valid anywhere."""

    def __init__(self, bytes_per_pack: int = 0, timeout_seconds: float | None = None) -> None:
        super().__init__(bytes_per_pack, timeout_seconds)


def parse_communication_options(given: Any, argument: str = "options") -> CommunicationOptions:
    if given is None or isinstance(given, CommunicationOptions):
        return given or _DEFAULT_COMMUNICATION
    try:  # `tf.distribute`'s own class has the same fields.
        fields = given.bytes_per_pack, given.timeout_seconds, given.implementation
    except AttributeError:
        raise TypeError(
            f"Expected `CommunicationOptions` as `{argument}`, received {given!r:.80}. Pass "
            "`mirrorflow.experimental.CommunicationOptions(...)`."
        ) from None
    return CommunicationOptions(*fields)


_DEFAULT_COMMUNICATION = CommunicationOptions()


@unconverted
@dataclasses.dataclass(frozen=True)
class InputContext:
    """Tells a dataset function which part of the input it is to produce. Valid anywhere."""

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
    """Tells a value function which replica it is producing a value for. Valid anywhere."""

    replica_id_in_sync_group: int = 0
    num_replicas_in_sync: int = 1
