"""`status`: prints the engine's health and the open faults."""

import time
from collections import defaultdict
from collections.abc import Iterator
from operator import itemgetter

from gpu_watchdog.bus.port import Bus
from gpu_watchdog.cli.options import Config, Detail, Format, Output, on_bus
from gpu_watchdog.cli.output import Columns, print_lines, print_rows, print_table
from gpu_watchdog.fleet.faults import FaultView, OutbreakView, Views, read_faults
from gpu_watchdog.fleet.remedies import RemedyView
from gpu_watchdog.fleet.status import FAILURES_WITHIN, INCIDENT_FIELDS, engine_summary, list_incidents, worst_nodes
from gpu_watchdog.model.subjects import FLEET
from gpu_watchdog.model.text import fold, format_duration, listing, one_line, plural, stamp
from gpu_watchdog.store.views import EngineView, read_engine

_IN_FULL, _LISTED = 4, 20
_WIDTH = 200
_COLUMNS: Columns = {
    **{name: itemgetter(name) for name in ("node", "severity", "rule", "since")},
    "cordon": lambda row: row["cordon"] or ("silenced" if row["silenced"] else None),
    **{name: itemgetter(name) for name in ("message", "ends")},
}


def status(config: Config = None, output: Output = Format.TABLE, detail: Detail = False) -> None:
    """Show the engine's health, open faults and what to do about each, and the nodes that fail most."""
    in_brief = output is Format.TABLE and not detail

    async def read(bus: Bus) -> tuple[EngineView, Views]:
        engine = await read_engine(bus)
        if output is Format.TABLE:
            print_lines(await engine_summary(bus, engine, time.time()))
        return engine, await read_faults(bus, engine.state, time.time()) if in_brief else ([], [])

    (engine, faults), now = on_bus(config, read), time.time()
    rows = list_incidents(engine.state, now)
    if not (in_brief and rows):
        remedies: Columns = {"remedy": itemgetter("remedy")} if any(row["remedy"] for row in rows) else {}
        print_rows(rows, output, INCIDENT_FIELDS, {**_COLUMNS, **remedies}, "No open incidents.")
    else:
        print_lines(_faults(*faults, now))
        print_lines(_bare_cordons([row for row in rows if row["incident"] is None]))
        print("For each incident: gpu-watchdog status --detail. For one node: gpu-watchdog explain NODE")
    if output is Format.TABLE and (worst := worst_nodes(engine.state, now)):
        period = format_duration(FAILURES_WITHIN)
        if detail:
            print(f"\nNodes that fail most, over the last {period}:")
            print_table(("node", "cordons", "last"), [(each.node, each.cordons, stamp(each.last)) for each in worst])
        else:
            print_lines([f"Most cordons in {period}: {', '.join(f'{each.node} ({each.cordons})' for each in worst)}"])


def _faults(faults: list[FaultView], outbreaks: list[OutbreakView], now: float) -> Iterator[str]:
    """The first few in full, then one line each, then only their nodes."""
    entries: defaultdict[str, list[FaultView]] = defaultdict(list)
    for fault in faults:
        entries[fault.outbreak or fault.id].append(fault)
    by_id = {outbreak.id: outbreak for outbreak in outbreaks}
    for number, (key, own) in enumerate(list(entries.items())[:_LISTED]):
        head, *rest = _outbreak(by_id[key], own, now) if key in by_id else _fault(own[0], now)
        yield one_line(head, 2 * _WIDTH)
        yield from (f"  {line}" for line in rest if line and (number < _IN_FULL or key in by_id))
    if left := [fault for own in list(entries.values())[_LISTED:] for fault in own]:
        yield f"And {plural(len(left), 'more fault')}, on {_nodes([fault.node for fault in left])}"
    yield from [""] * bool(faults)


def _fault(fault: FaultView, now: float) -> list[str]:
    place = "the fleet" if fault.node == FLEET else fault.node
    more = f", with {plural(len(fault.symptoms), 'symptom')}" if fault.symptoms else ""
    facts = [f"{fault.severity} for {format_duration(now - fault.since.timestamp())}", _service(fault)]
    return [
        f"{place}: {', '.join(filter(None, facts))}: {fault.cause} [{fault.rule}{more}]",
        *(_remedy(fault.remedy, now) if fault.remedy else ()),
        f"Next: {fault.next_step}" if fault.next_step else "",
        f"Ends {fault.ends}." if fault.ends else "",
    ]


def _remedy(remedy: RemedyView, now: float) -> Iterator[str]:
    left = format_duration(round(max(remedy.deadline.timestamp() - now, 0))) if remedy.deadline else None
    yield " ".join(filter(None, (f"Remedy: {remedy.summary}", remedy.waits, left and f"Deadline in {left}.")))
    yield from (f"  {stamp(each.acted)}  {each.summary}" for each in remedy.attempts if each.acted)


def _outbreak(outbreak: OutbreakView, faults: list[FaultView], now: float) -> list[str]:
    by_state = defaultdict(list)
    for fault in faults:
        by_state[", ".join(filter(None, (fault.severity, _service(fault))))].append(fault.node)
    age = format_duration(now - outbreak.since.timestamp())
    return [
        f"{outbreak.scope}: {outbreak.severity} for {age}: {outbreak.kind}, on all at once [{outbreak.rule}]",
        *(f"{words} ({len(set(nodes)):,}): {_nodes(nodes)}" for words, nodes in by_state.items()),
        f"For example: {outbreak.cause}",
        f"Next: {outbreak.next_step}" if outbreak.next_step else "",
    ]


def _service(fault: FaultView) -> str:
    remedy = fault.remedy.state if fault.remedy and fault.remedy.stage else ""
    remedy = remedy.upper() if fault.needs_person else remedy
    why = ", ".join(filter(None, (fault.cordon, remedy, "silenced" * fault.silenced, "flapping" * fault.flapping)))
    return f"STILL TAKES JOBS{why and f' ({why})'}" if fault.takes_jobs else why


def _bare_cordons(rows: list[dict[str, str]]) -> Iterator[str]:
    """Those that no incident asks for."""
    by_state = defaultdict(list)
    for row in rows:
        by_state[row["cordon"]].append(row)
    for word, same in by_state.items():
        error = f": {same[0]['message']}" if same[0]["message"] else ""
        yield f"{_nodes([row['node'] for row in same])}: {word}{error}"
        yield from ["  Ends when a person runs: gpu-watchdog release NODE"] * bool(same[0]["ends"])


def _nodes(names: list[str]) -> str:
    return listing(fold(names), _WIDTH)
