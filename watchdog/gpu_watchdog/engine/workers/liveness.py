"""Follows the nodes' heartbeats: which have stopped or resumed, and which agents are reading their GPUs.

A heartbeat is new when its revision is, so no clocks are compared. A node whose events the bus refuses is as good as
silent, since its faults cannot be heard of.
"""

import asyncio
import math
import time
from collections.abc import Mapping
from typing import NamedTuple

from gpu_watchdog.bus.port import Bus, Record
from gpu_watchdog.engine.core.inputs import Heartbeats
from gpu_watchdog.engine.core.machines import is_ahead
from gpu_watchdog.engine.core.nodes import is_new_silence, why_gone
from gpu_watchdog.engine.worker_channel import WorkerChannel
from gpu_watchdog.engine.workers.node_requests import NodeRequests
from gpu_watchdog.model.records import Heartbeat
from gpu_watchdog.model.state import SILENT, NodeState
from gpu_watchdog.model.subjects import FLEET, escape, unescape
from gpu_watchdog.store.records import decode

PATIENCE = 10
"""Times `silent_after`: for a node that may be joining or leaving."""


class _Last(NamedTuple):
    revision: int
    beaten: float
    heard: float
    """As `beaten`, but a heartbeat counts only if the node's events get through."""
    content: int
    compared: bool = False
    """Whether the engine is known to have read the events that this content speaks of."""
    allowed: float = 0
    recorded: int = 0
    """Counts down from 2 once the node has no record: a retired node's last heartbeat may be in the next reading."""
    refused: str | None = None
    was_silent: bool = False


class HeartbeatWatch:
    """Compares each reading of the heartbeats with the last. Silence is timed from the first at the earliest."""

    def __init__(self, silent_after: float) -> None:
        self._silent_after = silent_after
        self._latest: dict[str, _Last] = {}
        self._began: float | None = None

    def changes(self, records: Mapping[str, Record], nodes: Mapping[str, NodeState], now: float) -> Heartbeats:
        changes, earlier, self._latest = Heartbeats(), self._latest, {}
        self._began = now if self._began is None else self._began
        for key, record in records.items():
            name = unescape(key)
            self._latest[name] = self._compare(name, nodes.get(name), record, earlier.get(name), now, changes)
        if now - self._began > self._silent_after:
            unheard = (name for name in nodes.keys() - self._latest.keys() if name != FLEET and why_gone(nodes[name]))
            changes.silent.update(dict.fromkeys(sorted(unheard), now - self._began))
        return changes

    def to_ask(self, nodes: Mapping[str, NodeState]) -> dict[str, None]:
        """The names under which agents are to list their conditions. Twins may have two."""
        unstated = ((name, node) for name, node in nodes.items() if not (node.stated or SILENT in node.conditions))
        names = (each for name, node in unstated for each in (name, *node.aliases))
        return dict.fromkeys(name for name in names if name in self._latest)

    def _compare(
        self, name: str, node: NodeState | None, record: Record, last: _Last | None, now: float, changes: Heartbeats
    ) -> _Last:
        content = hash(record.value)
        recorded = 2 if node else max(last.recorded - 1, 0) if last else 0
        if last is None:
            return _Last(record.revision, now, now, content, recorded=recorded)
        # Content that has lasted a round is older than all that the engine has read. Most never changes.
        compared = last.compared and content == last.content
        beat = None if compared else decode(record, Heartbeat)
        refused = beat.refused if beat else last.refused if compared else None
        if node and content == last.content and not compared:
            compared = not (beat and is_ahead(beat, node))
            if not compared and node.stated and node.ask_at is None:
                changes.ahead.append(name)
        is_silent = node is not None and SILENT in node.conditions
        if last.revision != record.revision:
            is_new = node is None and not last.recorded
            is_news = is_new or (is_silent and not refused)
            beat = beat or (decode(record, Heartbeat) if is_news else None)
            # After a restart or an outage, an agent learns only from its next event that it is still refused.
            if is_news and beat and 0 < len(name) < 254 and not (node and node.refused and beat.agentseq is None):
                changes.heard[name] = beat.labels
            if not refused:
                return _Last(record.revision, now, now, content, compared, recorded=recorded)
        allowed = self._allowed(node) if node else 0
        # A node that is coming back gets its time from now. Its events may get through before its heartbeat says so.
        is_back = allowed < last.allowed or (refused and last.was_silent and not is_silent)
        heard = now if is_back else last.heard
        beaten = last.beaten if last.revision == record.revision else now
        latest = _Last(record.revision, beaten, heard, content, compared, allowed, recorded, refused, is_silent)
        if node and now - heard > allowed and (refused or is_new_silence(node, None)):
            self._report_silence(name, node, beat or decode(record, Heartbeat), latest, now, changes)
        return latest

    def _report_silence(
        self, name: str, node: NodeState, beat: Heartbeat | None, latest: _Last, now: float, changes: Heartbeats
    ) -> None:
        def is_overdue(since: float) -> bool:
            return now - since > self._silent_after and (beat is None or beat.is_stale(now - since))

        refused = None if is_overdue(latest.beaten) else latest.refused
        if is_overdue(latest.heard) and is_new_silence(node, refused):
            changes.silent[name] = now - (latest.heard if refused else max(latest.heard, latest.beaten))
            changes.refused.update({name: refused} if refused else {})

    def _allowed(self, node: NodeState) -> float:
        if node.stopped and node.may_be_silent:
            return math.inf
        # A scheduler deletes a node some minutes after its machine has gone.
        return self._silent_after * (PATIENCE if node.stopped and node.presence == "down" else 1)


def is_watching(node: NodeState, beat: Heartbeat | None) -> bool:
    """Whether the heartbeat shows that the node's one agent reads the GPUs, and has nothing more to tell."""
    return beat is not None and beat.watching and node.is_known_whole and not is_ahead(beat, node)


class Liveness:
    def __init__(self, bus: Bus, channel: WorkerChannel) -> None:
        self._bus, self._channel = bus, channel
        self.heartbeats: dict[str, Record] = {}
        """By key, as of `read_at`."""
        self.read_at = 0.0

    async def listen(self, requests: NodeRequests, silent_after: float) -> None:
        watch = HeartbeatWatch(silent_after)
        while True:
            started = time.monotonic()
            self.read_at, self.heartbeats = time.time(), await self._bus.records("heartbeats")
            changes = watch.changes(self.heartbeats, (await self._channel.world()).state.nodes, started)
            if changes != Heartbeats():
                await self._channel.report(changes)
            requests.resync(watch.to_ask((await self._channel.world()).state.nodes))
            await asyncio.sleep(min(silent_after / 4, 10))

    async def finish_probations(self) -> None:
        """A probation counts only if a heartbeat after its end confirms that the agent reads the GPUs."""
        at_end: dict[str, int] = {}
        while True:
            world = await self._channel.world()
            nodes = ((name, world.state.nodes.get(name)) for name in world.finishing)
            served = {name: node for name, node in nodes if node and node.served}
            world.finishing, at_end = set(served), {name: at_end[name] for name in served if name in at_end}
            if not served:
                await self._channel.change()
            elif watching := [name for name, node in served.items() if await self._is_watching(name, node, at_end)]:
                await self._channel.report(Heartbeats(watching=watching))
            else:
                await asyncio.sleep(0.5)

    async def _is_watching(self, name: str, node: NodeState, at_end: dict[str, int]) -> bool:
        if (record := await self._bus.get("heartbeats", escape(name))) is None:
            # Its events come from something other than our agent, and the clearing event is the only evidence.
            return not node.senders
        is_new = at_end.setdefault(name, record.revision) != record.revision
        return is_new and is_watching(node, decode(record, Heartbeat))
