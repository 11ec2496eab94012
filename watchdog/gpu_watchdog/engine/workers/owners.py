"""Whose work a fault has hit: the names of its pods, and for `notify: owner` the jobs, owners and addresses."""

import asyncio
from collections import defaultdict
from contextlib import suppress
from itertools import islice

import structlog

from gpu_watchdog.bus.port import Bus, BusError
from gpu_watchdog.config.engine import OWNER, EngineSettings
from gpu_watchdog.engine.core import requeues
from gpu_watchdog.engine.core.inputs import OwnersFound
from gpu_watchdog.engine.core.world import World
from gpu_watchdog.engine.worker_channel import WorkerChannel
from gpu_watchdog.model.actions import ActionError, Job, Notification, Scheduler
from gpu_watchdog.model.allocations import Allocation
from gpu_watchdog.retry import Retry
from gpu_watchdog.store.records import read_record

log = structlog.get_logger()

_NODES_TO_NAME = 20
_NAMING_SECONDS = 1.0
_WAIT_FOR_REQUEUE = 45.0


async def with_pod_names(bus: Bus, batch: list[Notification]) -> list[Notification]:
    """From the scheduler's view on the bus. The message goes without them if that is slow."""
    with_pods = [each for each in batch if any(owner.pod_uid for owner in each.owners)]
    names: dict[str | None, str | None] = {}
    with suppress(BusError, TimeoutError):
        async with asyncio.timeout(_NAMING_SECONDS):
            for node in islice(dict.fromkeys(node for each in with_pods for node in each.nodes), _NODES_TO_NAME):
                if stored := await read_record(bus, "allocations", node, Allocation):
                    names |= {claim.job: claim.holder for pool in stored.value.pools for claim in pool.claims}

    def named(one: Notification) -> Notification:
        pods = {owner.pod_uid: name for owner in one.owners if owner.pod_uid and (name := names.get(owner.pod_uid))}
        return one.model_copy(update={"pods": pods})

    return list(map(named, batch)) if names else batch


async def find_owners(channel: WorkerChannel, settings: EngineSettings, scheduler: Scheduler | None) -> None:
    retry = Retry()

    async def look_up(key: str, notification: Notification) -> bool:
        try:
            jobs = await _jobs(notification, settings, scheduler)
        except ActionError as error:
            log.warning("cannot look up a job's owner", node=notification.node, error=str(error))
            if not error.permanent:
                return False
            jobs = []
        addressed = defaultdict(list)
        for job in jobs:
            if address := settings.owners and settings.owners.address_of(job.owner):
                addressed[address].append(job.name)
            else:
                log.warning("no address for a job's owner", owner=job.owner, job=job.name)
        node = (await channel.world()).state.nodes.get(notification.node)
        requeued = frozenset(job.name for job in jobs if node and job.id in requeues.requeued(node))
        await channel.report(OwnersFound(key, addressed, requeued))
        return True

    while True:
        world = await channel.world()
        queued = ((key, world.state.notices[key]) for key in world.queues[OWNER])
        new = ((key, notice.notification) for key, notice in queued if notice.to is None)
        unaddressed = list(islice(((key, each) for key, each in new if not _awaits_requeue(world, each)), 16))
        if not unaddressed:
            await channel.change(_WAIT_FOR_REQUEUE / 3 if world.queues[OWNER] else None)
        elif all(await asyncio.gather(*(look_up(*item) for item in unaddressed))):
            retry.succeeded()
        else:
            await retry.failed()


def _awaits_requeue(world: World, notification: Notification) -> bool:
    """An owner must not be told to restart a job that is about to be requeued."""
    is_new = world.now < notification.time.timestamp() + _WAIT_FOR_REQUEUE
    return is_new and requeues.is_pending(world, notification.node)


async def _jobs(notification: Notification, settings: EngineSettings, scheduler: Scheduler | None) -> list[Job]:
    """A process outside any job belongs to its Unix user. A container's user does not identify a person."""
    jobs: list[Job] = []
    loose = [owner for owner in notification.owners if not owner.pod_uid]
    if scheduler and settings.scheduler:
        jobs = await scheduler.jobs(settings.scheduler.node_names.of(notification.node), notification.owners)
        loose = [owner for owner in loose if not owner.slurm_job and owner.user not in {job.owner for job in jobs}]
    for owner in loose:
        if owner.user:
            name = f"job {owner.slurm_job}" if owner.slurm_job else f"{owner.process or 'process'} (pid {owner.pid})"
            jobs.append(Job(name, owner.user))
    return list(dict.fromkeys(jobs))
