"""Plays a plan: rounds of failures over a flow of GPU faults, each followed by a rest in which all is checked."""

import asyncio
import time
from contextlib import AsyncExitStack, suppress

from campaign.checker import check
from campaign.failures import Injector
from campaign.record import STEPS, Record
from campaign.stage import Stage
from campaign.witness import Witness
from gpu_watchdog.bus.port import BusError, publish
from gpu_watchdog.model.events.base import Event
from gpu_watchdog.model.events.commands import ForgetRequested, ReleaseRequested
from support.parts import eventually

# Most faults are brief. The others last, so that no later event makes up for one that was missed.
_FAULTY_FOR = (1, 1, 4, 4, 4, 8, 8, 60)
_HEALTHY_FOR = (1, 20, 30, 45)

_NEEDS = (*[STEPS[0]] * 4, *[STEPS[1]] * 2, STEPS[2], "a person")
_TECHNICIAN_AFTER = 100


class Campaign:
    def __init__(self, folder, plan, cluster, slack, libraries, release_env=None):
        """`libraries` are the fake NVML's and CUDA's."""
        self.plan, self.record = plan, Record(plan.budget, plan.at_once)
        self.stage = Stage(folder, plan, self.record, cluster, slack, libraries)
        self._witness = Witness(self.stage)
        self._injector = Injector(self.stage, self._witness)
        self._release_env = release_env if plan.upgrades else None
        self.rests = []
        """How many seconds each took to settle."""

    async def run(self, *onlookers):
        """Returns the violations, stopping after the first round that has any. `onlookers` run beside the rounds."""
        stage = self.stage
        async with AsyncExitStack() as stack:
            stack.push_async_callback(stage.stop)
            stack.push_async_callback(self._witness.bus.close)
            await stage.start(self._release_env)
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(work()) for work in (stage.bus.follow, stage.scheduler.watch, *onlookers)]

                def bring_to_life(node):
                    tasks.append(group.create_task(node.live(stage.scheduler)))

                for node in stage.nodes:
                    bring_to_life(node)
                violations = await self._play(bring_to_life)
                while not all(task.done() for task in tasks):
                    # The NATS client can swallow a cancellation.
                    for task in tasks:
                        task.cancel()
                    await asyncio.wait(tasks, timeout=1)
            return violations

    async def _play(self, bring_to_life):
        def all_started():
            return sum(each.event["type"] == "agent.started" for each in self.record.stream) >= self.plan.nodes

        await eventually(all_started, self.plan.patience)
        for number in range(self.plan.rounds):
            await self._round(number, bring_to_life)
            if violations := await self._settle():
                return violations
        for node in self.stage.nodes:
            node.repair()
        return await self._settle()

    async def _round(self, number, bring_to_life):
        end = time.monotonic() + self.plan.seconds

        async def waited(seconds):
            if in_time := time.monotonic() + seconds < end:
                await asyncio.sleep(seconds)
            return in_time

        async def log_xids(node, chance):
            while await waited(chance.uniform(0, 6)):
                node.xid()

        async def break_gpu(node, chance, series):
            while await waited(chance.uniform(0, chance.choice(_FAULTY_FOR if node.faulty[series] else _HEALTHY_FOR))):
                node.flip(series)
                # A fault that comes and goes between two looks was never seen, and is owed no event.
                await node.looked()

        async def wear_out(node, chance, series):
            while await waited(chance.uniform(0, 20)):
                await node.looked()
                if not node.faulty[series]:
                    node.flip(series, chance.choice(_NEEDS))
                elif time.time() > node.has_changed_at + _TECHNICIAN_AFTER:
                    node.repair()
                await node.looked()

        async def administer(node, chance):
            while await waited(chance.uniform(2, 90 if self.plan.mends else 30)):
                # The first release takes an uncordon for the end of the fault.
                take_over = chance.random() < 0.3 and not any(daemon.code for daemon in self.stage.daemons)
                await self._injector.administer(node.name, chance.uniform(1, 6), take_over)

        async def upgrade():
            await asyncio.sleep(self.plan.seconds / 2)
            await self._injector.upgrade()

        async def fail(step):
            await asyncio.sleep(step.at)
            await self._injector.inject(step)

        async def grow():
            await asyncio.sleep(self.plan.random(number, "grow").uniform(0, self.plan.seconds / 2))
            bring_to_life(node := await self.stage.grow())
            trouble(node)

        def trouble(node):
            group.create_task(administer(node, self.plan.random(number, node.name, "admin")))
            group.create_task(log_xids(node, self.plan.random(number, node.name, "xid")))
            for series in node.faulty:
                fault = wear_out if series == "worn" else break_gpu
                group.create_task(fault(node, self.plan.random(number, node.name, series), series))

        async with asyncio.TaskGroup() as group:
            for step in self.plan.steps(number):
                group.create_task(fail(step))
            if self.plan.upgrades and number == 0:
                group.create_task(upgrade())
            if self.plan.grows:
                group.create_task(grow())
            for node in self.stage.nodes:
                trouble(node)

    async def _settle(self):
        """Two clean looks in a row, so that a state that is only passed through does not count."""
        began, clean = time.monotonic(), 0
        while clean < 2:
            for name, why in (await self._witness.look_at_rest()).items():
                await self._step_in(name, why)
            # In a thread, since this loop carries every link.
            violations = await asyncio.to_thread(check, self.record.snapshot())
            clean = 0 if violations else clean + 1
            if any(each.kind == "crash" for each in violations):
                # The fleet gets no time to settle, so what it has left undone says nothing.
                violations = [each for each in violations if not each.may_pass]
            if violations and time.monotonic() > began + self.plan.patience:
                break
            if violations and not any(each.may_pass for each in violations):
                break
        self.rests.append(time.monotonic() - began)
        return violations

    async def _step_in(self, name, why):
        """What the engine asks of an operator. Only the loss of its state is a reason for an orphaned cordon."""
        healthy = not any(any(node.faulty.values()) for node in self.stage.nodes if node.name == name)
        if healthy and (why != "orphaned" or any(loss.what == "bus" for loss in self.record.losses)):
            request = (ForgetRequested if why == "unlisted" else ReleaseRequested)(node=name, by="campaign")
            with suppress(BusError):
                await publish(self._witness.bus, Event.of(request, time.time()))
