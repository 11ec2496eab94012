"""What `report` should say of a trace, by plain arithmetic on its times. It imports nothing from gpu_watchdog.

The waits and probations are copied from the shipped rules, so a change to those shows as a disagreement.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace

GPUS = 8

# For each symptom that takes a node out: the seconds before it does, and the probation after the repair.
TAKES_NODE_OUT = {
    "2 uncorrected errors, Xid 48": (0, 300),
    "off the bus, Xid 79": (0, 600),
    "unknown error": (0, 600),
    "x8 of x16": (10, 610),  # The agent takes 10 polls to believe a change of width, either way.
    "90 °C": (120, 1800),
    "the driver hangs": (300, 300),
    "no link": (245, 600),  # A port is down at its second reading.
    "the card is gone": (245, 660),  # Its repair ends in a reboot, after which the link trains for a minute.
    **{f"Xid {code}": (0, 300) for code in (48, 74, 79, 95, 119)},
}
PORT_DOWN = ("no link", "the card is gone")
# These last, and only notify, after so many seconds. Any other symptom is a single event or nothing, which is no fault.
WARNS = {
    **dict.fromkeys(("86 °C", "a spike to 90 °C"), 0),
    **dict.fromkeys(("200 Gb/s of 400", "a card at x8"), 125),
    **dict.fromkeys(("a fan at 500 RPM", "no spare fan", "a failed supply"), 60),
}
BOOT_GRACE = 300
DAY = 86_400


@dataclass(frozen=True)
class Span:
    node: str
    index: int
    symptom: str | None
    start: float
    end: float
    booted: float = 0
    """The node's last reboot before it."""

    @property
    def what(self) -> tuple[str, int, str]:
        return self.node, self.index, "port down" if self.symptom in PORT_DOWN else self.symptom or ""


def failures(spans: Iterable[Span]) -> list[Span]:
    """With the times that the rules give them. One that comes back on its part during probation is the same failure."""
    found: list[Span] = []
    for span in sorted(spans, key=lambda each: (each.what, each.start)):
        wait, probation = TAKES_NODE_OUT.get(span.symptom or "", (float("inf"), 0))
        seen = max(span.start, span.booted + BOOT_GRACE) if span.symptom in PORT_DOWN else span.start
        if seen + wait < span.end:
            new = replace(span, start=seen + wait, end=span.end + probation)
            if found and found[-1].what == new.what and new.start < found[-1].end:
                new = replace(new, start=found[-1].start, end=max(new.end, found.pop().end))
            found.append(new)
    return [_with_hold(each, found) for each in found]


def _with_hold(failure: Span, failures: list[Span]) -> Span:
    """A node's third cordon in a week lasts until an operator comes, a day after the repair."""
    own = [each for each in failures if each.node == failure.node]
    cordons = [each for each in own if not any(other.start < each.start < other.end for other in own)]
    if failure in cordons and sum(0 <= failure.start - each.start <= 7 * DAY for each in cordons) >= 3:
        return replace(failure, end=failure.end - TAKES_NODE_OUT[failure.symptom or ""][1] + DAY)
    return failure


def gpu_hours(spans: Iterable[Span], start: float, end: float) -> float:
    """A node's overlapping spans count once."""
    seconds, reached = 0.0, {}
    for span in sorted(spans, key=lambda each: each.start):
        since, until = max(span.start, reached.get(span.node, start)), min(span.end, end)
        if until > since:
            seconds, reached[span.node] = seconds + until - since, until
    return seconds * GPUS / 3600


def figures(spans: list[Span], start: float, end: float) -> dict[str, float | None]:
    """By the names that they have in the report."""
    failed = failures(spans)
    faults = sum(start <= each.start < end for each in failed)
    repairs = [each.end - each.start for each in failed if start <= each.end < end]
    warned = [(each.start + WARNS[each.symptom], each.end) for each in spans if each.symptom in WARNS]
    return {
        "faults": faults,
        "warnings": sum(start <= since < min(until, end) for since, until in warned),
        "gpu_hours_lost": gpu_hours(failed, start, end),
        "mtbf_hours": (end - start) / 3600 / faults if faults else None,
        "mttr_seconds": sum(repairs) / len(repairs) if repairs else None,
    }


def steps(spans: list[Span], start: float, end: float) -> list[tuple[str, int, float]]:
    """From the trace's own faults and GPU-hours to the report's."""
    visible = [each for each in spans if each.symptom]
    severe = [each for each in visible if each.symptom in TAKES_NODE_OUT]
    stages = {
        "in the trace": spans,
        "with a symptom that the agent can see": visible,
        "whose symptom takes the node out": severe,
        "with the rules' waits and probations": failures(severe),
    }
    return [(name, len(some), gpu_hours(some, start, end)) for name, some in stages.items()]
