"""`remediate`: starts the ladder on nodes by hand, or lets remedies go on after they were stopped."""

import time
from typing import Annotated

import typer

from gpu_watchdog.bus.port import Bus
from gpu_watchdog.cli.operate import Reason, current_user, known_nodes, refusal, send
from gpu_watchdog.cli.options import Config, on_bus
from gpu_watchdog.cli.output import print_lines
from gpu_watchdog.config.problems import ConfigError
from gpu_watchdog.engine.core.remedy_limits import is_stopped
from gpu_watchdog.engine.core.world import World
from gpu_watchdog.fleet.remedies import readers_world
from gpu_watchdog.fleet.remedy_requests import Preview, find_gpu, preview, step_named
from gpu_watchdog.model.events.commands import RemediationRequested
from gpu_watchdog.model.records import Report
from gpu_watchdog.model.subjects import FLEET
from gpu_watchdog.model.text import one_line
from gpu_watchdog.store.records import read_record
from gpu_watchdog.store.views import read_engine, read_scheduler


def remediate(
    nodes: Annotated[
        list[str] | None, typer.Argument(metavar="NODE...", help="Names, or host lists such as 'gpu-[01-04]'.")
    ] = None,
    step: Annotated[
        str | None, typer.Option(metavar="NAME", help="Where to start: reset_gpu, reboot or a command's name.")
    ] = None,
    gpu: Annotated[
        list[str] | None, typer.Option(metavar="INDEX|UUID|PCI", help="A GPU to reset. May be repeated.")
    ] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Let remedies go on, after they were stopped.")] = False,
    reason: Reason = "",
    config: Config = None,
) -> None:
    """Drain a node, reset its GPU or reboot it, verify it, and return it. With no fault and no --gpu, it reboots."""
    if resume == bool(nodes) or (resume and (step is not None or gpu)):
        raise typer.BadParameter("give nodes, or else --resume with no node, --step or --gpu")
    command = RemediationRequested(node=FLEET, by=current_user(), reason=one_line(reason))
    on_bus(config, lambda bus: _start(bus, nodes, command, step, gpu or []) if nodes else _resume(bus, command))


async def _read_world(bus: Bus) -> World:
    engine = await read_engine(bus)
    # It would be carried out whenever an engine next starts, which may be days later.
    if not engine.leader:
        raise ConfigError("no engine is running, so nothing was requested")
    if (world := readers_world(engine.state, time.time())) is None:
        raise ConfigError("remediation is off: the engine's configuration has no engine.remediation")
    return world


async def _resume(bus: Bus, command: RemediationRequested) -> None:
    if is_stopped((await _read_world(bus)).state):
        await send(bus, [command])
        print("Remedies go on, also on the nodes that have failed since they were stopped.")
    else:
        print("Remedies are not stopped.")


async def _start(bus: Bus, nodes: list[str], base: RemediationRequested, step: str | None, gpus: list[str]) -> None:
    world = await _read_world(bus)
    _, names = await known_nodes(bus, nodes, state=world.state)
    if FLEET in names:
        raise ConfigError(f"{FLEET} is not a node; to let remedies go on, use --resume")
    step = None if step is None else step_named(world, step)
    if gpus and step not in (None, "reset_gpu"):
        raise ConfigError("--gpu names a GPU to reset, so it cannot go with another --step")
    scheduled = (await read_scheduler(bus, world.now)).nodes
    commands, lines, problems = [], [], []
    for name in names:
        report = await read_record(bus, "reports", name, Report) if gpus else None
        try:
            found = {(gpu := find_gpu(text, report.value if report else None)).uuid: gpu for text in gpus}
            commands.append(base.model_copy(update={"node": name, "step": step, "gpus": list(found.values())}))
            plan = preview(world, commands[-1], name in scheduled and scheduled[name].cordoned)
            lines += _in_words(name, plan, world.settings.dry_run)
        except ConfigError as error:
            problems.append(one_line(f"{name}: {error}"))
    if problems:
        raise refusal(problems)
    print_lines(lines)
    await send(bus, commands)


def _in_words(name: str, plan: Preview, dry_run: bool) -> list[str]:
    first, *later = (each.in_words() for each in plan.steps)
    then = f"; if that fails: {', then '.join(later)}" if later else ""
    notes = ["The engine is in a dry run, so this is only recorded."] * dry_run + plan.notes
    head = f"{name}: the watchdog {'would' if dry_run else 'will'} {first}, once the jobs in the way have left{then}"
    return [head, *(f"  {note}" for note in notes)]
