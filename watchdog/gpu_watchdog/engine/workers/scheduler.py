"""Makes the scheduler match the state. A node gets a worker of its own, so that none holds up another."""

import asyncio
from collections.abc import Callable, Coroutine, Iterable
from typing import Any

from gpu_watchdog.config.schedulers import NodeNames
from gpu_watchdog.engine.core.inputs import Done, Draining, Failed, Surveyed, Task
from gpu_watchdog.engine.core.scheduler_calls import is_suspect, next_task, without_record
from gpu_watchdog.engine.core.world import SURVEYED, World
from gpu_watchdog.engine.worker_channel import WorkerChannel
from gpu_watchdog.logs import log
from gpu_watchdog.model.actions import ActionError, CordonOwner, Scheduler, UnknownNodeError
from gpu_watchdog.model.text import listing
from gpu_watchdog.retry import Retry

CALLS_AT_ONCE = 16
_DRAIN_POLL = 2.0


class SchedulerWorker:
    def __init__(
        self,
        scheduler: Scheduler,
        names: NodeNames,
        channel: WorkerChannel,
        spawn: Callable[[Coroutine[Any, Any, None]], None],
    ) -> None:
        self._scheduler = scheduler
        self._names = names
        self._channel = channel
        self._spawn = spawn
        self._slots = asyncio.Semaphore(CALLS_AT_ONCE)
        self._running: set[str] = set()
        self._suspect: set[str] = set()

    def sync_nodes(self, world: World, nodes: Iterable[str]) -> None:
        for node in nodes:
            if node not in self._running and next_task(world, node, node in self._suspect):
                self._running.add(node)
                self._spawn(self._run_tasks(node))

    async def reconcile(self, interval: float) -> None:
        """A survey is out of date when it arrives, so it only names the nodes to inspect."""
        while True:
            await self._channel.world()
            try:
                owners = await self._survey()
            except ActionError as error:
                log.warning("cannot survey the scheduler", error=str(error))
            else:
                world = await self._channel.world()
                for name, node in world.state.nodes.items():
                    if is_suspect(node, owners.get(self._names.of(name), "free")):
                        self._suspect.add(name)
                self.sync_nodes(world, self._suspect)
            try:
                await self._restart_forgotten_clients()
            except ActionError as error:
                log.warning("cannot restart the programs that were stopped for a reset", error=str(error))
            await asyncio.sleep(interval)

    async def _restart_forgotten_clients(self) -> None:
        """On nodes that were forgotten in the middle of a reset, or after the state was lost."""
        for theirs in await self._scheduler.with_clients_stopped():
            nodes = (await self._channel.world()).state.nodes
            if not any(node.clients_stopped and self._names.of(name) == theirs for name, node in nodes.items()):
                await self._scheduler.restart_clients(theirs)

    async def _survey(self) -> dict[str, CordonOwner]:
        owners = await self._scheduler.survey()
        ours, world = {name for name, owner in owners.items() if owner == "ours"}, await self._channel.world()
        if SURVEYED not in world.state.memos or without_record(world, ours):
            await self._channel.report(Surveyed(ours))
        return owners

    async def _run_tasks(self, node: str) -> None:
        retry, last = Retry(), None
        while True:
            async with self._slots:
                world = await self._channel.world()
                task = next_task(world, node, node in self._suspect)
                self._suspect.discard(node)
                if task is None:
                    self._running.discard(node)
                    return
                outcome: Done | Draining | Failed
                try:
                    if SURVEYED not in world.state.memos:
                        # Until then, the budget in use is unknown.
                        await self._survey()
                        continue
                    outcome = await self._attempt(task)
                except ActionError as error:
                    log.warning(f"{task.kind} failed", node=node, error=str(error))
                    outcome = Failed(task, str(error), error.permanent, isinstance(error, UnknownNodeError))
                    # Holding the semaphore meanwhile slows all calls down, which is what a 429 asks for.
                    await asyncio.sleep(min(error.retry_after or 0, 300))
            if outcome != last or not isinstance(outcome, Draining):
                await self._channel.report(last := outcome)
            if isinstance(outcome, Done):
                retry.succeeded()
            else:
                await retry.failed(pause=_DRAIN_POLL if isinstance(outcome, Draining) else None)

    async def _attempt(self, task: Task) -> Done | Draining:
        name, scheduler = self._names.of(task.node), self._scheduler
        match task.kind:
            case "cordon":
                return Done(task, await scheduler.cordon(name, task.cordon or "", task.reason, task.held))
            case "release":
                return Done(task, await scheduler.release(name, task.held, task.rebooted))
            case "restart_clients":
                await scheduler.restart_clients(name)
                return Done(task)
            case "scheduler_reboot" if await scheduler.reboot(name):
                return Done(task, "ours")
        owner = await scheduler.inspect(name, task.held)
        if owner != "ours" or task.kind == "inspect":
            return Done(task, owner, await scheduler.identify(name) if owner == "free" else None)
        if task.kind == "scheduler_reboot":
            raise ActionError("the node's cordon changed just as it was to be rebooted", permanent=True)
        if task.kind == "requeue":
            requeued = await scheduler.requeue(name, task.job, task.even_running)
            return Draining(task, "") if requeued is None else Done(task, owner, requeued=requeued)
        if task.kind == "stop_clients":
            left = await scheduler.stop_clients(name)
        else:
            left = await (
                scheduler.drain_gpus(name, task.work) if task.work else scheduler.drain(name, task.scope or "all")
            )
        return Done(task, owner) if left == [] else Draining(task, listing(((each, 1) for each in left or ()), 250))
