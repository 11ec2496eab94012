"""`agent`, `engine` and `run`: the parts under one event loop, with signals and systemd."""

import asyncio
import signal
from contextlib import AsyncExitStack, suppress
from functools import partial
from typing import TYPE_CHECKING, Protocol

from gpu_watchdog.bus.port import Bus, BusError, open_bus
from gpu_watchdog.cli.options import Config
from gpu_watchdog.config.problems import ConfigError
from gpu_watchdog.config.settings import Settings, load_settings
from gpu_watchdog.logs import log
from gpu_watchdog.systemd import Supervisor

if TYPE_CHECKING:
    from gpu_watchdog.bus.failsafe import FailsafeBus
    from gpu_watchdog.rules.watch import RuleWatch


class Service(Protocol):
    async def run(self) -> None:
        """Work until cancelled, then stop cleanly within a few seconds."""

    def reload(self) -> None: ...


def agent(config: Config = None) -> None:
    """Watch this node's GPUs and publish what changes. Run one on every node of a fleet."""
    asyncio.run(_supervise(load_settings(config), "agent"))


def engine(config: Config = None) -> None:
    """Apply the rules to a fleet's events: cordon, release and notify. SIGHUP reloads the rules.

    Start several for standbys: one leads, and another takes over if it stops.
    """
    asyncio.run(_supervise(load_settings(config), "engine"))


def run(config: Config = None) -> None:
    """Run the agent and the engine together, for one machine. It needs no server and no configuration."""
    asyncio.run(_supervise(load_settings(config), "agent", "engine"))


# These import what they need themselves, so that an agent loads neither the engine's libraries nor unused ones.


async def _agent(settings: Settings, bus: Bus, supervisor: Supervisor, stack: AsyncExitStack) -> Service:
    from gpu_watchdog.agent.service import Agent

    service = Agent(settings, bus, progress=partial(supervisor.progress, "agent"))
    if address := settings.metrics.agent:
        from gpu_watchdog.metrics.agent import agent_metrics
        from gpu_watchdog.metrics.endpoint import serving

        # It is ready without a driver or a bus, or one broken node would stall a rollout.
        probes = dict.fromkeys(("/healthz", "/readyz"), supervisor.is_alive)
        metrics = partial(agent_metrics, service, settings.agent.node)
        await stack.enter_async_context(serving(address, "agent", metrics, probes))
    return service


async def _engine(settings: Settings, bus: Bus, supervisor: Supervisor, stack: AsyncExitStack) -> Service:
    from gpu_watchdog.engine.service import Engine

    service = Engine(settings, bus, progress=partial(supervisor.progress, "engine"))
    _log_uncovered_faults(settings)
    if address := settings.metrics.engine:
        from gpu_watchdog.metrics.endpoint import serving
        from gpu_watchdog.metrics.engine import engine_metrics

        probes = {"/healthz": supervisor.is_alive, "/readyz": lambda: service.has_bus}
        await stack.enter_async_context(serving(address, "engine", partial(engine_metrics, service), probes))
    return service


def _log_uncovered_faults(settings: Settings) -> None:
    from gpu_watchdog.replay.coverage import coverage_warnings
    from gpu_watchdog.rules.loading import rules_in_force

    engine = settings.engine
    with suppress(ConfigError):  # The engine reports it.
        for warning in coverage_warnings(engine, rules_in_force(engine)) if engine.rules or engine.extra_rules else ():
            log.warning(warning.detail, fix=warning.mend)


def _failsafe_bus(settings: Settings) -> "FailsafeBus":
    from gpu_watchdog.bus.failsafe import FailsafeBus
    from gpu_watchdog.store.state_store import check_state

    return FailsafeBus(settings, check_state)


def _rule_watch(settings: Settings) -> "RuleWatch":
    from gpu_watchdog.rules.watch import RuleWatch

    return RuleWatch(settings.engine)


async def _supervise(settings: Settings, *parts: str) -> None:
    supervisor, loop, stop = Supervisor(parts), asyncio.get_running_loop(), asyncio.Event()
    async with AsyncExitStack() as stack:
        services = []
        rule_watch = _rule_watch(settings) if "engine" in parts and settings.engine.watch_rules else None
        # Only parts that share a process can share a bus in its memory.
        shared = _failsafe_bus(settings) if len(parts) > 1 and not settings.bus.url else None
        for part in parts:
            bus = shared or open_bus(settings, settings.agent.node if part == "agent" else None, may_join=True)
            stack.push_async_callback(bus.close)
            build = _agent if part == "agent" else _engine
            services.append(await build(settings, bus, supervisor, stack))

        def reload() -> None:
            for service in services:
                service.reload()
            if "engine" in parts:
                _log_uncovered_faults(settings)

        loop.add_signal_handler(signal.SIGHUP, reload)
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, stop.set)
        async with asyncio.TaskGroup() as group:
            tasks = []
            if shared:
                # Before the agent can give its outbox to a file that turns out to be damaged.
                with suppress(BusError):
                    await shared.prepare()
                tasks.append(group.create_task(shared.maintain()))
            tasks += [group.create_task(service.run()) for service in services]
            if rule_watch:
                tasks.append(group.create_task(rule_watch.run(reload)))
            # A missing driver or bus is a state to report, not a failure to start.
            supervisor.notify("READY=1")
            await stop.wait()
            supervisor.notify("STOPPING=1")
            for task in tasks:
                task.cancel()
    log.info("stopped")
