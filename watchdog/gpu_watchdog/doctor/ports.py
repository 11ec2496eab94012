"""Which RDMA ports this node has, and which of them the agent watches."""

import time

from gpu_watchdog.agent.diff import NodeDiff
from gpu_watchdog.config.settings import Settings
from gpu_watchdog.fleet.agent_history import read_history
from gpu_watchdog.model.actions import Diagnosis
from gpu_watchdog.model.snapshot import Snapshot
from gpu_watchdog.model.text import listing, plural
from gpu_watchdog.probes.rdma import Rdma
from gpu_watchdog.process import in_background
from gpu_watchdog.signals.ports import Port
from gpu_watchdog.signals.state import Topic


async def check_ports(settings: Settings) -> list[Diagnosis]:
    """Nothing on a node that has none and expects none."""
    state, expected = await in_background(lambda: read_history(settings.state_dir)), settings.agent.expected.ports
    known = [part.component for part in state.topics.get("ports", Topic()).parts.values()]
    ports = await Rdma(settings, once=True).read(known)
    if not (ports or expected):
        return []
    # As the agent would decide it. This sets `watched`.
    NodeDiff(settings.agent, state).poll(Snapshot(components={"ports": [*ports]}), time.time())
    watched, others = [each for each in ports if each.watched], [each for each in ports if not each.watched]
    detail = f"{len(watched)} of {plural(len(ports), 'RDMA port')} watched"
    detail += f": {listing(((each.component.name, 1) for each in watched), 200)}" if watched else ""
    detail += f"; not watched: {_with_states(others)}" if others else ""
    if failing := [each for each in watched if not each.working]:
        mend = "Run `gpu-watchdog check` for the fault."
        return [Diagnosis("ports", "warning", f"{detail}; not up: {_with_states(failing)}", mend)]
    if len(watched) < (expected or 0):
        mend = "Check the cables and the driver, or correct agent.expected.ports."
        return [Diagnosis("ports", "warning", f"{detail}; {expected} expected", mend)]
    return [Diagnosis("ports", "ok", detail)]


def _with_states(ports: list[Port]) -> str:
    return listing(((f"{each.component.name} ({each.state})", 1) for each in ports), 300)
