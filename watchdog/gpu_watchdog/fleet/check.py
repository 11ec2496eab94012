"""One poll of this machine, through the agent's diff and the engine's step, with no daemon, bus or writes."""

import asyncio
import math
import time
from collections.abc import Sequence

from gpu_watchdog.agent.diff import NodeDiff
from gpu_watchdog.agent.log_merger import LogMerger
from gpu_watchdog.agent.report import Reporter
from gpu_watchdog.agent.reset_lock import using_driver
from gpu_watchdog.agent.tasks.check import diff_check, run_check
from gpu_watchdog.config.agent import AgentSettings
from gpu_watchdog.config.engine import EngineSettings
from gpu_watchdog.config.settings import Settings
from gpu_watchdog.engine.core.inputs import Input, Tick
from gpu_watchdog.engine.core.step import Core
from gpu_watchdog.fleet.agent_history import read_history
from gpu_watchdog.fleet.health import Health, Level, judge, level_of_condition, level_of_match
from gpu_watchdog.fleet.slow_gpus import confirm_slow_gpus
from gpu_watchdog.model.base import Model
from gpu_watchdog.model.events.base import Event, EventData
from gpu_watchdog.model.events.catalog import describe, typed
from gpu_watchdog.model.records import Report
from gpu_watchdog.model.snapshot import ComponentReading
from gpu_watchdog.model.state import State
from gpu_watchdog.model.text import format_duration
from gpu_watchdog.probes.components import ComponentProbe
from gpu_watchdog.probes.host import HostProbe
from gpu_watchdog.probes.kernel_log.follower import this_boot
from gpu_watchdog.process import in_background
from gpu_watchdog.rules.rule import Rule
from gpu_watchdog.signals.ports import NO_ANSWER

_LOG_SECONDS = 5.0


class Finding(Model):
    status: Level
    message: str
    rule: str | None = None
    action: str | None = None
    next_step: str | None = None
    event: Event | None = None


async def poll_once(settings: Settings, seconds: float = math.inf) -> tuple[Report, list[Event]]:
    """The readings, and the events that an agent would send if it remembered only its components. Nothing is debounced.

    A driver that is slow to start gets `seconds`, less the time for the log.
    """
    agent = settings.agent
    probe = HostProbe(agent, debounce=False, slow_start=seconds - 2 * _LOG_SECONDS)
    diff = NodeDiff(agent, read_history(settings.state_dir), debounce=False)
    with using_driver(settings.state_dir):
        try:
            snapshot, checked, components = await asyncio.gather(
                probe.read(), _run_checks(agent), ComponentProbe(settings, diff.state, once=True).read_once()
            )
            await confirm_slow_gpus(probe, snapshot, seconds)
        finally:
            await probe.close()
    snapshot.components, now = components, time.time()
    ports = [each.component for each in components.get("ports", ())]
    merger = LogMerger(agent.node, agent.labels, ports=lambda: ports)
    merger.know((each.gpu for each in snapshot.gpus), {each.pci: each.bridges for each in probe.devices or ()})
    reading = in_background(lambda: _read_log(agent, merger, now))
    if (await asyncio.wait([reading], timeout=_LOG_SECONDS + 1))[0]:
        snapshot.contained, logged = reading.result()
    else:
        logged = merger.readability(f"{agent.kernel_log}: no answer", ())
    events = diff.poll(snapshot, now)
    # Only the poll tells which ports are watched.
    unwatched = [each.component for each in components.get("ports", ()) if not each.watched]
    events += diff.record([*(each for each in logged if each.component not in unwatched), *checked], now)
    reporter = Reporter(agent, diff)
    reporter.saw(snapshot, now)
    report = reporter.current(now)
    unread = (topic for name, topic in diff.state.topics.items() if name not in components)
    parts = (part.component for topic in unread for part in topic.parts.values())
    report.components += [ComponentReading(component=each, state="no answer in time") for each in parts]
    return report, events


def _read_log(agent: AgentSettings, merger: LogMerger, now: float) -> tuple[list[str], list[EventData]]:
    """The GPUs with contained errors, and the events."""
    problem = None
    for batch in this_boot(agent.kernel_log, _LOG_SECONDS):
        merger.add(batch.records, now)
        problem = batch.problem
    return merger.contained(), [*merger.drain(), *merger.readability(problem, ())]


async def _run_checks(agent: AgentSettings) -> list[EventData]:
    checks = {name: check for name, check in agent.checks.items() if not check.on_request}
    results = zip(checks, await asyncio.gather(*map(run_check, checks.values())), strict=True)
    return [change for name, result in results for change in diff_check(agent.node, agent.labels, name, result, ())]


def judge_poll(
    events: Sequence[Event], settings: EngineSettings, rules: Sequence[Rule], node: str
) -> tuple[list[Finding], Health]:
    """No time passes, so a rule's `for` is still waiting when the step is done."""
    # At the poll's own time: to the step, an older event is part of a backlog.
    state, now = State(), max((event.time.timestamp() for event in events), default=time.time())
    # It asks no scheduler, so it goes by the agent's labels.
    scheduler = settings.scheduler and settings.scheduler.model_copy(update={"node_labels": ()})
    core = Core(state, settings.model_copy(update={"dry_run": True, "scheduler": scheduler}), rules, seed="check")
    inputs: list[Input] = [*events, Tick()]
    decisions = [decision for given in inputs for decision in core.step(given, now)]
    policies, by_id = {rule.spec.name: rule.policy for rule in rules}, {event.id: event for event in events}
    blind = [event for event in events if event.type == "driver.unavailable"]
    findings = [
        _finding(each, "unknown", ": ".join(filter(None, (describe(each), each.data.get("detail"))))) for each in blind
    ]
    for decision in decisions:
        data = decision.data
        if decision.type == "rule.failed":
            findings.append(_finding(decision, "unknown", describe(decision), data["rule"]))
        # Incidents about the engine's own decisions would be duplicates.
        elif decision.type == "incident.opened" and (event := by_id.get(data["cause"])):
            policy = policies[data["rule"]]
            action = "would cordon" if policy.cordon else None
            findings.append(_finding(event, level_of_match(policy, "active"), data["message"], policy.rule, action))
    matches = state.nodes[node].matches if node in state.nodes else []
    for match in (match for match in matches if match.stage == "waiting" and match.event.id in by_id):
        action = f"would {'cordon' if match.policy.cordon else 'act'} after {format_duration((match.due or 0) - now)}"
        level = level_of_match(match.policy, "waiting")
        findings.append(_finding(match.event, level, match.message, match.policy.rule, action))
    # Scripts act on the exit status, so a lesser problem whose rule the operator has removed does not change it.
    for event in (event for event in events if level_of_condition(event.type) == "critical"):
        if not any(
            each.event is not None and each.event.id == event.id and each.status == "critical" for each in findings
        ):
            findings.append(_finding(event, "critical", describe(event)))
    kept = [each for each in findings if each.status in ("critical", "unknown") or each.event not in blind]
    return kept, judge(state.nodes.get(node), known=not blind)


def not_yet_judged(report: Report, health: Health) -> list[Finding]:
    """A port that is down soon after a boot, or hangs, raises nothing. But the node is not fit for a job."""
    findings = []
    for each in (each for each in report.components if each.watched and each.component.slot not in health.parts):
        if each.working is False:
            message = f"{each.component.label()} is {each.state}"
            findings.append(Finding(status="warning", message=message, action="may still be starting"))
        elif each.state == NO_ANSWER:
            findings.append(Finding(status="warning", message=f"{each.component.label()} does not answer"))
    return findings


def _finding(event: Event, status: Level, message: str, rule: str | None = None, action: str | None = None) -> Finding:
    next_step = data.next_step() if (data := typed(event)) else None
    return Finding(status=status, message=message, rule=rule, action=action, next_step=next_step, event=event)
