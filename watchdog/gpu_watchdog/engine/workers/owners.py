"""Whose work a fault has hit: the names of its pods, and for `notify: owner` the jobs, owners and addresses."""

import asyncio
from collections import defaultdict
from contextlib import suppress
from itertools import islice

from gpu_watchdog.bus.port import Bus, BusError
from gpu_watchdog.config.engine import OWNER, EngineSettings
from gpu_watchdog.engine.core import requeues
from gpu_watchdog.engine.core.inputs import OwnersFound
from gpu_watchdog.engine.core.world import World
from gpu_watchdog.engine.worker_channel import WorkerChannel
from gpu_watchdog.logs import log
from gpu_watchdog.model.actions import ActionError, Job, Notification, Scheduler
from gpu_watchdog.model.allocations import Allocation
from gpu_watchdog.model.cards import NodeCards
from gpu_watchdog.model.snapshot import Owner
from gpu_watchdog.retry import Retry
from gpu_watchdog.schedulers.placement import holders
from gpu_watchdog.store.records import read_record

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


async def find_owners(channel: WorkerChannel, bus: Bus, settings: EngineSettings, scheduler: Scheduler | None) -> None:
    retry = Retry()

    async def look_up(key: str, notification: Notification) -> bool:
        if not notification.owners:
            with suppress(BusError):
                await channel.report(OwnersFound(key, {}, holders=await _holders(bus, notification)))
                return True
            return False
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
    return is_new and bool(notification.owners) and requeues.is_pending(world, notification.node)


async def _holders(bus: Bus, notification: Notification) -> tuple[Owner, ...]:
    """The jobs that the scheduler has given the GPU to, if its processes cannot be listed."""
    report = await read_record(bus, "reports", notification.node, NodeCards)
    allocation = await read_record(bus, "allocations", notification.node, Allocation)
    if not (report and allocation and notification.gpu):
        return ()
    cards, pci = report.value.gpus, notification.gpu.pci
    unlisted = (card for card in cards if card.gpu.pci == pci and card.owners is None)
    jobs = (claim.job for card in unlisted for claim in holders(cards, allocation.value.pools, card) if claim.job)
    return tuple(Owner(pid=0, slurm_job=job) if job.isdecimal() else Owner(pid=0, pod_uid=job) for job in jobs)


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
