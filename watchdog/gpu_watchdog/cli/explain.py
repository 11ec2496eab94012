"""`explain`: prints why one node is in its present state."""

import time
from collections.abc import Iterable, Iterator, Mapping, Sequence

from gpu_watchdog.bus.port import Bus
from gpu_watchdog.cli.options import Answer, Config, Detail, Form, Nodes, node_names, on_bus
from gpu_watchdog.cli.output import print_json, print_lines, print_table
from gpu_watchdog.engine.core.remedy_text import MENDING
from gpu_watchdog.fleet.components import COMPONENT_HEADS, component_rows
from gpu_watchdog.fleet.explain import Explanation, MatchDetails, Told, explain_node
from gpu_watchdog.fleet.faults import FaultView, read_faults
from gpu_watchdog.fleet.readings import GPU_HEADS, clock_and_power, gpu_cells, own_fields
from gpu_watchdog.model.events.catalog import describe
from gpu_watchdog.model.text import format_duration, plural, stamp
from gpu_watchdog.store.views import read_engine

_MOST_LINES = 4


def explain(
    nodes: Nodes,
    config: Config = None,
    output: Answer = Form.TABLE,
    detail: Detail = False,
) -> None:
    """Explain a node's state: its faults, what was done, who was notified, what to do, and how it returns."""
    now, names = time.time(), node_names(nodes)

    async def read(bus: Bus) -> list[Explanation]:
        engine = await read_engine(bus)
        views = await read_faults(bus, engine.state, now)
        return [await explain_node(bus, name, now, engine, views) for name in names]

    found = on_bus(config, read)
    if output is Form.JSON:
        objects = [why.model_dump(mode="json") for why in found]
        print_json(objects if len(objects) > 1 else objects[0])
        return
    for number, why in enumerate(found):
        print_lines(["", "-" * 40, ""] if number else [])
        _print(why, now, detail)


def _print(why: Explanation, now: float, detail: bool) -> None:
    print_lines([why.summary, *["NO ENGINE IS RUNNING. This is its last state."] * (not why.engine)])
    print_lines(_incidents(why) if detail else _faults(why))
    print_lines([*_remedy(why, now), *_way_back(why), "", *_agent(why, now)])
    if why.gpus and why.read and (detail or not why.faults):
        print(f"Readings from {format_duration(now - why.read.timestamp())} ago:")
        rows = ([*gpu_cells(each, why.gpu_health[each.slot]), *clock_and_power(each)] for each in why.gpus)
        print_table((*GPU_HEADS, "clock", "power"), rows)
    in_trouble = [each for each in why.components if each.health in ("faulty", "degraded")]
    if components := why.components if detail or not why.faults else in_trouble:
        print()
        print_table(COMPONENT_HEADS, component_rows(components))
        print_lines([""] * (not detail))
    if not detail:
        print_lines(
            [f"For each incident, the readings and the latest events: gpu-watchdog explain --detail {why.node}"]
        )
    elif why.history:
        print_lines(["", "Latest events:"])
        print_lines(f"  {stamp(event.time)}  {event.type:<21}  {describe(event)}" for event in why.history)


def _faults(why: Explanation) -> Iterator[str]:
    for fault in why.faults:
        yield from _block(f"Fault: {fault.cause}", _fault_sections(why, fault))
    # The count of a node's cordons is below.
    unopened = (match for match in reversed(why.matches) if not match.incident and match.event.type != "node.cordoned")
    if pending := {match.rule: match for match in unopened}:
        yield from ("", "Not an incident yet:")
        lines = (f"{each.rule}: {describe(each.event)}; {'; '.join(each.guards.values())}" for each in pending.values())
        yield from (f"  {line}" for line in _few(lines))
    yield from _unmatched(why, _MOST_LINES)


def _fault_sections(why: Explanation, fault: FaultView) -> dict[str, Sequence[str | None]]:
    matches = [match for match in why.matches if match.incident in fault.incidents]
    # For each receiver, its latest message about the fault.
    notices = (each for match in matches for each in match.told if not each.folded)
    told = {(each.receiver, each.to): each for each in sorted(notices, key=lambda one: (not one.time, one.time or 0))}
    guards = {name: words for match in reversed(matches) for name, words in match.guards.items()}
    # A fault that is overridden, or part of an outage, does not keep the node out, even while another does.
    in_way_back = fault.cordon and any(f"ends {fault.ends}." in step for step in why.returns)
    return {
        "Rule": [f"{fault.rule} ({fault.severity}), since {stamp(fault.since)}{'; flapping' * fault.flapping}"],
        "Symptoms": _few(fault.symptoms),
        "Also on": [each.scope for each in why.outbreaks if each.id == fault.outbreak],
        "Guard": _few(words for words in guards.values() if words not in why.summary),
        "Notified": ["; ".join(_few(map(_told, told.values()))) or None],
        "Next": [fault.next_step],
        "Ends": [None if in_way_back else fault.ends],
    }


def _few(lines: Iterable[str], most: int = _MOST_LINES) -> list[str]:
    every = list(dict.fromkeys(lines))
    return every if len(every) <= most else [*every[: most - 1], f"and {len(every) - most + 1:,} more"]


def _incidents(why: Explanation) -> Iterator[str]:
    for match in why.matches:
        title = f"Incident: {match.message}" if match.incident else f"Not an incident yet: {match.rule}"
        yield from _block(title, _sections(why, match))
    yield from _unmatched(why, len(why.conditions))


def _block(title: str, sections: Mapping[str, Sequence[str | None]]) -> Iterator[str]:
    yield from ("", title)
    for label, lines in sections.items():
        yield from (f"  {'' if number else label:<10}{line}" for number, line in enumerate(filter(None, lines)))


def _unmatched(why: Explanation, most: int) -> Iterator[str]:
    if why.conditions:
        yield from ("", "Still open, but no rule matched it or a person released the node:")
        yield from _few((f"  {stamp(each.time)}  {each.type}  {describe(each)}" for each in why.conditions), most)


def _remedy(why: Explanation, now: float) -> Iterator[str]:
    if (remedy := why.remedy) is None:
        return
    deadline = remedy.deadline
    left = max(deadline.timestamp() - now, 0) if deadline else 0
    sections: dict[str, Sequence[str | None]] = {
        "Now": [remedy.summary, remedy.waits],
        "Deadline": [f"{stamp(deadline)} (in {format_duration(round(left))})" if deadline else None],
        "Steps": [f"{stamp(each.acted or each.began)}  {each.summary}" for each in remedy.attempts],
        "Card": why.cards,
    }
    since = f", since {stamp(remedy.since)}" if remedy.since else ""
    state = remedy.state.upper() if remedy.needs_person else remedy.state
    yield from _block(f"Remedy: {state if remedy.stage else 'none'}{since}", sections)


def _way_back(why: Explanation) -> Iterator[str]:
    if why.returns:
        yield from ("", f"For {why.node} to return, all of this must happen:")
        yield from (f"  {number}. {step}" for number, step in enumerate(why.returns, 1))
        if why.faults:
            yield f"Or a person ends its incidents now: gpu-watchdog release {why.node}"


def _told(told: Told) -> str:
    when = f"at {stamp(told.time)}" if told.time else "still queued"
    to = f" ({told.to})" if told.to else ""
    if told.withheld:
        return f"{told.receiver}{to}: not paged while it is mended"
    return f"{told.receiver}{to}: {told.status}, {when}{', with no new message' * told.folded}"


def _sections(why: Explanation, match: MatchDetails) -> dict[str, list[str | None]]:
    remedy = f"; remedy {match.remedy}" if why.remedy and match.remedy else ""
    is_in_hand = any(match.incident in fault.incidents and fault.next_step == MENDING for fault in why.faults)
    return {
        "Readings": [] if match.event.source == "/engine" else [own_fields(match.event)],
        "Event": [f"{stamp(match.event.time)}  {match.event.type}  {describe(match.event)}"],
        "Rule": [f"{match.rule} ({match.severity}): {', '.join(match.asks) or 'no action'}{remedy}"],
        "Guard": [*match.guards.values()] or ["nothing holds it back"],
        "Action": [*match.actions],
        "Notified": [*dict.fromkeys(map(_told, match.told))] or ["nobody" if match.incident else None],
        "Ends": [match.ends],
        "Next": [MENDING if is_in_hand else match.next_step if match.incident else None],
    }


def _agent(why: Explanation, now: float) -> Iterator[str]:
    if why.labels:
        yield "Labels: " + " ".join(f"{name}={value}" for name, value in why.labels.items())
    if why.cordons:
        yield f"Taken out of service {plural(len(why.cordons), 'time')}, last at {stamp(why.cordons[-1])}."
    if why.heard is None:
        yield "No agent has sent a heartbeat."
    else:
        heard = f"The agent sent a heartbeat {format_duration(now - why.heard.timestamp())} ago"
        if why.watching:
            yield f"{heard}."
        elif why.refused:
            yield f"{heard}, but cannot send events: {why.refused}"
        elif why.resetting:
            yield f"{heard}. A GPU is being reset, and the agent reads the GPUs again after that."
        else:
            yield f"{heard}, and is NOT reading the GPUs. Run `doctor` on the node."
