"""What the engine would do with a `remediate` command. It ignores one that it cannot take, so the command asks first.

The answer comes from the engine's own functions, run on the reader's copy of the state.
"""

from typing import NamedTuple

from gpu_watchdog.config.problems import ConfigError, unknown
from gpu_watchdog.engine.core import remediation, rungs
from gpu_watchdog.engine.core.world import World
from gpu_watchdog.fleet.filters import parse_slot
from gpu_watchdog.fleet.remedies import why_no_step
from gpu_watchdog.model.events.base import Event
from gpu_watchdog.model.events.commands import RemediationRequested
from gpu_watchdog.model.records import Report
from gpu_watchdog.model.remedies import Attempt
from gpu_watchdog.model.snapshot import Gpu
from gpu_watchdog.model.state import Cordon


class Preview(NamedTuple):
    steps: list[Attempt]
    notes: list[str]


def step_named(world: World, name: str) -> str:
    """`name` is `reset_gpu`, `reboot` or a command's name."""
    ladder = world.remediation.rungs
    if step := next((each for each in (name, f"run {name}") if each in ladder), None):
        return step
    names = [each.removeprefix("run ") for each in ladder]
    raise ConfigError(f"{unknown('step', name, names)} (engine.remediation.steps has {', '.join(names)})")


def find_gpu(text: str, report: Report | None) -> Gpu:
    """By index, PCI address or UUID."""
    slot, gpus = parse_slot(text, ""), [reading.gpu for reading in report.gpus] if report else []
    uuid = text.strip().lower()
    found = [gpu for gpu in gpus if (slot.holds(vars(gpu)) if slot else (gpu.uuid or "").lower() == uuid)]
    if not found:
        raise ConfigError(f'its agent reports no GPU "{text}"; `gpu-watchdog gpus` lists them')
    if found[1:]:
        raise ConfigError(f'"{text}" fits several GPUs; give one of: {", ".join(str(gpu.pci) for gpu in found)}')
    if not (found[0].uuid and found[0].vendor == "nvidia"):
        raise ConfigError(f"{found[0].label()} cannot be reset: only an NVIDIA GPU with a UUID can")
    return found[0]


def preview(world: World, command: RemediationRequested, is_cordoned: bool) -> Preview:
    """Changes the world's state. `is_cordoned` is the scheduler's word. Raises ConfigError with the refusal."""
    name, node = command.node, world.state.nodes[command.node]
    phase = node.cordon.phase if node.cordon else None
    if node.is_held:
        raise ConfigError("an operator holds the node; release it first")
    if node.ladder and node.ladder.is_busy:
        raise ConfigError(f"the step to {node.ladder.attempts[-1].in_words()} is under way")
    if phase == "foreign" or (is_cordoned and phase not in ("applying", "held", "releasing", "orphaned")):
        raise ConfigError("someone else has the node cordoned; they must put it back first")
    if phase == "failed" or node.is_missing or node.presence in ("off", "gone"):
        raise ConfigError("the scheduler does not have the node, or has powered it down")
    notes = ["This ends the override: the node is cordoned again."] * node.is_overridden
    if phase == "waiting" or (phase is None and not world.budget.has_room(node.labels)):
        notes.append("It has to wait for a place in the cordon budget.")
    if node.is_away:
        notes.append("Its agent is not reporting. Only a command or a reboot through Slurm can go ahead without it.")
    remediation.requested(world, event := Event.of(command, world.now), command)
    if node.ladder is None or node.ladder.cause != event.id:
        raise ConfigError(f"the engine would ignore the request{', as it is in a dry run' * world.settings.dry_run}")
    node.cordon = Cordon(id="", phase="held", since=world.now)
    if hindrance := rungs.hindrance(world, name):
        raise ConfigError(hindrance)
    steps = rungs.ahead(world, name, node.ladder)
    _check_steps(world, command, steps[0].step if steps else None)
    if manual := next((each.policy.rule for each in rungs.faults(world, name) if each.policy.manual), None):
        notes.append(f"Afterwards {manual} keeps it out, until a person runs: gpu-watchdog release {name}")
    return Preview(steps, notes)


def _check_steps(world: World, command: RemediationRequested, first: str | None) -> None:
    """The engine would go on to a harsher step than the person asked for."""
    ladder, wanted = world.remediation.rungs, command.step or ("reset_gpu" if command.gpus else None)
    if first and wanted in (None, first):
        return
    if wanted and wanted not in ladder:
        raise ConfigError(f"engine.remediation.steps does not have {wanted}")
    if reason := why_no_step(world.state.nodes[command.node], [wanted] if wanted else ladder):
        raise ConfigError(reason)
    if command.gpus:
        raise ConfigError("its fault needs more than a reset; to start with one all the same, add --step reset_gpu")
    if wanted:
        raise ConfigError("no faulty GPU is known that can be reset; name one with --gpu")
    raise ConfigError("the only step that it allows is a reset; ask for that with --step reset_gpu --gpu GPU")
