"""One node's verdict as a job needs it: its health, and whether to save its work now."""

import time
from dataclasses import dataclass

from gpu_watchdog.bus.port import Bucket, Bus
from gpu_watchdog.fleet.explain import verdict
from gpu_watchdog.fleet.health import Level, judge, level_of_match
from gpu_watchdog.model.cards import NodeCards
from gpu_watchdog.model.records import Heartbeat
from gpu_watchdog.model.state import NodeState
from gpu_watchdog.model.subjects import FLEET, escape
from gpu_watchdog.model.text import one_line
from gpu_watchdog.store.records import Stored, T, decode
from gpu_watchdog.store.state_mirror import StateMirror
from gpu_watchdog.store.views import driver_view, stale_reason


@dataclass(frozen=True, slots=True)
class NodeHealth:
    node: str
    level: Level
    should_checkpoint: bool
    reason: str | None

    @classmethod
    def unknown(cls, node: str, reason: str) -> "NodeHealth":
        return cls(node, "unknown", False, one_line(reason))

    def in_doubt(self, reason: str) -> "NodeHealth":
        """When it cannot be read again. As in every view, a known fault outranks `unknown`."""
        return self if self.level == "critical" else self.unknown(self.node, reason)


class NoSuchNodeError(LookupError):
    """Neither an agent nor the engine has heard of it."""


async def read_node_health(bus: Bus, states: StateMirror, name: str) -> NodeHealth:
    """`states` has just caught up. The verdict is that of `explain`, but a drill touches no job."""
    beat, report = await _read(bus, "heartbeats", name, Heartbeat), await _read(bus, "reports", name, NodeCards)
    engine, now = states.view(name, FLEET), time.time()
    if name == FLEET or not (beat or report or name in engine.state.nodes):
        raise NoSuchNodeError(name)
    node = _without_drills(engine.state.nodes.get(name, NodeState()))
    doubt = driver_view(report, beat, now).doubt if report else stale_reason(beat, now)
    health = judge(node, bool(engine.leader) and not doubt, report.value if report else None)
    if health.level == "healthy":
        return NodeHealth(name, "healthy", False, None)
    causes = [match for match in node.matches if level_of_match(match.policy, match.stage) == health.level]
    # On probation the node is still critical. A flag that stayed up would hide the next fault from the job.
    present = [match for match in causes if match.stage == "active"]
    is_faulty = health.level == "critical" and bool(present or not causes)
    reason = (
        (present or causes)[0].message if causes else verdict(engine, name, health, beat and now - beat.time, now)[1]
    )
    # A remedy that an operator has asked for ends the node's jobs, although nothing is critical.
    is_remedy_near = node.ladder is not None and node.ladder.stage in ("waiting", "drain", "act")
    return NodeHealth(name, health.level, is_faulty or is_remedy_near, one_line(reason))


def _without_drills(node: NodeState) -> NodeState:
    matches = [match for match in node.matches if not match.event.data.get("drill")]
    conditions = {key: event for key, event in node.conditions.items() if not event.data.get("drill")}
    return node.model_copy(update={"matches": matches, "conditions": conditions})


async def _read(bus: Bus, bucket: Bucket, name: str, model: type[T]) -> Stored[T] | None:
    """Unlike `read_record` it logs nothing, which would go to the job's own output at every reading."""
    record = await bus.get(bucket, escape(name))
    return Stored(value, record.time) if record and (value := decode(record, model)) else None
