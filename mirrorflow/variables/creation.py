"""Makes a distributed variable's components from the arguments of one `tf.Variable` call."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from mirrorflow._tf import graphs
from mirrorflow._tf.variables import mark_restored, unwrap_restored
from mirrorflow.core.options import parse_enum
from mirrorflow.variables.policies import CentralPolicy, OnReadPolicy, OnWritePolicy, Policy
from mirrorflow.variables.variable import DistributedVariable
from mirrorflow.variables.writes import Aggregation, split_sum

Creator = Callable[..., tf.Variable]
Synchronization: Any = tf.VariableSynchronization


def create(
    next_creator: Creator,
    arguments: dict[str, Any],
    strategy: Any,
    replica_devices: Sequence[str],
    central_device: str | None = None,
) -> DistributedVariable:
    """Puts a copy on each replica's device, or a single one on `central_device`.

    Sync-on-read variables always get a copy per replica.
    """
    synchronization, aggregation = _modes(arguments)
    initial_value, restore_id = unwrap_restored(arguments.get("initial_value"))
    policy: Policy = OnWritePolicy()
    devices = tuple(replica_devices)
    shares = False
    if synchronization == Synchronization.ON_READ:
        policy = OnReadPolicy()
        # A restored or centrally stored value is that of the whole, not of each copy.
        is_total = restore_id is not None or central_device is not None
        shares = is_total and aggregation == Aggregation.SUM
    elif central_device is not None:
        policy, devices = CentralPolicy(), (central_device,)

    settings = {**arguments, "synchronization": synchronization, "aggregation": aggregation}
    settings.update(use_resource=True, distribute_strategy=strategy, collections=[])
    settings.pop("caching_device", None)
    starts = _start_values(initial_value, arguments.get("dtype"), len(devices), shares=shares)
    components: list[tf.Variable] = []
    with graphs.unrecorded():
        for index, (device, start) in enumerate(zip(devices, starts, strict=True)):
            if index:
                settings["name"] = f"{components[0].name.rpartition(':')[0]}/replica_{index}/"
            with tf.device(device):
                components.append(next_creator(**{**settings, "initial_value": start}))
    if aggregation == Aggregation.MEAN and components[0].dtype.is_integer:
        raise ValueError(
            f"Expected a floating-point dtype for variable {components[0].name!r}, which has "
            f"aggregation MEAN, received {components[0].dtype.name}. Use SUM, "
            "ONLY_FIRST_REPLICA or a floating-point dtype."
        )
    variable = DistributedVariable(strategy, components, devices, policy, aggregation)
    if restore_id is not None:
        mark_restored(variable, restore_id)
    if graphs.uses_sessions():
        _register(variable, arguments.get("collections"))
    return variable


def _modes(arguments: dict[str, Any]) -> tuple[Any, Any]:
    def mode(kind: Any, argument: str, default: Any) -> Any:
        given = arguments.get(argument) or default
        # Graph-mode code brings a twin of each enum, with the same member names.
        return parse_enum(kind, getattr(given, "name", given), argument)

    synchronization = mode(Synchronization, "synchronization", Synchronization.AUTO)
    if synchronization == Synchronization.NONE:
        raise ValueError(
            f"Expected synchronization AUTO, ON_WRITE or ON_READ for variable "
            f"{arguments.get('name')!r}, received NONE. For a copy of its own on each replica, "
            "use ON_READ."
        )
    if synchronization == Synchronization.AUTO:
        synchronization = Synchronization.ON_WRITE
    return synchronization, mode(Aggregation, "aggregation", Aggregation.NONE)


def _start_values(initial_value: Any, dtype: Any, count: int, *, shares: bool) -> list[Any]:
    """One initial value per component. An initializer runs once, so random copies are equal."""
    if initial_value is None:
        return [None] * count

    @functools.cache
    def evaluate() -> list[tf.Tensor]:
        value = initial_value() if callable(initial_value) else initial_value
        value = tf.convert_to_tensor(unwrap_restored(value)[0], dtype)
        return split_sum(value, count) if shares else [value] * count

    return [lambda index=index: evaluate()[index] for index in range(count)]


def _register(variable: DistributedVariable, collections: Sequence[str] | None) -> None:
    """Lists the variable, in place of its components, in the graph's collections."""
    keys = tf.compat.v1.GraphKeys
    names = [keys.GLOBAL_VARIABLES] if collections is None else list(collections)
    if variable.trainable:
        names.append(keys.TRAINABLE_VARIABLES)
    # `tf.Variable` lists itself in these two even when it is asked for no collection.
    components = {id(component) for component in variable.values}
    for key in (keys.GLOBAL_VARIABLES, keys.TRAINABLE_VARIABLES):
        listed = variable.graph.get_collection_ref(key)
        listed[:] = [other for other in listed if id(other) not in components]
    variable.graph.add_to_collections(names, variable)
