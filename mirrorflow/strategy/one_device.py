"""Everything on one named device."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from mirrorflow._tf.autograph import unconverted
from mirrorflow.collectives.cross_device_ops import ReductionToOneDevice
from mirrorflow.core import devices
from mirrorflow.core.options import ValueContext
from mirrorflow.strategy.base import Strategy
from mirrorflow.strategy.extended import StrategyExtended
from mirrorflow.strategy.member import Team


@unconverted
class OneDeviceStrategy(Strategy):
    """Runs one replica on `device`, with plain variables placed there."""

    def __init__(self, device: Any) -> None:
        name = devices.resolve_one(device, "device")
        team = Team((name,), ReductionToOneDevice(), shares_variables=False)
        super().__init__(_Extended(self, team))

    def experimental_distribute_values_from_function(
        self, value_fn: Callable[[ValueContext], Any]
    ) -> Any:
        return value_fn(ValueContext())


@unconverted
class _Extended(StrategyExtended):
    def _create_variable(self, next_creator: Callable[..., tf.Variable], **arguments: Any) -> Any:
        with tf.device(self.worker_devices[0]):
            return next_creator(
                **{**arguments, "use_resource": True, "distribute_strategy": self._strategy}
            )
