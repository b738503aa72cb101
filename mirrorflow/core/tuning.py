"""The speed settings, which a strategy reads from the environment when it is made."""

import dataclasses
from collections.abc import Mapping
from typing import Any, TypeVar

from mirrorflow.core import settings

T = TypeVar("T")

_OFF = ("off", "0", "false", "no")
_SWITCH: dict[str, bool | None] = {
    "auto": None,
    **dict.fromkeys(("on", "1", "true", "yes"), True),
    **dict.fromkeys(_OFF, False),
}
_COMPRESSION: dict[str, str | None] = {
    **dict.fromkeys((*_OFF, "none"), None),
    **dict.fromkeys(("bfloat16", "bf16"), "bfloat16"),
    **dict.fromkeys(("float16", "fp16", "f16", "half"), "float16"),
}


@dataclasses.dataclass(frozen=True)
class Tuning:
    """Each field is the variable `MIRRORFLOW_<FIELD>`. A switch is None where we choose."""

    shard_weights: bool = False
    shard_optimizer: bool | None = None
    #: Off also keeps XLA from the other stretches of a long `fit`.
    compile_update: bool | None = None
    #: The dtype in which gradients travel between workers.
    compression: str | None = None

    @classmethod
    def from_environment(cls, shard_weights: Any = None) -> "Tuning":
        """A strategy's argument takes the place of its variable."""
        settings.require_bounded()
        if not (shard_weights is None or isinstance(shard_weights, bool)):
            raise TypeError(
                f"Expected True or False as `shard_weights`, received {shard_weights!r:.40}. "
                "Leave it out to follow MIRRORFLOW_SHARD_WEIGHTS."
            )
        if shard_weights is None:
            shard_weights = _read(_variable("shard_weights"), _SWITCH, "on or off")
        switches = ("shard_optimizer", "compile_update")
        return cls(
            shard_weights=bool(shard_weights),
            **{field: _read(_variable(field), _SWITCH, "auto, on or off") for field in switches},
            compression=_read(_variable("compression"), _COMPRESSION, "off, bfloat16 or float16"),
        )

    def settings(self) -> list[str]:
        """As the user would type them."""
        words = {None: "", True: "on", False: "off"}
        return [f"{_variable(field)}={words.get(v, v)}" for field, v in vars(self).items()]


def _variable(field: str) -> str:
    return f"MIRRORFLOW_{field.upper()}"


def _read(variable: str, meanings: Mapping[str, T], expected: str) -> T | None:
    text = settings.read(variable)
    if text and text.lower() not in meanings:
        raise ValueError(
            f"Expected {expected} in {variable}, received {text!r:.40}. Unset it for the default."
        )
    return meanings.get(text.lower())
