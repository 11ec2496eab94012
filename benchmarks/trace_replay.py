"""Replays an InfiniteHBD trace's hardware failures through the agent's diff and the shipped rules, in virtual time.

    python benchmarks/trace_replay.py PATH/fault_trace.json

It tests policy and bookkeeping on real timing, not the sensors: the symptoms are ours. See docs/design/real-data.md.
The exit status is 1 if `report`'s figures disagree with those computed directly from the trace.
"""

import argparse
import json
import math
import random
import sys
from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import cycle, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import trace_direct
from trace_symptoms import GPUS, HARMLESS, SYMPTOMS, Spell, Symptom, agent_events

from gpu_watchdog.cli.output import print_table
from gpu_watchdog.config.engine import EngineSettings
from gpu_watchdog.fleet.reliability import compute, records_in
from gpu_watchdog.model.events.base import Event
from gpu_watchdog.model.events.commands import ReleaseRequested
from gpu_watchdog.model.faults import FaultRecord
from gpu_watchdog.model.subjects import FLEET
from gpu_watchdog.replay.script import START
from gpu_watchdog.replay.simulation import Simulation, setup_for

DAY = 86_400
HARMLESS_EVERY = 30 * DAY
HOT_SWAPPED = ("Parameter Plane Cable", "Fan", "Power Supply")


@dataclass
class Fault:
    node: str
    part: str
    kind: str
    start: float
    end: float
    index: int
    symptom: Symptom | None


class Outcome(NamedTuple):
    incident: bool
    cordoned: bool
    """By the fault itself, while it lasted."""
    how: str


def read_trace(path: Path, draw: random.Random) -> tuple[list[Fault], list[str], float]:
    """The hardware failures, the nodes with any fault, and the end. One that the trace does not end lasts till then."""
    records = sorted(json.loads(path.read_text()), key=lambda record: record["event_time"])
    end = START + round(records[-1]["event_time"] * DAY) + 1
    variants = {kind: cycle(symptoms) for kind, symptoms in SYMPTOMS.items() if symptoms}
    faults, still_open = [], defaultdict(list)
    for record in (record for record in records if record["fault_type"]["Level"] == "Hardware Failure"):
        node, kind, time = record["node_id"], record["fault_type"]["Desc"], START + round(record["event_time"] * DAY)
        if record["event_type"] == "fault_start":
            symptom = next(variants[kind]) if kind in variants else None
            faults.append(Fault(node, record["fault_type"]["Class"], kind, time, end, draw.randrange(GPUS), symptom))
            still_open[node, kind].append(faults[-1])
        elif still_open[node, kind]:
            fault = still_open[node, kind].pop(0)
            fault.end = max(time, fault.start + 1)
    return faults, sorted({record["node_id"] for record in records}), end


def reboots(node: str, faults: list[Fault], before: float) -> list[float]:
    """The repair of a node's last faulty card ends in one."""
    cards = [fault for fault in faults if fault.node == node and fault.part not in HOT_SWAPPED]
    return [one.end for one in cards if one.end < before and not any(o.start <= one.end < o.end for o in cards)]


def node_events(
    node: str, faults: list[Fault], end: float, busy: bool, draw: random.Random
) -> tuple[list[Event], list[Spell]]:
    """The node's events, and its harmless spells."""
    spells = [Spell(fault.start, fault.end, fault.index, fault.symptom) for fault in faults if fault.symptom]
    harmless = []
    for month in range(int(START), int(end), HARMLESS_EVERY):
        (symptom, seconds), start = draw.choice(HARMLESS), month + draw.randrange(HARMLESS_EVERY)
        if start < end and not any(start < fault.end and fault.start < start + seconds for fault in faults):
            harmless.append(Spell(start, start + seconds, draw.randrange(GPUS), symptom))
    events = agent_events(node, START, spells + harmless, reboots(node, faults, end), busy)
    return [event for event in events if event.time.timestamp() <= end], harmless


class Replay:
    def __init__(self, events: list[Event], faults: list[Fault], end: float, max_cordoned: str) -> None:
        self.faults = faults
        self.decisions: defaultdict[str, list[Event]] = defaultdict(list)
        setting = setup_for(EngineSettings(max_cordoned=max_cordoned))
        self.policy = {rule.spec.name: rule.policy for rule in setting.rules}
        self.records: list[FaultRecord] = []
        simulation = Simulation(
            setting,
            START,
            lambda decision: self.decisions[decision.node].append(decision),
            recorded=self.records.append,
        )
        # A day after each repair, an operator looks whether the node is left to a person.
        visits = [(fault.end + DAY, fault.node) for fault in faults if fault.end + DAY < end]
        self.released_by_hand = 0
        for time, item in sorted([*((e.time.timestamp(), e) for e in events), *visits], key=lambda pair: pair[0]):
            if isinstance(item, Event):
                simulation.take(item, time)
                continue
            simulation.run_until(time)
            if not self.is_faulty(item, time) and any(
                c.policy.manual for c in simulation.world.state.nodes[item].matches
            ):
                simulation.take(Event.of(ReleaseRequested(node=item, by="operator"), time), time)
                self.released_by_hand += 1
        simulation.run_until(end)
        self.records += records_in(simulation.world.state)
        self.spells_out = {node: _spells_out(decisions, end) for node, decisions in self.decisions.items()}

    def is_faulty(self, node: str, time: float) -> bool:
        return any(fault.node == node and fault.start <= time < fault.end for fault in self.faults)

    def outcome(self, fault: Fault) -> Outcome:
        if fault.symptom is None:
            return Outcome(False, False, "no symptom that the agent can see")
        opened = self._incidents_for(fault, fault.symptom)
        out = [
            since for since, until in self.spells_out.get(fault.node, ()) if since < fault.end and until > fault.start
        ]
        if any(self.policy[incident["rule"]].cordon for incident in opened):
            if not out:
                return Outcome(True, False, "the budget was spent")
            return Outcome(True, True, "already out" if out[0] < fault.start else f"after {out[0] - fault.start:.0f} s")
        rules = ", ".join(sorted({incident["rule"] for incident in opened}))
        why = f"only {rules}" if rules else f"no incident in its {fault.end - fault.start:,.0f} s"
        return Outcome(bool(rules), False, f"{fault.symptom.name}: {why}{' (out for another fault)' if out else ''}")

    def _incidents_for(self, fault: Fault, symptom: Symptom) -> list[dict[str, Any]]:
        """Those of its part that it opened, or that were open for an earlier fault and then went on for this one."""
        found = {}
        for decision in self.decisions[fault.node]:
            data, time = decision.data, decision.time.timestamp()
            if time >= fault.end or not decision.type.startswith("incident.") or data["rule"] == "repeat-offender":
                continue
            if decision.type == "incident.opened":
                found[data["incident"]] = time, data
            elif found[data["incident"]][0] < fault.start:
                del found[data["incident"]]
        return [data for _, data in found.values() if _part_of(data, fault.index) == (symptom.part, fault.index)]

    def healthy_cordons(self) -> list[tuple[str, float]]:
        starts = ((node, since) for node, spells in self.spells_out.items() for since, _ in spells)
        return [(node, since) for node, since in starts if not self.is_faulty(node, since)]

    def hours_out(self) -> tuple[float, float]:
        """In all, and with no fault open."""
        total = healthy = 0.0
        for node, spells in self.spells_out.items():
            edges = [time for fault in self.faults if fault.node == node for time in (fault.start, fault.end)]
            for since, until in spells:
                cuts = sorted({since, until, *(time for time in edges if since < time < until)})
                total += until - since
                healthy += sum(b - a for a, b in pairwise(cuts) if not self.is_faulty(node, a))
        return total / 3600, healthy / 3600


def _part_of(incident: dict[str, Any], any_gpu: int) -> tuple[str, int]:
    if part := incident.get("component"):
        return part["kind"], int(part["name"].removesuffix("/1")[-1])
    return "GPU", incident["gpu"]["index"] if incident.get("gpu") else any_gpu


def _spells_out(decisions: list[Event], end: float) -> list[tuple[float, float]]:
    times = [each.time.timestamp() for each in decisions if each.type in ("node.cordoned", "node.released")]
    return list(zip(times[::2], [*times[1::2], end], strict=False))


def report(replay: Replay) -> None:
    outcomes: defaultdict[tuple[str, str], list[Outcome]] = defaultdict(list)
    for fault in replay.faults:
        outcomes[fault.part, fault.kind].append(replay.outcome(fault))
    rows = []
    for (part, kind), own in sorted(outcomes.items(), key=lambda item: (item[0][0], -len(item[1]))):
        details = "; ".join(f"{count} x {each.how}" for each, count in sorted(Counter(own).items(), reverse=True))
        rows.append([part, kind, len(own), sum(e.incident for e in own), sum(e.cordoned for e in own), details])
    totals = [sum(row[column] for row in rows) for column in (2, 3, 4)]
    rows.append(["Total", " ", *totals, " "])
    print_table(["class", "description", "faults", "incident", "cordoned", "how, or why not"], rows)
    print(f"\nFailures with an incident: {totals[1] / max(totals[0], 1):.1%}")
    wrong = replay.healthy_cordons()
    print(f"Cordons of a node with no fault open: {len(wrong)}")
    for node, time in wrong:
        print(f"  {node} on day {(time - START) / DAY:.4f}")
    print("Node-hours out: {:,.0f}, of which {:,.1f} with no fault open".format(*replay.hours_out()))
    print(f"Repeat offenders released by hand: {replay.released_by_hand}")
    print(f"Times that the budget ran out: {sum(e.type == 'budget.exhausted' for e in replay.decisions[FLEET])}")


def compare(replay: Replay, harmless: list[trace_direct.Span], end: float, nodes: int) -> bool:
    """Prints the real report of the replay beside the direct computation, and returns whether they agree."""
    spans = []
    for each in replay.faults:
        symptom, booted = each.symptom and each.symptom.name, max([0, *reboots(each.node, replay.faults, each.start)])
        spans.append(trace_direct.Span(each.node, each.index, symptom, each.start, each.end, booted))
    print()
    stages = trace_direct.steps(spans, START, end)
    print_table(["failures", "number", "GPU-hours"], [[name, count, f"{hours:,.1f}"] for name, count, hours in stages])
    whole, half = (compute(replay.records, (end - START) / parts, end, since=START, nodes=nodes) for parts in (1, 2))
    rows = []
    for period, totals in {"whole": whole, "first half": half.previous, "second half": half}.items():
        assert totals
        direct = trace_direct.figures(spans + harmless, totals.start.timestamp(), totals.end.timestamp())
        for name, expected in direct.items():
            found = getattr(totals, name)
            agrees = found == expected or (None not in (found, expected) and math.isclose(found, expected))
            rows.append([period, name, _figure(found), _figure(expected), "yes" if agrees else "NO"])
    print()
    print_table(["period", "figure", "report", "direct", "agree"], rows)
    return all(row[-1] == "yes" for row in rows)


def _figure(value: float | None) -> str | None:
    return None if value is None else f"{value:,}" if isinstance(value, int) else f"{value:,.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("trace", type=Path)
    parser.add_argument(
        "--nodes", type=int, default=400, help="the fleet's size; the trace names only those that failed"
    )
    parser.add_argument("--max-cordoned", default="5%")
    parser.add_argument("--idle", action="store_true", help="no GPU has work")
    options, draw = parser.parse_args(), random.Random(0)
    try:
        EngineSettings(max_cordoned=options.max_cordoned)
        faults, nodes, end = read_trace(options.trace, draw)
    except (OSError, ValueError, LookupError, TypeError) as error:
        parser.error(f"cannot use the trace or the options: {error}")
    nodes += [f"healthy-{number}" for number in range(options.nodes - len(nodes))]
    events, harmless = [], []
    for node in nodes:
        own, spells = node_events(node, [fault for fault in faults if fault.node == node], end, not options.idle, draw)
        events += own
        harmless += (trace_direct.Span(node, each.index, each.symptom.name, each.start, each.end) for each in spells)
    days = (end - START) / DAY
    print(
        f"{len(nodes)} nodes, {days:.0f} days, {len(harmless):,} harmless spells, {len(events):,} events from agents\n"
    )
    report(replay := Replay(events, faults, end, options.max_cordoned))
    sys.exit(0 if compare(replay, harmless, end, len(nodes)) else 1)


if __name__ == "__main__":
    main()
