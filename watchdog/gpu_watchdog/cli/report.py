"""`report`: prints how reliable the fleet was in a period."""

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime
from typing import Annotated

import typer

from gpu_watchdog.cli.options import Config, Format, Output, on_bus
from gpu_watchdog.cli.output import ignore_broken_pipe, print_csv, print_json, print_lines, print_table
from gpu_watchdog.cli.progress import progress_bar
from gpu_watchdog.fleet.filters import parse_moment
from gpu_watchdog.fleet.reliability import (
    Group,
    Reliability,
    Totals,
    WorstCard,
    WorstComponent,
    WorstNode,
    read_reliability,
)
from gpu_watchdog.model.text import format_duration, listing, one_line, plural, stamp

_LONGEST = 3650 * 86_400
_ROWS, _WORST_ROWS = 5, 3
_NAME_WIDTH = 60
_CSV_FIELDS = (
    *("section", "name", "node", "start", "faults", "warnings", "gpu_hours_lost"),
    *("mtbf_hours", "node_mtbf_hours", "mttr_seconds", "observed_hours"),
    *("faults_change", "warnings_change", "gpu_hours_lost_change"),
)
_CSV_LISTS = ("by_kind", "by_sku", "by_rack", "by_driver", "worst_nodes", "worst_cards", "worst_components", "series")


def report(
    config: Config = None,
    output: Output = Format.TABLE,
    since: Annotated[
        str, typer.Option(metavar="WHEN", help="A time ago, such as 30d, or a date and time in UTC.")
    ] = "7d",
    rack_label: Annotated[
        str | None,
        typer.Option(metavar="NAME", help='The label that names a rack. Default: "rack", or one that ends in it.'),
    ] = None,
) -> None:
    """Show faults, GPU-hours lost, time between failures and time to repair, and the change from the period before."""
    now = round(time.time(), 3)
    seconds = _length(since, now)
    with progress_bar("Counting faults") as progress:
        found = on_bus(config, lambda bus: read_reliability(bus, seconds, now, rack_label, progress))
    with ignore_broken_pipe():
        if output is Format.JSON:
            print_json(found.model_dump(mode="json"))
        elif output is Format.CSV:
            _print_csv(found)
        else:
            _print_tables(found)


def _length(since: str, now: float) -> float:
    try:
        seconds = round(now - parse_moment(since, now).timestamp(), 3)
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint="--since") from None
    if not 1 <= seconds <= _LONGEST:
        raise typer.BadParameter("must be from a second to ten years ago", param_hint="--since")
    return seconds


def _print_csv(found: Reliability) -> None:
    whole = found.model_dump(mode="json")
    sections = {"total": [whole], "previous": [whole["previous"]] if found.previous else []}
    print_csv(_CSV_FIELDS)
    for section, rows in (sections | {name: whole[name] for name in _CSV_LISTS}).items():
        for row in rows:
            print_csv([section, *(row.get(field) for field in _CSV_FIELDS[1:])])
    for note in found.notes:
        print(one_line(f"warning: {note}"), file=sys.stderr)


def _print_tables(found: Reliability) -> None:
    print_lines(_heading(found))
    if not (found.by_kind or found.open_faults):
        print("No faults were recorded in this period.")
        return
    print()
    periods = {"this period": found} | ({"before": found.previous} if found.previous else {})
    rows = [[name, *(cell(each) for each in periods.values())] for name, cell in _FIGURES.items()]
    print_table(["total", *periods], rows)
    breakdowns = {"kind": found.by_kind, "SKU": found.by_sku, "rack": found.by_rack, "driver": found.by_driver}
    rows = [row for title, groups in breakdowns.items() for row in _breakdown(title, groups)]
    print()
    print_table(("by", "name", "faults", "warnings", "GPU-hours lost", "time to repair"), rows)
    if found.by_remedy:
        print()
        print_table(("remedy", "tried", "cured"), [(each.step, each.tried, each.cured) for each in found.by_remedy])
        print(f"Left to a person after these: {plural(found.left_to_person, 'fault')}.")
    if worst := [
        *found.worst_nodes[:_WORST_ROWS],
        *found.worst_cards[:_WORST_ROWS],
        *found.worst_components[:_WORST_ROWS],
    ]:
        print()
        print_table(("worst", "name", "faults", "warnings", "GPU-hours lost", "kinds"), map(_worst_row, worst))


def _heading(found: Reliability) -> Iterator[str]:
    length = format_duration((found.end - found.start).total_seconds())
    still_open = f", {plural(found.open_faults, 'fault')} still open" if found.open_faults else ""
    yield f"The last {length}, since {stamp(found.start)}: {plural(found.nodes, 'node')}{still_open}."
    yield from (f"Warning: {note}" for note in found.notes)
    if found.recorded_since:
        yield from _coverage(found, found.recorded_since)


def _coverage(found: Reliability, since: datetime) -> Iterator[str]:
    if found.previous is None:
        observed = format_duration(found.observed_hours * 3600)
        yield f"Recording began at {stamp(since)}, so this covers {observed}, and there is no period before."
    elif found.previous.partial:
        observed = format_duration(found.previous.observed_hours * 3600)
        yield f"Recording began at {stamp(since)}, so the period before covers only {observed}."


def _hours(hours: float, sign: str = "") -> str:
    return f"{hours:{sign},.{0 if abs(hours) >= 100 or not hours else 1}f}"


def _duration(value: float | None, unit: float = 1) -> str | None:
    return None if value is None else format_duration(value * unit)


_FIGURES: dict[str, Callable[[Totals], str | None]] = {
    "Faults": lambda totals: f"{totals.faults:,}",
    "Warnings": lambda totals: f"{totals.warnings:,}",
    "GPU-hours lost": lambda totals: _hours(totals.gpu_hours_lost),
    "Time between failures, fleet": lambda totals: _duration(totals.mtbf_hours, 3600),
    "Time between failures, one node": lambda totals: _duration(totals.node_mtbf_hours, 3600),
    "Time to repair": lambda totals: _duration(totals.mttr_seconds),
}


def _breakdown(title: str, groups: Sequence[Group]) -> Iterator[list[str | None]]:
    """One that knows no name, as by rack in a fleet without that label, would only repeat the totals."""
    if not any(group.name for group in groups):
        return
    shown = groups if len(groups) <= _ROWS else groups[: _ROWS - 1]
    for group in shown:
        yield [title, one_line(group.name or "unknown", _NAME_WIDTH), *_counts(group), _duration(group.mttr_seconds)]
    if rest := groups[len(shown) :]:
        counts = (f"{sum(each.faults for each in rest):,}", f"{sum(each.warnings for each in rest):,}")
        yield [title, f"{len(rest):,} more", *counts, _hours(sum(each.gpu_hours_lost for each in rest)), None]


def _counts(group: Group) -> list[str]:
    """Each with its change from the period before."""
    lost = group.gpu_hours_lost_change
    return [
        f"{group.faults:,}" + (f" ({group.faults_change:+,})" if group.faults_change else ""),
        f"{group.warnings:,}" + (f" ({group.warnings_change:+,})" if group.warnings_change else ""),
        _hours(group.gpu_hours_lost) + (f" ({_hours(lost, '+')})" if lost and round(lost, 1) else ""),
    ]


def _worst_row(worst: WorstNode) -> list[str]:
    name, kinds = one_line(worst.name or "", _NAME_WIDTH), listing(((kind, 1) for kind in worst.kinds), 30)
    if isinstance(worst, WorstCard | WorstComponent):
        what = "card" if isinstance(worst, WorstCard) else "component"
        return [what, name, *_counts(worst), f"{kinds} (in {one_line(worst.node, _NAME_WIDTH)})"]
    return ["node", name, *_counts(worst), kinds]
