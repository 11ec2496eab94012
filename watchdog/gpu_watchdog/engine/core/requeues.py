"""Has the scheduler requeue the jobs that a hardware failure has hit. They may be gone before any drain sees them."""

from collections.abc import Iterator

from gpu_watchdog.engine.core.world import World
from gpu_watchdog.model.state import NodeState, Step

_MAX_JOBS = 64


def plan(world: World, name: str) -> Iterator[tuple[str, Step]]:
    """Only under our cordon, or the job could start again on the same GPU."""
    scheduler, cordon = world.settings.scheduler, world.state.nodes[name].cordon
    if not (scheduler and scheduler.requeues and cordon and cordon.phase in ("applying", "held")) or cordon.by_hand:
        return
    symptoms = (each for fault in world.faults_on(name) if not fault.drill for each in fault.symptoms)
    # Heat and power call for an inspection, and kill no job.
    fatal = (
        each for each in symptoms if each.severity == "critical" and each.takes_node_out and each.need != "inspect"
    )
    hit = (each for each in fatal if each.blame == "hardware" and not world.state.is_silenced(name, each.rule))
    jobs = dict.fromkeys(owner.slurm_job for each in hit if each.ended is None for owner in each.owners)
    for job in [job for job in jobs if job][:_MAX_JOBS]:
        yield f"requeue {job}", Step(action="requeue", target=job)


def is_pending(world: World, name: str) -> bool:
    node = world.state.nodes.get(name)
    if node is None or world.pretends or (node.cordon and node.cordon.error):
        return False
    return any(key not in node.steps or node.steps[key].outcome is None for key, _ in plan(world, name))


def requeued(node: NodeState) -> set[str | None]:
    return {step.target for step in node.steps.values() if step.action == "requeue" and step.outcome == "done"}


def will_drain(node: NodeState) -> bool:
    """Then a job that still runs is requeued at once, and its owner can be told so."""
    is_mended = node.ladder is not None and (node.ladder.stage == "waiting" or node.ladder.is_busy)
    return is_mended or bool(node.cordon and node.cordon.drain)
