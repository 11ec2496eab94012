"""The bus, and what can be seen through it: the engine, this node's agent and the clock."""

import asyncio
import time

from gpu_watchdog.agent.reset_lock import is_resetting
from gpu_watchdog.bus.port import (
    AFRESH,
    Bus,
    BusError,
    DamagedError,
    DeniedError,
    NewerFormatError,
    UnreachableError,
    UnwritableError,
    open_bus,
)
from gpu_watchdog.bus.sqlite import FILE, SqliteBus
from gpu_watchdog.config.problems import ConfigError
from gpu_watchdog.config.settings import Settings
from gpu_watchdog.doctor.join import check_join
from gpu_watchdog.engine.leadership import RENEW_AFTER
from gpu_watchdog.engine.workers.fault_recorder import RENEW_EVERY
from gpu_watchdog.fleet.remedies import is_being_reset
from gpu_watchdog.fleet.status import longest_wait, queue_summary
from gpu_watchdog.model.actions import Diagnosis
from gpu_watchdog.model.events.decisions import REFUSED_ADVICE
from gpu_watchdog.model.records import Heartbeat
from gpu_watchdog.model.subjects import FLEET, escape
from gpu_watchdog.model.text import format_duration, plural
from gpu_watchdog.sqlite_files import is_full
from gpu_watchdog.store.fault_log import read_since
from gpu_watchdog.store.records import read_record
from gpu_watchdog.store.state_store import HEAD, parse_head
from gpu_watchdog.store.views import read_engine

# The engine treats a 10 s old event as backlog, and a reader treats a 10 s old lease as a dead engine.
SKEW_WARNING, SKEW_FAILURE = 2.0, 5.0
AFTER_RESET = "Wait for the reset to end, then run doctor again."
_LONGEST_WATCH = 15.0
_LONG_BACKLOG = 1000
_LONG_QUEUE = 120.0
_START_ENGINE = "Start `gpu-watchdog engine`, or `run` on a single machine. If one is running, read its log."
_ALLOW_FAULTS = (
    "Unless the engine has only just started, its log has the error. If NATS denies the write, run"
    " `gpu-watchdog nats-config` again and restart the server; see 'Ended faults' in docs/how-to/nats.md."
)
_FREE_SPACE = (
    "Free some space on the disk of state_dir, repair it, or let the service's user write the files there."
    " `gpu-watchdog run` then recovers by itself."
)


async def check_bus(settings: Settings, *, agent: bool, engine: bool, nodes: list[str]) -> list[Diagnosis]:
    """Adds the names of the fleet's nodes to `nodes`."""
    joining = await check_join(settings) if engine and settings.engine.join else []
    return [*await _check_bus(settings, agent, engine, nodes), *joining]


async def _check_bus(settings: Settings, agent: bool, engine: bool, nodes: list[str]) -> list[Diagnosis]:
    if agent and not engine and settings.bus.url and settings.agent.join:
        # Any other login in a shared configuration is the engine's.
        problem = await _problem_as_agent(settings, agent)
        return _failed(settings, problem) if problem else _reached_as_agent(settings)
    bus = open_bus(settings)
    try:
        as_reader, as_agent = await asyncio.gather(_problem(bus), _problem_as_agent(settings, agent))
        if as_reader and agent and not engine and not as_agent:
            return _reached_as_agent(settings)
        if problem := as_reader or as_agent:
            return _failed(settings, problem)
        alive, skew = await _watch_lease(bus)
        findings = [_reached(settings), await _engine(bus, alive, skew or 0, nodes), judge_clock(settings, skew)]
        return [*findings, await _agent(bus, settings, skew or 0)] if agent else findings
    except DamagedError as error:
        return _failed(settings, error)
    except ConfigError as error:
        # The settings were read above, so this is about the engine's state.
        return _failed(settings, NewerFormatError(error))
    finally:
        await bus.close()


def judge_clock(settings: Settings, skew: float | None) -> Diagnosis:
    if not settings.bus.url:
        return Diagnosis("clock", "skipped", "the embedded bus has this machine's clock")
    if skew is None:
        return Diagnosis("clock", "skipped", "the bus's clock shows only while an engine is running")
    if abs(skew) < SKEW_WARNING:
        return Diagnosis("clock", "ok", f"within {format_duration(SKEW_WARNING)} of the bus's")
    detail = f"{format_duration(abs(skew))} {'ahead of' if skew > 0 else 'behind'} the bus's"
    mend = "Run an NTP client, such as chrony, here and on the NATS servers."
    return Diagnosis("clock", "warning" if abs(skew) < SKEW_FAILURE else "failed", detail, mend)


async def _problem(bus: Bus) -> BusError | None:
    try:
        await bus.info()
        if isinstance(bus, SqliteBus):
            await bus.verify()
    except BusError as error:
        return error
    return None


async def _problem_as_agent(settings: Settings, is_agent: bool) -> BusError | None:
    """The one read that an agent makes, under the inbox that it uses."""
    if not is_agent:
        return None
    bus = open_bus(settings, settings.agent.node)
    try:
        await bus.get("requests", escape(settings.agent.node))
    except BusError as error:
        return error
    finally:
        await bus.close()
    return None


def _reached(settings: Settings) -> Diagnosis:
    if settings.bus.url:
        return Diagnosis("bus", "ok", f"NATS, prefix {settings.bus.prefix}")
    where = f"embedded, in {settings.state_dir}"
    if is_full(settings.state_dir):
        return Diagnosis("bus", "warning", f"{where}, whose disk is full or nearly so", _FREE_SPACE)
    if kept := sorted(path.name for path in settings.state_dir.glob(f"{FILE}.damaged*")):
        mend = "Check the disk. Older history is only in these files; move or delete them to end this warning."
        return Diagnosis("bus", "warning", f"{where}; it was damaged, and set aside as {', '.join(kept)}", mend)
    return Diagnosis("bus", "ok", where)


def _reached_as_agent(settings: Settings) -> list[Diagnosis]:
    limited = "an agent's own rights on the bus do not allow this check; run doctor as a reader"
    return [_reached(settings), *(Diagnosis(name, "skipped", limited) for name in ("engine", "clock", "agent"))]


def _failed(settings: Settings, problem: BusError) -> list[Diagnosis]:
    later = (Diagnosis(name, "skipped", "needs the bus") for name in ("engine", "clock"))
    return [Diagnosis("bus", "failed", str(problem), _advice(settings, problem)), *later]


def _advice(settings: Settings, problem: BusError) -> str:
    if isinstance(problem, NewerFormatError):
        return "Upgrade gpu-watchdog on this machine."
    if isinstance(problem, DamagedError):
        by_itself = "" if settings.bus.url else "`gpu-watchdog run` sets the file aside by itself, so start it. "
        return f"{by_itself}For `gpu-watchdog engine`, {AFRESH}."
    if not settings.bus.url:
        if isinstance(problem, UnwritableError) or is_full(settings.state_dir):
            return _FREE_SPACE
        return "Start `gpu-watchdog run`, and give doctor the same state_dir and user. For a fleet, set bus.url."
    if isinstance(problem, UnreachableError):
        return "Check bus.url and the credentials, and that the server is up and no firewall is in the way."
    if isinstance(problem, DeniedError):
        return "Give this user the rights that docs/how-to/nats.md lists."
    return "Start nats-server with --jetstream, then an engine with the same bus.prefix."


async def _watch_lease(bus: Bus) -> tuple[bool, float | None]:
    """Whether the lease is being renewed, and how far our clock is ahead of the bus's, which stamps each renewal.

    The renewal came between two of our reads, so the skew given is a lower bound.
    """
    before, first = time.time(), await bus.get("engine", HEAD)
    if first is None or (head := parse_head(first)).holder is None:
        return False, None
    deadline = time.monotonic() + min(2 * head.lease * RENEW_AFTER + 2, _LONGEST_WATCH)
    while time.monotonic() < deadline:
        await asyncio.sleep(0.1)
        asked, record = time.time(), await bus.get("engine", HEAD)
        if record and record.revision != first.revision:
            return True, min(max(record.time, before), time.time()) - record.time
        before = asked
    # A long lease is renewed too seldom to wait for.
    return head.lease * RENEW_AFTER > _LONGEST_WATCH / 2 and time.time() - first.time < head.lease, None


async def _engine(bus: Bus, alive: bool, skew: float, nodes: list[str]) -> Diagnosis:
    view, now = await read_engine(bus), time.time() - skew
    nodes += (name for name in view.state.nodes if name != FLEET)
    if not alive:
        return Diagnosis("engine", "failed", f"none is running; {plural(view.backlog, 'event')} unread", _START_ENGINE)
    if view.backlog > _LONG_BACKLOG:
        mend = "It catches up after an outage. If the number grows, find the noisy node with `events --since 1m`."
        return Diagnosis("engine", "warning", f"{plural(view.backlog, 'event')} unread", mend)
    if longest_wait(view.state, now) > _LONG_QUEUE:
        mend = "Run `doctor --send-test` where the engine runs."
        return Diagnosis("engine", "warning", f"notifications are {queue_summary(view.state, now)}", mend)
    for name, node in view.state.nodes.items():
        if node.cordon and node.cordon.error:
            detail = f"the scheduler fails for {name}: {node.cordon.error}"
            return Diagnosis("engine", "warning", detail, "Run `doctor` where the engine runs.")
    if not await _stores_faults(bus, now):
        detail = f"it cannot store ended faults for `report`; {len(view.state.unrecorded):,} wait in its state"
        return Diagnosis("engine", "warning", detail, _ALLOW_FAULTS)
    return Diagnosis("engine", "ok", f"{view.leader or 'one'} leads, and is watching {plural(len(nodes), 'node')}")


async def _stores_faults(bus: Bus, now: float) -> bool:
    """An engine of format 1 never tries. Any other renews its note at the start of its term, and then at intervals."""
    if parse_head(await bus.get("engine", HEAD)).format == 1:
        return True
    since = await read_since(bus)
    return since is not None and now - since.time < 2 * RENEW_EVERY


async def _agent(bus: Bus, settings: Settings, skew: float) -> Diagnosis:
    node = settings.agent.node
    mend = "Start `gpu-watchdog agent` here, with the same agent.node. If it is running, read its log."
    if (beat := await read_record(bus, "heartbeats", node, Heartbeat)) is None:
        return Diagnosis("agent", "failed", f"{node} has never sent a heartbeat", mend)
    age = time.time() - skew - beat.time
    detail = f"{node} sent a heartbeat {format_duration(age)} ago"
    if beat.value.is_stale(age):
        return Diagnosis("agent", "failed", detail, mend)
    if beat.value.refused:
        return Diagnosis("agent", "failed", f"{detail}, but cannot send events: {beat.value.refused}", REFUSED_ADVICE)
    if not beat.value.watching:
        if is_resetting(settings.state_dir) or is_being_reset((await read_engine(bus)).state, node):
            return Diagnosis("agent", "warning", f"{detail}; a GPU is being reset", AFTER_RESET)
        mend = "Start the agent if it was stopped, fix the driver, or end a pause with `gpu-watchdog pause --end`."
        return Diagnosis("agent", "warning", f"{detail}, but is not reading its GPUs", mend)
    return Diagnosis("agent", "ok", detail)
