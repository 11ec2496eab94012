"""The step: `(state, input, now) -> decisions`. The live engine and `check` both run this and nothing else."""

import json
from collections.abc import Sequence
from hashlib import blake2b

from gpu_watchdog.config.engine import EngineSettings
from gpu_watchdog.engine.core import (
    actions,
    commands,
    cordons,
    evidence,
    faults,
    inputs,
    labels,
    likely_causes,
    machines,
    maintenance,
    matches,
    nodes,
    notices,
    overrides,
    remediation,
    remedy_limits,
    renames,
    rung_results,
    rung_stages,
    scheduler_calls,
)
from gpu_watchdog.engine.core.judge import Judge, Meter
from gpu_watchdog.engine.core.world import Kind, World
from gpu_watchdog.model.events import conditions
from gpu_watchdog.model.events.base import Event, PastEvent
from gpu_watchdog.model.events.catalog import CATALOG, channel_of, cleared_by
from gpu_watchdog.model.events.decisions import ActionFailed
from gpu_watchdog.model.state import State
from gpu_watchdog.model.subjects import FLEET
from gpu_watchdog.model.text import one_line
from gpu_watchdog.rules.rule import Rule

# An agent resends only the event it was last sending, so a short memory covers any outage.
REMEMBERED_IDS = 32
_MAX_RECENT = 64


class Core:
    """Changes `state` in place. Ids come from `seed`, so equal inputs give equal decisions.

    Only the live engine gives a `meter`, which limits the rules' time.
    """

    def __init__(
        self,
        state: State,
        settings: EngineSettings,
        rules: Sequence[Rule],
        seed: str,
        meter: Meter | None = None,
    ) -> None:
        faults.adopt_incidents(state)
        self.world = World(state, settings, seed)
        self._is_live = False
        self.judge = Judge(self.world, meter or Meter())
        self.use_rules(rules)
        for key, notice in list(state.notices.items()):
            if notice.receiver not in settings.destinations:
                notices.remove(self.world, key)
        for key in [key for key in state.told if key.rpartition("\n")[2] not in settings.receivers]:
            state.told.remove(key)

    def use_rules(self, rules: Sequence[Rule]) -> None:
        self.judge.use(rules)

    def step(self, given: inputs.Input, now: float) -> list[Event]:
        world = self.world
        is_first, world.now = not world.now, now
        if is_first:
            matches.allow_for_outage(world)
            actions.allow_for_outage(world)
        # Again once the backlog is read, since that is replayed at the times of its events.
        if is_first or (isinstance(given, inputs.Tick) and not self._is_live):
            self._is_live = isinstance(given, inputs.Tick)
            rung_stages.allow_for_outage(world, actions.AFTER_RESTART)
        decisions: list[Event] = []
        while due := world.timers.pop(now):
            self._wake(*due)
            self._cascade(decisions)
        self._take(given)
        self._cascade(decisions)
        while isinstance(given, inputs.Tick) and (
            world.unsettled or world.budget.changed or remediation.has_turns(world)
        ):
            cordons.settle(world)
            self._cascade(decisions)
        return decisions

    def _take(self, given: inputs.Input) -> None:
        world = self.world
        match given:
            case Event() if not labels.defer(world, given):
                self._receive(given)
            case inputs.Tick():
                labels.release_overdue(world)
                if self.judge.is_adopting:
                    _adopt_guards(world, self.judge.rules)
                    remedy_limits.adopt_settings(world)
                    notices.remember_pagers(world)
                    self.judge.go_on_adopting()
            case inputs.Labels():
                labels.read(world, given)
            case inputs.Done():
                scheduler_calls.done(world, given)
            case inputs.Draining():
                scheduler_calls.draining(world, given)
            case inputs.Roster():
                nodes.roster(world, given)
            case inputs.Failed():
                scheduler_calls.failed(world, given)
            case inputs.Surveyed():
                scheduler_calls.surveyed(world, given)
            case inputs.Ran(node, key, error) if name := world.record_of(node):
                rung_results.from_command(world, name, key, error)
                actions.end(world, name, key, "failed" if error else "done", error or "")
            case inputs.Delivered():
                notices.delivered(world, given)
            case inputs.OwnersFound():
                notices.owners_found(world, given)
            case inputs.Undeliverable(receiver, error, retrying):
                error = one_line(error)
                world.decide(ActionFailed(node=FLEET, action="notify", target=receiver, error=error, retrying=retrying))
            case inputs.Described():
                faults.described(world, given.hardware)
            case inputs.Recorded():
                for key in given.faults:
                    world.state.unrecorded.remove(key)
            case inputs.Published():
                for key in given.events:
                    world.state.unpublished.remove(key)
            case inputs.Noticed():
                world.decide(given.finding)
            case inputs.Heartbeats():
                nodes.heartbeats(world, given)

    def _receive(self, event: Event) -> None:
        world, known = self.world, self.world.state.nodes
        is_command = channel_of(event.type) == "commands"
        if is_command:
            name = world.record_of(event.node)
            event = event.model_copy(update={"data": event.data | {"node": name or event.node}})
        else:
            renames.adopt(world, name := event.node)
        if name is None and event.type == "hold.requested":
            # It may be powered down, or have no agent yet.
            world.enrol(name := event.node, None).stopped = True
            world.recount(name)
        # Other commands may name a node that does not exist, and must not make one.
        name = name or FLEET
        digest = blake2b(event.id.encode(), digest_size=8).hexdigest()
        if name in known and digest in known[name].seen:
            return
        node = world.enrol(name, None if is_command else _agents_labels(event))
        if is_command:
            commands.apply(world, event)
        elif not event.data.get("drill"):
            overrides.follow_twins(world, event)
            machines.hear(world, event)
        node.seen.append(digest)
        del node.seen[:-REMEMBERED_IDS]
        self._observe(event)
        if event.type == "agent.stopped" and name in known:
            nodes.review(world, name)

    def _observe(self, event: Event) -> None:
        world, name = self.world, event.node
        if name != FLEET and name not in world.state.nodes:
            if event.type == "node.retired":
                with nodes.recalled(world, event):
                    self.judge.event(event)
            return
        node = world.enrol(name, None)
        shared = len(node.senders) > 1 and event.sender is not None
        if event.source != "/engine" and not shared:
            overrides.follow_restarts(world, event)
            maintenance.follow(world, event)
        if levels := conditions.levels_in(event):
            node.over_limit = False
            if node.remedies != levels.remedies and node.cordon:
                world.unsettled[name] = None
            node.remedies = levels.remedies
            if not shared:
                machines.compare(world, event, levels)
            if levels.recent is not None:
                self._catch_up(event, levels.recent, shared)
        if node.excused:
            machines.end_excuses(node, event, levels, shared)
        moved = machines.on_new_cards(node, event, levels) if node.conditions and not shared else ()
        raised, cleared = conditions.follow(node.conditions, event, shared)
        for cause in cleared:
            node.excused.pop(conditions.key_of(cause), None)
        if event.source == "/engine":
            world.recount(name)
        if node.matches:
            evidence.apply(world, event, cleared, levels, shared)
        if "request" in event.data:
            _answered(world, event)
        if node.ladder:
            world.unsettled[name] = None
        if event.type == "device.replaced" and event.slot:
            for rule in self.judge.rules:
                world.state.tallies.remove(rule.group_at(name, event.slot))
        if not cleared_by(event.type):
            self.judge.event(event)
        for cause in moved:
            self.judge.event(cause)
        if raised:
            self.judge.conditions(name, raised)
            likely_causes.follow(world, name, raised)
        if levels:
            machines.listed(world, name, levels)

    def _catch_up(self, listing: Event, recent: list[PastEvent], shared: bool) -> None:
        """Of the one-off events that were missed, only those still matter that keep a node out until it is fixed."""
        missed = machines.take_missed(self.world.state.nodes[listing.node], listing)
        for past in recent[-_MAX_RECENT:]:
            if past.type not in CATALOG or channel_of(past.type) != "events" or cleared_by(past.type):
                continue
            event = past.as_event(listing)
            if not shared:
                evidence.apply_past(self.world, event)
            _answered(self.world, event)
            if past.agentseq in missed:
                self.judge.event(event, _outlasts_its_event)

    def _cascade(self, decisions: list[Event]) -> None:
        """Rules see decisions here, not by way of the bus, so that a replay of the events decides the same."""
        world = self.world
        while world.decided or world.relabeled:
            if world.decided:
                event, world.chain = world.decided.popleft()
                decisions.append(event)
                self._observe(event)
            else:
                labels.follow_change(world, self.judge, *world.relabeled.popitem())
            world.chain = frozenset()

    def _wake(self, kind: Kind, key: str) -> None:
        world, state = self.world, self.world.state
        if kind == "incident":
            matches.announce(world, key)
        elif kind == "fault":
            faults.wake(world, key)
        elif kind == "node":
            if key in state.nodes:
                world.unsettled[key] = None
                matches.wake(world, key)
                machines.wake(world, key)
                overrides.wake(world, key)
                nodes.review(world, key)
        else:
            table = state.tables[kind]
            if key not in table or table[key].expires is None:
                return
            if table[key].expires > world.now:
                world.timers.set(kind, key, table[key].expires)
            elif kind == "silences":
                commands.end_silence(world, key)
            else:
                table.remove(key)


def _agents_labels(event: Event) -> dict[str, str] | None:
    """A drill has the engine's own. Another publisher that gives none does not mean that the node has none."""
    given = None if event.data.get("drill") else event.data.get("labels")
    return given if given or event.sender or event.type.startswith("agent.") else None


def _answered(world: World, event: Event) -> None:
    rung_results.from_node(world, event)
    actions.answered(world, event)


def _adopt_guards(world: World, rules: Sequence[Rule]) -> None:
    """They are stored for readers too, who have the bus but not the engine's configuration."""
    state = world.state
    guards = world.settings.model_dump_json(include={"max_cordoned", "max_cordoned_per", "dry_run"})
    before = state.memos.get("settings")
    if before is None or before.value != guards:
        world.remember("settings", guards)
    if before and json.loads(before.value)["dry_run"] and not world.settings.dry_run:
        # What a dry run recorded counts towards nothing, and holds no place in the budget.
        on_cordons = tuple(f"{rule.spec.name} " for rule in rules if rule.spec.event == "node.cordoned")
        for key in [key for key in state.tallies if f"{key} ".startswith(on_cordons)]:
            state.tallies.remove(key)
        for name, node in state.nodes.items():
            if node.cordon and node.cordon.phase == "reserved":
                cordons.move(world, name, None)


def _outlasts_its_event(rule: Rule) -> bool:
    return rule.policy.takes_node_out and (rule.policy.manual or bool(rule.policy.until))
