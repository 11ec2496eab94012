"""The figures of `report`: how often machines failed in a period, what that cost, and how long repairs took.

`compute` is pure, and `read_reliability` gives it the records on the bus. docs/reference/report.md has the definitions.
"""

import math
from bisect import bisect
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from datetime import UTC, datetime
from itertools import chain, pairwise
from statistics import fmean, median_high
from typing import NamedTuple

from pydantic import BaseModel, Field

from gpu_watchdog.bus.port import FAULTS_KEPT, Bus
from gpu_watchdog.engine.core.faults import SETTLE, adopt_incidents
from gpu_watchdog.engine.core.status_text import OUTAGE
from gpu_watchdog.model.faults import WAVE_LENGTH, FaultRecord, record_of
from gpu_watchdog.model.state import State
from gpu_watchdog.model.subjects import FLEET
from gpu_watchdog.model.text import listing, plural
from gpu_watchdog.store.fault_log import read_ended, read_since
from gpu_watchdog.store.hardware import read_hardware
from gpu_watchdog.store.views import read_engine

WORST = 10
_HOUR, _DAY = 3600, 86_400
_STEPS = (60, 300, 900, _HOUR, 6 * _HOUR, _DAY, 7 * _DAY, 30 * _DAY)
_MOST_STEPS = 60
_SAME_END = 60.0


class Counts(BaseModel):
    faults: int = Field(description="Failures that began in the period: critical, or calling for the node to be out")
    warnings: int = Field(description="The lesser faults that began in it")
    gpu_hours_lost: float


class Totals(Counts):
    start: datetime
    end: datetime
    observed_hours: float = Field(description="The part of the period in which faults were recorded")
    partial: bool = Field(description="Recording began after the period did")
    mtbf_hours: float | None = Field(description="Of the fleet: observed hours for each failure")
    node_mtbf_hours: float | None = Field(description="Of one node: the fleet's, times today's number of nodes")
    mttr_seconds: float | None = Field(description="The mean length of the failures that ended in the period")


class Group(Counts):
    """The changes are None unless the whole of the period before was recorded."""

    name: str | None = Field(description="None where it is unknown")
    mttr_seconds: float | None
    faults_change: int | None
    warnings_change: int | None
    gpu_hours_lost_change: float | None


class WorstNode(Group):
    kinds: list[str] = Field(description="The commonest first")


class WorstCard(WorstNode):
    """Its name is its UUID, or else its slot."""

    node: str = Field(description="Where it last had a fault")
    sku: str | None


class WorstComponent(WorstNode):
    """A port, fan or power supply. Its name is its kind and its own name."""

    node: str


class Point(Counts):
    start: datetime
    observed: bool = Field(description="False if it ended before recording began")


class Rung(BaseModel):
    step: str = Field(description="`reset_gpu`, `reboot`, or `run` and a command's name")
    tried: int
    cured: int = Field(description="The faults that ended after it, with the node verified")


class Reliability(Totals):
    nodes: int
    open_faults: int = Field(description="Failures that have not ended, whenever they began")
    recorded_since: datetime | None
    previous: Totals | None = Field(description="The period before. None if none of it was recorded")
    by_kind: list[Group]
    by_sku: list[Group]
    by_rack: list[Group]
    by_driver: list[Group]
    worst_nodes: list[WorstNode]
    worst_cards: list[WorstCard]
    worst_components: list[WorstComponent]
    by_remedy: list[Rung] = Field(description="Of the faults that began in the period")
    left_to_person: int = Field(description="Those of them on which remedies were tried, and cured nothing")
    step_seconds: float
    series: list[Point]
    notes: list[str] = Field(description="What the figures may lack, as sentences")


class _Charged(NamedTuple):
    """A fault, and the time out of service that is charged to it. Where faults overlap, the earlier one has it."""

    record: FaultRecord
    out_from: float
    out_until: float
    is_counted: bool = True
    """False for all but one of the nodes in an outage. They add only their hours."""

    def gpu_hours(self, start: float, end: float) -> float:
        gpus = self.record.hardware.gpus if self.record.hardware else 0
        return gpus * max(min(self.out_until, end) - max(self.out_from, start), 0) / _HOUR


class _Period(NamedTuple):
    start: float
    end: float

    def counts(self, faults: Sequence[_Charged]) -> Counts:
        start, end = self
        began = [record.failure for record, _, _, counted in faults if counted and start <= record.start < end]
        lost = math.fsum([each.gpu_hours(start, end) for each in faults if each.out_until > each.out_from])
        return Counts(faults=sum(began), warnings=began.count(False), gpu_hours_lost=lost)

    def mttr(self, faults: Sequence[_Charged]) -> float | None:
        repairs = [
            record.end - record.start
            for record in _counted(faults)
            if record.failure and not (record.one_off or record.overruled)
            if record.end is not None and self.start <= record.end < self.end
        ]
        return fmean(repairs) if repairs else None

    def totals(self, faults: Sequence[_Charged], since: float, nodes: int) -> Totals:
        counts, hours = self.counts(faults), max(self.end - max(self.start, since), 0) / _HOUR
        # Those that were open when recording began did not come in the hours observed.
        observed = _Period(max(self.start, since), self.end).counts(faults).faults
        mtbf = hours / observed if hours and observed else None
        return Totals(
            **dict(counts),
            start=_moment(self.start),
            end=_moment(self.end),
            observed_hours=hours,
            partial=since > self.start,
            mtbf_hours=mtbf,
            node_mtbf_hours=mtbf * nodes if mtbf and nodes else None,
            mttr_seconds=self.mttr(faults),
        )


async def read_reliability(
    bus: Bus,
    seconds: float,
    now: float,
    rack_label: str | None = None,
    progress: Callable[[int, int | None], None] = lambda done, total: None,
) -> Reliability:
    """For the `seconds` up to `now`. The state is read first, since a fault leaves it only once it is in the log."""
    engine = await read_engine(bus)
    state = engine.state
    ended, skipped = await read_ended(bus, now - 2 * seconds, progress=progress)
    progress(0, None)
    records = [*ended, *await _with_hardware(bus, records_in(state), state)]
    renamed = {old: new for new, node in state.nodes.items() for old in node.aliases if old not in state.nodes}
    records = [
        each.model_copy(update={"node": renamed[each.node]}) if each.node in renamed else each for each in records
    ]
    notes = []
    if stored := await read_since(bus):
        since: float | None = max(stored.value.time, now - FAULTS_KEPT)
    else:
        since = min((record.end for record in (*ended, *state.unrecorded.values()) if record.end), default=None)
        notes.append("No engine has stored ended faults here, so some may be missing. Run `gpu-watchdog doctor`.")
    if skipped:
        pages = listing(((key, 1) for key in skipped), 60)
        notes.append(f"Faults are missing: these pages are damaged, or from a newer gpu-watchdog: {pages}.")
    if engine.leader is None:
        notes.append("No engine is running, so the latest faults and repairs may be missing.")
    labels = chain((node.labels for node in state.nodes.values()), (record.labels for record in records))
    if rack_label is not None and not any(rack_label in each for each in labels):
        notes.append(f'No node has the label "{rack_label}".')
    nodes = len(state.nodes.keys() - {FLEET})
    ladders = (node.ladder for node in state.nodes.values() if node.ladder and node.ladder.stage == "exhausted")
    given_up = {fault for ladder in ladders for fault in ladder.faults}
    return compute(
        records, seconds, now, since=since, nodes=nodes, rack_label=rack_label, notes=notes, given_up=given_up
    )


def records_in(state: State) -> list[FaultRecord]:
    """The faults that are open, or that wait to be written to the log."""
    adopt_incidents(state)
    return [*state.unrecorded.values(), *filter(None, map(record_of, state.faults.values()))]


async def _with_hardware(bus: Bus, records: list[FaultRecord], state: State) -> list[FaultRecord]:
    """The engine takes a few seconds to describe a fault's node, and an older one never does."""
    found = await read_hardware(bus, (each.node for each in records if not each.hardware), state.nodes)
    return [each if each.hardware else each.model_copy(update={"hardware": found[each.node]}) for each in records]


def compute(
    records: Iterable[FaultRecord],
    seconds: float,
    now: float,
    *,
    since: float | None,
    nodes: int,
    rack_label: str | None = None,
    notes: Sequence[str] = (),
    given_up: Container[str] = (),
) -> Reliability:
    """`since` is when recording began, or None if it has not. Of two records of one fault, the first counts.

    `given_up` has the ids of the open faults that the ladder has left to a person.
    """
    period, before = _Period(now - seconds, now), _Period(now - 2 * seconds, now - seconds)
    faults = _join_outages(_charge(_once_each(each for each in records if each.start < now), now), now)
    own = [each for each in faults if not each.record.outage]
    recorded = now if since is None else since
    compared = before if recorded <= before.start else None

    def by(name: Callable[[FaultRecord], str | None]) -> list[Group]:
        groups = (_group(key, some, period, compared) for key, some in _split(faults, lambda r: [name(r)]).items())
        return sorted(filter(_has_news, groups), key=lambda group: _rank(group, group.name))

    count = _count_steps(seconds)
    treated = [record for record, *_ in faults if record.tried and record.start >= period.start]
    return Reliability(
        **dict(period.totals(faults, recorded, nodes)),
        nodes=nodes,
        open_faults=sum(record.failure and _end(record) > now for record in _counted(faults)),
        recorded_since=None if since is None else _moment(since),
        previous=before.totals(faults, recorded, nodes) if recorded < before.end else None,
        by_kind=by(lambda record: record.kind),
        by_sku=by(_sku),
        by_rack=by(lambda record: rack_of(record.labels, rack_label)),
        by_driver=by(lambda record: record.hardware.driver if record.hardware else None),
        worst_nodes=_worst_nodes(own, period, compared),
        worst_cards=_worst_cards(own, period, compared),
        worst_components=_worst_components(own, period, compared),
        by_remedy=_by_remedy(treated),
        left_to_person=sum(not each.cured_by and (each.end is not None or each.id in given_up) for each in treated),
        step_seconds=seconds / count,
        series=_series(faults, period, count, recorded),
        notes=[*notes, *_uncounted(faults, period)],
    )


def rack_of(labels: Mapping[str, str], label: str | None = None) -> str | None:
    if label is None and "rack" not in labels:
        racks = (name for name in labels if name.lower().endswith("rack") and not name.lower().endswith("track"))
        label = min(racks, default=None)
    return labels.get("rack" if label is None else label) or None


def _once_each(records: Iterable[FaultRecord]) -> list[FaultRecord]:
    """An engine that starts afresh replays the history, and finds the same faults under new ids.

    Those begin within moments of the originals, and a fault that comes back so soon is never a new one. A replay may
    also run several faults together. Then only the part that outlasts those on record is new.
    """
    kept: dict[str, FaultRecord] = {}
    starts: dict[tuple[object, int], float] = {}
    last_end: defaultdict[object, float] = defaultdict(float)
    for record in (record for record in records if record.id not in kept):
        parts = (*record.cards, *record.components)
        alike, slot = (record.node, record.kind, record.failure, *parts), int(record.start // SETTLE)
        near = (starts.get((alike, slot + offset), math.inf) for offset in (-1, 0, 1))
        if all(abs(start - record.start) >= SETTLE for start in near):
            kept[record.id], starts[alike, slot] = record, record.start
        elif _end(record) > last_end[alike] + _SAME_END:
            kept[record.id] = record.model_copy(update={"start": last_end[alike]})
        last_end[alike] = max(last_end[alike], _end(record))
    return list(kept.values())


def _charge(records: Iterable[FaultRecord], now: float) -> list[_Charged]:
    faults = []
    out_until: dict[str, float] = {}
    for record in sorted(records, key=lambda record: record.start):
        start = end = max(record.start, out_until.get(record.node, record.start))
        if record.takes_node_out:
            out_until[record.node] = end = max(start, min(_end(record), now))
        faults.append(_Charged(record, start, end))
    return faults


def _join_outages(faults: Sequence[_Charged], now: float) -> list[_Charged]:
    """An outage is one fault, and the last node to recover stands for it.

    A node that is still faulty long after most have recovered has a fault of its own.
    """
    changed = {}
    for members in _split(faults, lambda record: [record.outage] if record.outage else []).values():
        over = median_high(min(_end(each.record), now) for each in members) + WAVE_LENGTH
        shared = {each.record.id: _end(each.record) for each in members if min(_end(each.record), now) <= over}
        last = max(shared, key=shared.__getitem__)
        for each in members:
            key = each.record.id
            update = {"kind": OUTAGE} if key in shared else {"outage": None}
            is_counted = key == last or key not in shared
            changed[key] = each._replace(record=each.record.model_copy(update=update), is_counted=is_counted)
    return [changed.get(each.record.id, each) for each in faults]


def _counted(faults: Iterable[_Charged]) -> Iterable[FaultRecord]:
    return (each.record for each in faults if each.is_counted)


def _end(record: FaultRecord) -> float:
    return math.inf if record.end is None else record.end


def _sku(record: FaultRecord) -> str | None:
    return record.sku or (record.hardware.sku if record.hardware else None)


def _split(
    faults: Iterable[_Charged], names: Callable[[FaultRecord], Iterable[str | None]]
) -> dict[str | None, list[_Charged]]:
    groups = defaultdict(list)
    for fault in faults:
        for name in names(fault.record):
            groups[name].append(fault)
    return groups


def _group(name: str | None, faults: Sequence[_Charged], period: _Period, before: _Period | None) -> Group:
    counts, old = period.counts(faults), before.counts(faults) if before else None
    return Group(
        **dict(counts),
        name=name,
        mttr_seconds=period.mttr(faults),
        faults_change=counts.faults - old.faults if old else None,
        warnings_change=counts.warnings - old.warnings if old else None,
        gpu_hours_lost_change=counts.gpu_hours_lost - old.gpu_hours_lost if old else None,
    )


def _has_news(group: Group) -> bool:
    return any(value for name, value in group if name != "name")


def _rank(counts: Counts, name: str | None) -> tuple[int, float, int, str]:
    """The worst first."""
    return -counts.faults, -counts.gpu_hours_lost, -counts.warnings, name or ""


def _worst(groups: Mapping[str | None, list[_Charged]], period: _Period, before: _Period | None) -> list[Group]:
    counts = {name: period.counts(faults) for name, faults in groups.items()}
    faulty = (name for name, each in counts.items() if each.faults or each.warnings or each.gpu_hours_lost)
    names = sorted(faulty, key=lambda name: _rank(counts[name], name))[:WORST]
    return [_group(name, groups[name], period, before) for name in names]


def _worst_nodes(faults: Sequence[_Charged], period: _Period, before: _Period | None) -> list[WorstNode]:
    nodes = _split(faults, lambda record: [record.node])
    return [WorstNode(**dict(each), kinds=_kinds(nodes[each.name], period)) for each in _worst(nodes, period, before)]


def _worst_cards(faults: Sequence[_Charged], period: _Period, before: _Period | None) -> list[WorstCard]:
    """A UUID follows its card to another node. A slot, such as 0000:3b:00.0, means nothing without its node."""
    cards = _split(faults, lambda record: (f"{card}\n{record.node}" if ":" in card else card for card in record.cards))
    rows = []
    for group in _worst(cards, period, before):
        own = cards[group.name]
        latest, group.name = own[-1].record, str(group.name).partition("\n")[0]
        rows.append(WorstCard(**dict(group), kinds=_kinds(own, period), node=latest.node, sku=_sku(latest)))
    return rows


def _worst_components(faults: Sequence[_Charged], period: _Period, before: _Period | None) -> list[WorstComponent]:
    parts = _split(faults, lambda record: (f"{slot}\n{record.node}" for slot in record.components))
    rows = []
    for group in _worst(parts, period, before):
        own = parts[group.name]
        latest = own[-1].record
        group.name = latest.components[str(group.name).removesuffix(f"\n{latest.node}")]
        rows.append(WorstComponent(**dict(group), kinds=_kinds(own, period), node=latest.node))
    return rows


def _kinds(faults: Iterable[_Charged], period: _Period) -> list[str]:
    kinds = Counter(record.kind for record, *_ in faults if _end(record) >= period.start)
    return [kind for kind, _ in kinds.most_common()]


def _by_remedy(records: Sequence[FaultRecord]) -> list[Rung]:
    tried = Counter(step for record in records for step in record.tried)
    cured = Counter(record.cured_by for record in records)
    steps = sorted(tried, key=lambda step: (step != "reset_gpu", step != "reboot", step))
    return [Rung(step=step, tried=tried[step], cured=cured[step]) for step in steps]


def _count_steps(seconds: float) -> int:
    """A week has 28 of 6 hours, and a month one for each day."""
    counts = (max(round(seconds / step), 1) for step in _STEPS)
    return next((count for count in counts if count <= _MOST_STEPS), _MOST_STEPS)


def _series(faults: Sequence[_Charged], period: _Period, count: int, since: float) -> list[Point]:
    edges = [*(period.start + (period.end - period.start) * index / count for index in range(count)), period.end]
    steps: list[list[_Charged]] = [[] for _ in range(count)]
    for each in faults:
        for step in steps[max(bisect(edges, each.record.start) - 1, 0) : bisect(edges, each.out_until)]:
            step.append(each)
    return [
        Point(**dict(_Period(start, end).counts(within)), start=_moment(start), observed=end > since)
        for (start, end), within in zip(pairwise(edges), steps, strict=True)
    ]


def _uncounted(faults: Iterable[_Charged], period: _Period) -> list[str]:
    out = (record for record, start, end, _ in faults if end > max(start, period.start))
    nodes = {record.node for record in out if not (record.hardware and record.hardware.gpus)}
    return [f"The GPU-hours leave out {plural(len(nodes), 'node')} whose number of GPUs is unknown."] if nodes else []


def _moment(time: float) -> datetime:
    return datetime.fromtimestamp(time, UTC)
