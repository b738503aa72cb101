"""The environment variables that say how long to wait."""

import dataclasses
import math
import re

from mirrorflow.core import settings
from mirrorflow.errors import ClusterError

#: Then a worker that holds a step after a fault and is stuck is killed, unless it times out sooner.
LONGEST_HOLD = 600.0
_WARNING_SECONDS = 60.0
_DURATION = re.compile(
    r"(?P<number>(?:\d+(?:\.\d*)?|\.\d+)(?:e[+-]?\d+)?)\s*"
    r"(?:(?P<unit>s)(?:ec(?:ond)?s?)?|(?P<minutes>m)(?:in(?:ute)?s?)?|(?P<hours>h)(?:ours?|rs?)?)?"
)
_NO_LIMIT = ("off", "none", "never", "inf", "infinity")
# A heartbeat comes every half second.
_SHORTEST_SILENCE = 1.0
#: Twenty days. Some timers count milliseconds in 32 bits, so more stands for no limit.
_LONGEST_WAIT = 20 * 24 * 3600


@dataclasses.dataclass(frozen=True)
class Limits:
    #: Seconds for which a worker waits for the others.
    timeout: float
    #: Seconds without a sign of life, after which a worker is lost.
    silence: float

    @classmethod
    def from_environment(cls) -> "Limits":
        settings.require_bounded()
        return cls(
            timeout_or(600.0),
            _seconds("MIRRORFLOW_HEARTBEAT_TIMEOUT", 3.5, _SHORTEST_SILENCE),
        )


def timeout_or(default: float) -> float:
    return _seconds("MIRRORFLOW_TIMEOUT", default)


def warning_time(timeout: float) -> float:
    return min(_WARNING_SECONDS, timeout / 2)


def _seconds(variable: str, default: float, least: float = 0.0) -> float:
    text = settings.read(variable).lower()
    if not text:
        return default
    if text in _NO_LIMIT:
        return math.inf
    if match := _DURATION.fullmatch(text):
        factor = 3600 if match["hours"] else 60 if match["minutes"] else 1
        if (seconds := float(match["number"]) * factor or math.inf) >= least:
            return seconds if seconds <= _LONGEST_WAIT else math.inf
    raise ClusterError(
        f"Expected a time{f' of at least {least:g} s' if least else ''} in {variable}, received "
        f"{text!r:.40}. Write it like 90, 90s, 10m or 1h, or 0 for no limit."
    )
