"""Which step of the ladder a node needs next, and whether the watchdog may take it."""

from gpu_watchdog.engine.core import matches, remedy_limits
from gpu_watchdog.engine.core.world import World
from gpu_watchdog.model.remedies import Attempt, allows
from gpu_watchdog.model.snapshot import Gpu
from gpu_watchdog.model.state import HOLD, SILENT, Action, Ladder, Match, NodeState

FROM_OUTSIDE: tuple[Action, ...] = ("run", "scheduler_reboot")
"""The steps that the node's agent has no part in."""
IS_REFUSED = "the bus refuses the node's events"


def faults(world: World, name: str) -> list[Match]:
    """The matches that keep the node out for a real fault."""
    return list(filter(is_fault, matches.holding(world, name)))


def is_fault(match: Match) -> bool:
    policy = match.policy
    return match.in_incident and policy.takes_node_out and not (policy.is_operators or match.event.data.get("drill"))


def lasting(world: World, name: str, ladder: Ladder) -> list[Match]:
    """Those whose fault is there now. One that only time can end counts if it has shown since the last remedy."""
    active = (each for each in faults(world, name) if each.stage == "active" and not each.policy.manual)
    return [each for each in active if each.condition_open or each.awaits_event or each.shown > ladder.treated]


def is_needed(world: World, name: str, ladder: Ladder) -> bool:
    return bool(ladder.request or ladder.unproven or lasting(world, name, ladder))


def why_a_person(world: World, name: str, ladder: Ladder) -> str | None:
    """Why no remedy is to be tried at all. A person's own request overrules each of these."""
    if ladder.request:
        return None
    for policy in (match.policy for match in faults(world, name)):
        if policy.run:
            return f"{policy.rule} runs a command of its own"
        if policy.remedy == "none" or policy.manual:
            return f"{policy.rule} is left to a person"
    present = lasting(world, name, ladder)
    if present and not any(match.policy.remedy for match in present):
        return f"{present[0].policy.rule} has no remedy"
    if (present or ladder.unproven) and remedy_limits.is_stopped(world.state):
        return "remedies are stopped across the fleet"
    return None


def ahead(world: World, name: str, ladder: Ladder) -> list[Attempt]:
    """The steps that are left for this node, the next first."""
    settings, request = world.remediation, ladder.request
    rungs, present = settings.rungs, [each for each in lasting(world, name, ladder) if each.policy.remedy]
    done = ladder.carried_out
    least = request.step if request and request.step else None
    if least is None and any(match.policy.remedy == "reboot" for match in present):
        least = "reboot"
    gpus = [] if least not in (None, "reset_gpu") else (request and request.gpus) or _gpus(present)
    # A reset is repeated only for other GPUs.
    was_reset = {gpu.uuid for each in done for gpu in each.gpus}
    can_reset = bool(gpus) and was_reset.isdisjoint(gpu.uuid for gpu in gpus)
    can_reset &= all(each.step == "reset_gpu" and each.outcome == "verified" for each in done)
    passed = [rungs.index(each.step) + 1 for each in done if each.step in rungs and each.step != "reset_gpu"]
    allowed = rungs if world.is_replay else world.state.nodes[name].remedies or []
    left = [
        Attempt(step=rung, gpus=gpus if rung == "reset_gpu" else [], began=world.now)
        for rung in rungs[max([rungs.index(least) if least in rungs else 0, *passed]) :]
        if allows(allowed, rung) and (can_reset or rung != "reset_gpu")
    ]
    # A machine that hangs cannot reboot itself.
    if left[1:] and left[0].step == "reboot" and lacks_agent(world, name, ladder, left[0]):
        return left[1:] if world.settings.scheduler else left
    return left


def lacks_agent(world: World, name: str, ladder: Ladder, attempt: Attempt) -> bool:
    """Whether the step cannot go ahead, as the agent is silent. With no scheduler, only it knows of jobs."""
    if SILENT not in world.state.nodes[name].conditions:
        return False
    is_drained = (world.settings.scheduler or ladder.empty) and not ladder.occupied
    return action_of(world, attempt) not in FROM_OUTSIDE or not is_drained


def action_of(world: World, attempt: Attempt) -> Action:
    if attempt.step == "reboot":
        return "scheduler_reboot" if world.settings.scheduler and world.settings.scheduler.reboots else "reboot"
    return "reset_gpu" if attempt.gpus else "run"


def treats(attempt: Attempt, match: Match) -> bool:
    """A fault on a GPU that was not reset is a new one."""
    return not attempt.gpus or match.event.slot in attempt.slots or not match.policy.remedy


def takes_out(match: Match) -> bool:
    return match.in_incident and match.policy.takes_node_out and match.policy.rule != HOLD


def is_a_persons(node: NodeState) -> bool:
    """They have stepped in, so the node is theirs to judge."""
    return node.is_held or node.is_overridden


def _gpus(present: list[Match]) -> list[Gpu]:
    """Those to reset. None, unless each fault is on a card that nvidia-smi can be given."""
    gpus = [_card_of(match) for match in present]
    if not all(gpu.uuid and gpu.vendor == "nvidia" for gpu in gpus):
        return []
    return sorted({gpu.uuid: gpu for gpu in gpus}.values(), key=lambda gpu: gpu.pci or "")


def _card_of(match: Match) -> Gpu:
    """It has no UUID once the card has left. The match's event may lack one that a later event gave."""
    gpu = Gpu.model_validate(match.event.data.get("gpu") or {})
    return gpu if gpu.uuid == match.card else gpu.model_copy(update={"uuid": match.card, "serial": None})


def is_ours(world: World, node: NodeState) -> bool:
    """Whether we have the node out, or would have. With no scheduler there is nothing else to hold it by."""
    if (cordon := node.cordon) is None:
        return False
    if cordon.phase == "simulated":
        return world.pretends
    # Each new symptom has the cordon confirmed again.
    return cordon.phase == "held" or (cordon.phase == "applying" and cordon.announced and not cordon.taken_over)


def hindrance(world: World, name: str) -> str | None:
    """Why nothing may be done to the node for now."""
    node = world.state.nodes[name]
    if node.is_held or (node.cordon and node.cordon.by_hand):
        return "an operator holds the node"
    if node.is_overridden:
        return "someone put the node back in service"
    if not is_ours(world, node) or node.is_missing or node.presence in ("off", "gone"):
        return "the watchdog does not have the node cordoned"
    if any(world.state.is_silenced(name, match.policy.rule) for match in matches.holding(world, name)):
        return "the node is silenced"
    if node.refused:
        # Unlike a machine that hangs, it may be running jobs, and its agent could not say so.
        return IS_REFUSED
    if not node.is_known_whole:
        return "the engine has missed events, or several agents use the node's name"
    return None
