"""Each worker's share of input wait, compute and communication, and who holds up the others."""

import bisect
import collections
import math
import statistics
from collections.abc import Iterator, Sequence

from mirrorflow.core.spans import COMMUNICATION, COMPUTE, INPUT, TRACING, Span

#: A smaller share of the time is not worth a remark.
_NOTABLE = 0.15
_WAITED = "waited"


def describe(names: Sequence[str], lanes: Sequence[Sequence[Span]]) -> list[str]:
    known = {name: spans for name, spans in zip(names, lanes, strict=True) if spans}
    clock = _SteadyClock([pause for spans in known.values() for pause in _pauses(spans)])
    if not known or not (seconds := clock.read(math.inf)):
        return [
            "Too little was recorded to share out. It takes a few steps with distributed input or "
            "collectives, which the default strategy does not have."
        ]
    shares = {name: _shares(spans, clock, seconds) for name, spans in known.items()}
    lines = [f"Of {seconds:.1f} s, without start-up and the steps that were traced:"]
    for name in names:
        if own := shares.get(name):
            lines.append(
                f"  {name}: input wait {own[INPUT]:.0%}, compute {own[COMPUTE]:.0%}, "
                f"communication {own[COMMUNICATION]:.0%}"
            )
        else:
            lines.append(f"  {name}: nothing was received")
    return [*lines, *_straggler(shares), *_starved(shares)]


def _pauses(spans: Sequence[Span]) -> Iterator[tuple[float, float]]:
    """The stretches that say nothing of a long run. A traced step is also optimized and built."""
    marks = [span.start for span in spans if span.kind == INPUT]
    marks = marks or [span.start for span in spans if span.kind == COMMUNICATION]
    steps = [-math.inf, *marks[1:], math.inf]
    yield steps[0], steps[1]
    for span in spans:
        if span.kind == TRACING:
            following = bisect.bisect_right(steps, span.start)
            yield steps[following - 1], steps[following]
    yield spans[-1].end, math.inf


class _SteadyClock:
    """Stands still during any worker's pause."""

    def __init__(self, pauses: Sequence[tuple[float, float]]) -> None:
        #: Each stretch in which it runs, and its reading as that begins.
        self._stretches: list[tuple[float, float, float]] = []
        now, reading = -math.inf, 0.0
        for start, end in sorted(pauses):
            if start > now:
                self._stretches.append((now, start, reading))
                reading += start - now
            now = max(now, end)

    def read(self, moment: float) -> float:
        index = bisect.bisect_right(self._stretches, moment, key=lambda stretch: stretch[0])
        if not index:
            return 0.0
        start, end, reading = self._stretches[index - 1]
        return reading + min(moment, end) - start


def _shares(spans: Sequence[Span], clock: _SteadyClock, seconds: float) -> dict[str, float]:
    shares: dict[str, float] = collections.defaultdict(float)
    for span in spans:
        start = clock.read(span.start)
        shares[span.kind] += (clock.read(span.end) - start) / seconds
        shares[_WAITED] += (clock.read(span.start + span.waited) - start) / seconds
    return shares


def _straggler(shares: dict[str, dict[str, float]]) -> list[str]:
    """It comes last to the collectives, and so waits least in them."""
    if len(shares) == 1:
        return []
    name = min(shares, key=lambda name: shares[name][_WAITED])

    def excess(kind: str) -> float:
        others = [own[kind] for other, own in shares.items() if other != name]
        return shares[name][kind] - statistics.mean(others)

    if -excess(_WAITED) < _NOTABLE:
        return ["No worker is a straggler."]
    cause = "input" if excess(INPUT) > excess(COMPUTE) else "compute"
    return [
        f"The straggler is {name}, whose {cause} is slower: the others spend "
        f"{-excess(_WAITED):.0%} of the time waiting for it."
    ]


def _starved(shares: dict[str, dict[str, float]]) -> list[str]:
    if min(own[INPUT] for own in shares.values()) < _NOTABLE:
        return []
    return ["Every worker waits for input. Try `cache`, `prefetch` or a parallel `map`."]
