"""Writes down how things stand while no failure is under way, through connections that no failure is aimed at."""

import asyncio
import time

from campaign.record import Rest
from gpu_watchdog.bus.port import BusError, open_bus
from gpu_watchdog.config.settings import Settings
from gpu_watchdog.engine.core.notices import is_early
from gpu_watchdog.model.subjects import FLEET
from gpu_watchdog.store.state_store import read_state

_AT_REST = ("held", "waiting")


class Witness:
    def __init__(self, stage):
        self._stage, self._record = stage, stage.record
        self.bus = open_bus(Settings.model_validate(stage.bus.config))

    async def catch_up(self, timeout):
        """Returns whether all that the stream held at the call has been written down."""
        began, bus = time.time(), self._stage.bus
        while bus.read_to_end_at < began and time.time() < began + timeout:
            await asyncio.sleep(0.02)
        return bus.read_to_end_at >= began

    async def look_at_rest(self):
        """Returns the nodes that the engine has left to a person: `orphaned`, `unproven` after a remedy, or
        `unlisted`, which left the scheduler before the engine had seen it there.
        """
        record, names = self._record, {node.name for node in self._stage.nodes}
        try:
            state = (await read_state(self.bus))[0]
        except BusError:
            record.rest = None
            return {}
        cordons = {name: node.cordon.phase for name, node in state.nodes.items() if node.cordon}
        ladders = {name: node.ladder for name, node in state.nodes.items() if node.ladder}
        unfinished = [f"{name}'s cordon is {phase}" for name, phase in cordons.items() if phase not in _AT_REST]
        unfinished += [f"{name}'s remedy is at {ladder.stage}" for name, ladder in ladders.items() if ladder.is_busy]
        # The end of a fault that has flapped is held back for minutes.
        due = [key for key in state.notices if not is_early(state, key, time.time())]
        queues = {"notices": due, "decisions": state.unpublished}
        unfinished += [f"{len(queue)} {name} wait" for name, queue in queues.items() if queue]
        unfinished += [f"{name} is unknown" for name in names - state.nodes.keys()]
        unfinished += [f"{name} has left, and is not retired" for name in state.nodes.keys() - names - {FLEET}]
        if self._stage.plan.node_labels:
            pools = {name: state.nodes[name].labels.get("pool") for name in names & state.nodes.keys()}
            unfinished += [f"{name} has the label pool={pool}" for name, pool in pools.items() if pool != f"of-{name}"]
        await asyncio.sleep(1)
        if not await self.catch_up(10):
            unfinished.append("the stream cannot be read to its end")
        incidents = {(each.first.event.node, each.first.policy.rule) for each in state.incidents.values()}
        given_up = {name for name, ladder in ladders.items() if ladder.stage == "exhausted"}
        record.rest = Rest(incidents, unfinished, await self._stage.scheduler.out(), given_up)
        record.slack = [each.text for each in self._stage.slack.messages]
        orphaned = {name: "orphaned" for name, phase in cordons.items() if phase == "orphaned"}
        unlisted = {name: "unlisted" for name in state.nodes.keys() - names if state.nodes[name].presence == "unlisted"}
        return orphaned | unlisted | {name: "unproven" for name in given_up if ladders[name].kept_out}
