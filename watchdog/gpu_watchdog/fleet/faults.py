"""The open faults and outbreaks, as `status`, `explain` and the page show them."""

from collections.abc import Container, Iterable
from datetime import UTC, datetime

from gpu_watchdog.bus.port import Bus
from gpu_watchdog.engine.core.fault_text import Summary, step_for_outbreak
from gpu_watchdog.engine.core.faults import adopt_incidents
from gpu_watchdog.engine.core.status_text import FOREIGN, OUTAGE, is_moot
from gpu_watchdog.engine.core.world import World
from gpu_watchdog.fleet.remedies import RemedyView, readers_world, view_remedy
from gpu_watchdog.model.allocations import Allocation
from gpu_watchdog.model.base import Model
from gpu_watchdog.model.events.base import SEVERITIES, Severity
from gpu_watchdog.model.faults import Fault, is_outbreak, scope_of, waves
from gpu_watchdog.model.state import State
from gpu_watchdog.model.subjects import FLEET
from gpu_watchdog.store.records import read_some

_UNTRIED = ("would cordon", "waiting for budget", "running a command", "would run a command", OUTAGE)


class FaultView(Model):
    id: str
    node: str
    kind: str
    severity: Severity
    since: datetime
    rule: str
    cause: str
    symptoms: list[str]
    slots: list[str]
    """The GPUs or components that had the cause."""
    cordon: str | None
    takes_jobs: bool
    silenced: bool
    flapping: bool
    next_step: str | None
    ends: str | None
    incidents: list[str]
    outbreak: str | None = None
    remedy: RemedyView | None = None

    @property
    def needs_person(self) -> bool:
        return self.remedy is not None and self.remedy.needs_person


class OutbreakView(Model):
    id: str
    kind: str
    scope: str
    severity: Severity
    since: datetime
    nodes: list[str]
    taking_jobs: list[str]
    needing_person: list[str]
    cause: str
    """Of its worst fault, as are the next two."""
    rule: str
    next_step: str | None


Views = tuple[list[FaultView], list[OutbreakView]]


async def read_faults(bus: Bus, state: State, now: float) -> Views:
    """Looks up in the scheduler's view those nodes that seem to take jobs."""
    faults, outbreaks = list_faults(state, now)
    names = sorted({each.node for each in faults if each.takes_jobs})
    found = await read_some(bus, "allocations", names, Allocation)
    cordoned = {name for name, stored in found.items() if stored.value.cordoned}
    return list_faults(state, now, cordoned) if cordoned else (faults, outbreaks)


def on_node(views: Views, node: str) -> Views:
    faults = [each for each in views[0] if each.node == node]
    return faults, [each for each in views[1] if any(fault.outbreak == each.id for fault in faults)]


def remedy_among(faults: Iterable[FaultView]) -> RemedyView | None:
    """A node has one ladder, whatever the number of its faults."""
    return next((fault.remedy for fault in faults if fault.remedy), None)


def list_faults(state: State, now: float, cordoned: Container[str] = ()) -> Views:
    """Those whose nodes still take jobs first, then those that the ladder has left to a person, then the worst.

    `cordoned` is the scheduler's word. An engine in a dry run, or out of budget, does not notice a person's cordon.
    """
    adopt_incidents(state)
    lasting = [each for each in state.faults.values() if any(one.ended is None for one in each.symptoms)]
    outbreaks = {wave: faults for wave, faults in waves(lasting).items() if is_outbreak(faults)}
    world = readers_world(state, now) if lasting else None
    views = [_view(state, world, each, each.wave if each.wave in outbreaks else None, now) for each in lasting]
    for view in (view for view in views if view.node in cordoned):
        view.takes_jobs, view.cordon = False, FOREIGN if view.cordon in _UNTRIED else view.cordon
    views.sort(
        key=lambda each: (
            not each.takes_jobs,
            not each.needs_person,
            -SEVERITIES.index(each.severity),
            each.node,
            each.since,
        )
    )
    found = []
    for wave in dict.fromkeys(view.outbreak for view in views if view.outbreak):
        own = [view for view in views if view.outbreak == wave]
        worst = max(own, key=lambda view: SEVERITIES.index(view.severity))
        found.append(
            OutbreakView(
                id=wave,
                scope=scope_of(outbreaks[wave], (each.labels for name, each in state.nodes.items() if name != FLEET)),
                since=min(view.since for view in own),
                nodes=sorted({view.node for view in own}),
                taking_jobs=sorted({view.node for view in own if view.takes_jobs}),
                needing_person=sorted({view.node for view in own if view.needs_person}),
                next_step=step_for_outbreak(worst.next_step),
                **worst.model_dump(include={"kind", "severity", "cause", "rule"}),
            )
        )
    return views, found


def _view(state: State, world: World | None, fault: Fault, outbreak: str | None, now: float) -> FaultView:
    # One that has just ended is held back only from messages.
    symptoms = [each.model_copy(update={"settles": None}) if each.settles else each for each in fault.symptoms]
    summary = Summary(state, fault, symptoms)
    cause = summary.cause
    alike = [each for each in symptoms if each.ended is None and each.kind == cause.kind and each.role != "effect"]
    return FaultView(
        id=fault.id,
        node=fault.node,
        kind=cause.kind,
        severity=summary.severity,
        since=datetime.fromtimestamp(round(summary.opened), UTC),
        rule=cause.rule,
        cause=summary.message,
        symptoms=summary.symptoms,
        slots=list(dict.fromkeys(slot for each in (cause, *alike) for slot in each.slots)),
        cordon="no scheduler"
        if summary.service and is_moot(state, state.nodes[fault.node].cordon)
        else summary.service,
        takes_jobs=summary.takes_jobs,
        silenced=all(state.is_silenced(fault.node, each.policy.rule) for each in summary.matches),
        flapping=bool(fault.quiet),
        next_step=summary.next_step,
        ends=summary.ends(now) or None,
        incidents=[each.incident for each in symptoms if each.ended is None],
        outbreak=outbreak,
        remedy=view_remedy(world, fault.node, summary) if world and summary.takes_node_out else None,
    )
