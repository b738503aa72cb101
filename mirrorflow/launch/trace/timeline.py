"""Lays the workers' spans out on one clock, in the JSON trace format that Perfetto reads."""

import json
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from mirrorflow.core.spans import COMMUNICATION, COMPUTE, Span

_COMPARED_COLLECTIVES = 25


def on_one_clock(recorded: Sequence[list[Span]], hosts: Sequence[range]) -> list[list[Span]]:
    """Shifts each host's times to node 0's. All workers end a wait at nearly the same moment."""

    def meetings(rank: int) -> list[float]:
        ends = (span.start + span.waited for span in recorded[rank] if span.kind == COMMUNICATION)
        return [*ends][:_COMPARED_COLLECTIVES]

    shifted = []
    for ranks in hosts:
        gaps = [a - b for a, b in zip(meetings(0), meetings(ranks[0]), strict=False)]
        lag = statistics.median(gaps or [0.0])
        for rank in ranks:
            shifted.append(
                [s._replace(start=s.start + lag, end=s.end + lag) for s in recorded[rank]]
            )
    return shifted


def lane(recorded: Sequence[Span]) -> list[Span]:
    """One span after another. What lies between two is compute, and an overlap is the first's."""
    laid: list[Span] = []
    for span in sorted(recorded, key=lambda span: span.start):
        now = laid[-1].end if laid else span.start
        if span.start > now:
            laid.append(Span(COMPUTE, COMPUTE, now, span.start))
        if span.end >= now:
            hidden = max(now - span.start, 0.0)
            laid.append(
                span._replace(start=max(span.start, now), waited=max(span.waited - hidden, 0.0))
            )
    return laid


def write(path: Path, names: Sequence[str], lanes: Sequence[Sequence[Span]]) -> None:
    with path.open("w") as file:
        file.write('{"traceEvents": [\n')
        for index, event in enumerate(_events(names, lanes)):
            file.write(",\n" * bool(index) + json.dumps(event))
        file.write("\n]}\n")


def _events(names: Sequence[str], lanes: Sequence[Sequence[Span]]) -> Iterator[dict[str, Any]]:
    origin = min((spans[0].start for spans in lanes if spans), default=0.0)

    def microseconds(moment: float) -> int:
        return round((moment - origin) * 1e6)

    for number, (name, spans) in enumerate(zip(names, lanes, strict=True), start=1):
        where = {"pid": number, "tid": number}  # Perfetto keeps 0 for the idle process.
        for label in ("process_name", "thread_name"):
            yield {"ph": "M", "name": label, "args": {"name": name}} | where
        for span in spans:
            start, end = microseconds(span.start), microseconds(span.end)
            event = {"ph": "X", "cat": span.kind, "name": span.name, "ts": start} | where
            yield event | {"dur": end - start}
            if span.waited:
                length = min(round(span.waited * 1e6), end - start)
                yield event | {"cat": "wait", "name": "waiting for the others", "dur": length}
