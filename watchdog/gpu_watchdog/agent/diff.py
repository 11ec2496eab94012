"""Turns snapshots into events, by running each signal against the stored state.

Most polls differ from the last only in their gauges: such as temperatures and clocks. Once the other readings have
been the same twice and no timer is pending, only the signals whose gauges have changed are run. Components, such as
ports, are read at their own pace, and their signal is run once for each reading.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import compress
from operator import attrgetter, ne

from gpu_watchdog import signals
from gpu_watchdog.config.agent import AgentSettings
from gpu_watchdog.model.events.base import MAX_EVENT_BYTES, Event, EventData, Levels, OpenCondition, PastEvent, Priority
from gpu_watchdog.model.events.conditions import follow
from gpu_watchdog.model.events.devices import DeviceRemoved
from gpu_watchdog.model.events.lifecycle import AgentRestated, NodeRebooted
from gpu_watchdog.model.snapshot import ComponentReading, GpuReading, Snapshot
from gpu_watchdog.probes.pci import is_other_device
from gpu_watchdog.signals import devices, driver, memory, pcie, resets, sharing
from gpu_watchdog.signals.base import GAUGES, GpuPoll, NodePoll, Signal, TopicPoll
from gpu_watchdog.signals.devices import SHORTFALL
from gpu_watchdog.signals.state import DiffState, Slot, Topic

SIGNALS: dict[str, Signal] = dict(zip(signals.TOPICS, (module.SIGNAL for module in signals.modules()), strict=True))
MAX_RECENT = 64
_gauges, _facts = attrgetter(*GAUGES), attrgetter(*GpuReading.model_fields.keys() - GAUGES)
_of_node = attrgetter(*Snapshot.model_fields.keys() - {"gpus", "components"})


class NodeDiff:
    """Every event of the agent passes through `record`, so `state.conditions` is what a reader of them would hold.

    Unless `debounce`, a problem is raised at once, which suits a caller that polls only once.
    """

    def __init__(self, settings: AgentSettings, state: DiffState, debounce: bool = True) -> None:
        self.state = state
        self._settings = settings
        self._debounce = debounce
        self._starting = True
        self._answering: list[str] = []
        self.components: dict[str, list[ComponentReading]] = {}
        """The latest reading of each topic."""
        self.checked: set[str] = set()
        """The checks that have had a result."""
        self._last: Snapshot | None = None
        self._steady = False
        self.state_changed = True
        """False if the last poll is known to have changed nothing in `state` but `looked_at`."""

    def boot(self, boot_id: str | None, now: float) -> list[Event]:
        previous, self.state.boot_id = self.state.boot_id, boot_id or self.state.boot_id
        if previous in (None, self.state.boot_id):
            return []
        for slot in self.state.slots.values():
            slot.counters, slot.doubts, slot.owners, slot.idle_since = {}, {}, [], None
            slot.uptime, slot.reset_at, slot.pcie.retrained, slot.streaks = None, None, True, {}
        for part in (part for topic in self.state.topics.values() for part in topic.parts.values()):
            part.counters, part.doubts = {}, {}
        self.state.recent = {}
        return self.record([NodeRebooted(node=self._settings.node)], now)

    def is_at_rest(self, snapshot: Snapshot) -> bool:
        """Whether `poll` would look only at gauges and components."""
        return self._steady and _moved_gauges(self._last, snapshot) is not None

    def resets(self, snapshot: Snapshot) -> list[str]:
        """The GPUs for which `poll` would give `device.reset`."""
        known = ((self.state.slots.get(each.slot), each) for each in snapshot.gpus if not each.lost)
        return [each.slot for slot, each in known if slot and resets.evidence(slot, each)]

    def has_new_errors(self, snapshot: Snapshot) -> bool:
        """Whether `poll` would find uncorrected errors, which the kernel log may show to be contained."""
        return any(memory.has_new_uncorrected(self.state.slots.get(each.slot), each) for each in snapshot.gpus)

    def poll(self, snapshot: Snapshot, now: float) -> list[Event]:
        """The snapshot is compared with the next one, so it must not be edited afterwards."""
        moved = _moved_gauges(self._last, snapshot)
        events, repeated = [], moved is not None
        steady = repeated and self._steady
        counting = any(slot.streaks for slot in self.state.slots.values())
        if not steady:
            events = self.record(self._changes(snapshot, now), now)
        elif moved := set(GAUGES) if counting else moved:
            awake = [signal for signal in SIGNALS.values() if not moved.isdisjoint(signal.gauges)]
            events = self.record(self._of_each_gpu(awake, snapshot, now), now)
        if not steady or moved:
            self._steady = repeated and not events and not any(map(_is_waiting, self.state.slots.values()))
        self.state_changed = not (steady and self._steady)
        for name, readings in snapshot.components.items():
            events += self._read_components(name, readings, snapshot, now)
        self._last, self.state.looked_at = snapshot, now
        self._starting = self._starting and snapshot.driver is not None
        return events

    def stop_watching(self) -> None:
        """Stop listing the last poll's GPUs and components as answering."""
        self._answering, self.components, self._steady = [], {}, False

    def record(self, changes: Iterable[EventData], now: float) -> list[Event]:
        """Complete each change with labels, owners and levels, and apply it before asking for the next."""
        events = []
        for data in changes:
            data.labels, self._steady = self._settings.labels, False
            if data.gpu and not data.owners and data.next_step():
                slot = self.state.slots.get(data.gpu.pci or data.gpu.uuid or "")
                data.owners = slot.owners if slot else []
            self.state.sequence += 1
            event = self._signed(data, now)
            follow(self.state.conditions, event)
            if isinstance(data, Levels):
                event = self._with_levels(data, now)
            elif not data.cleared_by and data.importance() > Priority.ROUTINE:
                self._remember(event)
            events.append(event)
        return events

    def open_conditions(self, brief: bool = False) -> list[OpenCondition]:
        return [
            OpenCondition(
                condition=key,
                type=cause.type,
                since=cause.time,
                data={
                    name: value
                    for name, value in cause.data.items()
                    if name not in ("node", "labels", "condition") and not (brief and name in ("owners", "output"))
                },
            )
            for key, cause in self.state.conditions.items()
        ]

    def _read_components(
        self, name: str, readings: list[ComponentReading], snapshot: Snapshot, now: float
    ) -> list[Event]:
        topic, detect = self.state.topics.setdefault(name, Topic()), SIGNALS[name].components
        assert detect
        before = topic.model_dump_json()
        poll = TopicPoll(self._settings, self.state, topic, readings, snapshot, now, self._debounce)
        events = self.record(detect(poll), now)
        self.state_changed |= topic.model_dump_json() != before
        for reading in readings:
            reading.watched = reading.component.slot in topic.parts
        self.components[name] = readings
        return events

    def _working_components(self) -> Iterator[str]:
        for name, readings in self.components.items():
            for slot in (each.component.slot for each in readings if each.working and each.watched):
                part = self.state.topics[name].parts.get(slot)
                if part and part.doubts.keys() <= self.state.conditions.keys():
                    yield slot

    def _signed(self, data: EventData, now: float) -> Event:
        event = Event.of(data, now)
        event.agentid, event.bootid, event.agentseq = self.state.agent_id, self.state.boot_id, self.state.sequence
        return event

    def _remember(self, event: Event) -> None:
        recent = self.state.recent
        kind = " ".join(str(event.data.get(name, "")) for name in ("code", "kind", "level", "name", "request"))
        data = {name: value for name, value in event.data.items() if name not in ("node", "labels", "owners", "output")}
        recent.pop(key := f"{event.type} {event.slot} {kind}", None)
        recent[key] = PastEvent(type=event.type, time=event.time, agentseq=self.state.sequence, data=data)
        if len(recent) > MAX_RECENT:
            commonest = Counter(each.type for each in recent.values()).most_common(1)[0][0]
            del recent[next(key for key, each in recent.items() if each.type == commonest)]

    def _with_levels(self, data: EventData, now: float) -> Event:
        # A GPU with a problem that is still being debounced is left out.
        answering = [
            name for name in self._answering if self.state.slots[name].doubts.keys() <= self.state.conditions.keys()
        ]
        levels = {
            "answering": answering,
            "components": list(self._working_components()) or None,
            "cards": {name: uuid for name in self._answering if (uuid := self.state.slots[name].gpu.uuid)},
            "checks": {
                name: name in self.checked for name, each in self._settings.checks.items() if not each.on_request
            },
            "remedies": self._settings.remedies.allowed,
            "recent": list(self.state.recent.values()) if isinstance(data, AgentRestated) else None,
        }
        for brief in (False, True):
            event = self._signed(data.model_copy(update=levels | {"conditions": self.open_conditions(brief)}), now)
            if len(event.model_dump_json().encode()) <= MAX_EVENT_BYTES:
                return event
        # A partial list would clear the other conditions.
        return self._signed(data, now)

    def _changes(self, snapshot: Snapshot, now: float) -> Iterator[EventData]:
        poll = NodePoll(self._settings, self.state, snapshot, _answering(snapshot), self._starting)
        self._answering = [reading.slot for reading in poll.answering]
        yield from upgrade(self.state, self._settings.node)
        if snapshot.driver:
            yield from driver.unavailable(self.state, snapshot.driver, self._settings)
        # These give each GPU its slot in the state, and its events their owners.
        yield from devices.present(poll)
        yield from devices.skus(poll)
        for reading in poll.answering:
            sharing.remember_owners(self.state.slots[reading.slot], reading.owners, now)
        yield from self._of_each_gpu(SIGNALS.values(), snapshot, now)
        yield from (event for signal in SIGNALS.values() for detect in signal.node for event in detect(poll))

    def _of_each_gpu(self, chosen: Iterable[Signal], snapshot: Snapshot, now: float) -> Iterator[EventData]:
        detectors = [detect for signal in chosen for detect in signal.each_gpu]
        for reading in _answering(snapshot) if detectors else ():
            slot = self.state.slots[reading.slot]
            poll = GpuPoll(self._settings, self.state, slot, snapshot, now, self._debounce, reading)
            yield from (event for detect in detectors for event in detect(poll))


def _answering(snapshot: Snapshot) -> list[GpuReading]:
    return list({reading.slot: reading for reading in snapshot.gpus if not reading.lost}.values())


def _moved_gauges(last: Snapshot | None, snapshot: Snapshot) -> set[str] | None:
    """The gauges that have changed on any GPU, or None if anything else has."""
    if last is None or _of_node(last) != _of_node(snapshot) or len(last.gpus) != len(snapshot.gpus):
        return None
    moved: set[str] = set()
    for was, now in zip(last.gpus, snapshot.gpus, strict=True):
        if was is not now:
            # The signals need only the class of load, not the exact utilisation.
            if _facts(was) != _facts(now) or pcie.load(was) != pcie.load(now):
                return None
            moved.update(compress(GAUGES, map(ne, _gauges(was), _gauges(now))))
    return moved


def _is_waiting(slot: Slot) -> bool:
    """Whether more polls, or more time, could change something although the readings stay as they are."""
    timed = slot.idle_since or slot.reset_at or slot.pcie.steady
    return bool(slot.doubts or timed or any(counter.unsent for counter in slot.counters.values()))


def upgrade(state: DiffState, node: str) -> Iterator[EventData]:
    """Corrects the state that release cf6fb05 stored, which has no `gpu_count`."""
    if state.gpu_count is not None:
        return
    for name, slot in list(state.slots.items()):
        if is_other_device(slot.gpu.sku or ""):
            del state.slots[name]
            yield DeviceRemoved(node=node, gpu=slot.gpu)
    state.gpu_count = len({slot.gpu.uuid or name for name, slot in state.slots.items()})
    # That release counted a failing GPU twice if both the driver and the PCI bus showed it. Where the bus is listed,
    # every GPU has a slot, and the stored shortfall is not needed.
    if (cause := state.conditions.get(SHORTFALL)) and not any(slot.on_bus for slot in state.slots.values()):
        state.gpu_count = max(state.gpu_count, cause.data["expected"])
