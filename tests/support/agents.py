"""Runs the real agent inside the test's process, and reads what it put on the bus."""

import asyncio
import time
from contextlib import aclosing, suppress
from uuid import uuid4

import pytest

from gpu_watchdog.agent.service import Agent
from gpu_watchdog.bus.port import open_bus
from gpu_watchdog.config.settings import Settings
from gpu_watchdog.model.events.wire import decode
from gpu_watchdog.model.records import Heartbeat, Report, Requests, Task
from support.parts import eventually


async def published(bus):
    events = []
    async with aclosing(bus.read()) as batches:
        async for batch in batches:
            events += [decode(entry.subject, entry.payload) for entry in batch.entries]
            if batch.at_end:
                break
    return events


class Node:
    """One machine with the fake library and the embedded bus."""

    def __init__(self, nvml, folder, monkeypatch):
        self.nvml, self.state_dir, self._monkeypatch = nvml, folder / "state", monkeypatch
        self.bus = open_bus(Settings(state_dir=self.state_dir))
        self._agent, self._task, self._read = None, None, 0

    def config(self, **agent):
        return {"state_dir": str(self.state_dir), "agent": self.nvml.agent_config | agent}

    def settings(self, **agent):
        for name, value in self.nvml.env.items():
            self._monkeypatch.setenv(name, value)
        return Settings.model_validate(self.config(**agent))

    def launch(self, bus=None, progress=lambda: None, probe=None, **agent):
        self._agent = Agent(self.settings(**agent), bus or self.bus, progress=progress, probe=probe)
        self._task = asyncio.create_task(self._agent.run())

    async def start(self, **agent):
        """Return the events up to `agent.started`."""
        self.launch(**agent)
        return await self.until("agent.started")

    async def stop(self):
        task, self._task = self._task, None
        if task:
            task.cancel()
            with suppress(asyncio.CancelledError):
                await task
            self._read = len(await published(self.bus))

    async def until(self, event_type, timeout=30):
        """The events since those last returned, up to the next of this type."""

        async def arrived():
            assert not (self._task and self._task.done()), self._task.result()
            events = (await published(self.bus))[self._read :]
            return next((events[: n + 1] for n, event in enumerate(events) if event.type == event_type), None)

        events = await eventually(arrived, timeout)
        self._read += len(events)
        return events

    async def only(self, event_type):
        """The data of the next event, which must be of this type."""
        events = await self.until(event_type)
        assert [event.type for event in events] == [event_type]
        return events[0].data

    async def rest(self, looks=20):
        """The events of so many more looks."""
        enough = self.nvml.looks + looks
        await eventually(lambda: self.nvml.looks > enough and not len(self._agent._store.outbox))
        events = (await published(self.bus))[self._read :]
        self._read += len(events)
        return events

    async def task(self, kind, gpus=(), **fields):
        """As the engine would write it for the running agent."""
        heartbeat = Heartbeat.model_validate_json(
            (await eventually(lambda: self.bus.get("heartbeats", "gpu-01"))).value
        )
        usual = {"name": kind, "sender": heartbeat.sender, "expires": time.time() + 600}
        return Task(kind=kind, gpus=[getattr(gpu, "uuid", gpu) for gpu in gpus], **usual | fields)

    async def request(self, tasks):
        await self.bus.put("requests", "gpu-01", Requests.of(tasks, {}).model_dump_json().encode())

    async def ask(self, kind, gpus=(), **fields):
        """Make this the only request, and return its id."""
        await self.request({(request := uuid4().hex): await self.task(kind, gpus, **fields)})
        return request

    async def answer(self, kind, gpus=(), **fields):
        """Ask, and return the data of the answer."""
        request = await self.ask(kind, gpus, **fields)
        answer = (await self.until("check.completed" if kind == "check" else "task.completed"))[-1].data
        assert answer["request"] == request
        return answer

    async def report(self):
        record = await eventually(lambda: self.bus.get("reports", "gpu-01"))
        return Report.model_validate_json(record.value)

    async def watching(self, expected):
        async def matches():
            record = await self.bus.get("heartbeats", "gpu-01")
            return record and Heartbeat.model_validate_json(record.value).watching == expected

        await eventually(matches)


def types(events):
    return [event.type for event in events]


@pytest.fixture
async def node(fake_nvml, tmp_path, monkeypatch):
    node = Node(fake_nvml, tmp_path, monkeypatch)
    await node.bus.prepare()
    yield node
    await node.stop()
    await node.bus.close()
