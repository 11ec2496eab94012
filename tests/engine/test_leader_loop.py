"""When the leader stores its state, on the embedded bus."""

import asyncio
import time
from contextlib import asynccontextmanager

import pytest
from structlog.testing import capture_logs

from gpu_watchdog.bus import port
from gpu_watchdog.bus.port import publish
from gpu_watchdog.bus.sqlite import SqliteBus
from gpu_watchdog.config.engine import EngineSettings
from gpu_watchdog.engine import cpu_clock, leader_loop, worker_channel
from gpu_watchdog.engine.core.inputs import Heartbeats
from gpu_watchdog.engine.core.step import Core
from gpu_watchdog.engine.leadership import BusClock, become_leader
from gpu_watchdog.engine.worker_channel import Inbox
from gpu_watchdog.rules.loading import rules_in_force
from gpu_watchdog.store.state_store import read_state
from support.events import event
from support.parts import eventually

NEVER = 3600


@pytest.fixture
async def bus(tmp_path):
    await (bus := SqliteBus(tmp_path, NEVER)).prepare()
    yield bus
    await bus.close()


@asynccontextmanager
async def leading(bus, inbox=None):
    store, settings = await become_leader(bus, "me", 10 * NEVER, lambda: None), EngineSettings()
    core = Core(await store.load(), settings, rules_in_force(settings), "seed")
    loop = leader_loop.LeaderLoop(bus, store, core, inbox or Inbox(), BusClock(bus))
    task = asyncio.create_task(loop.run(time.monotonic(), [], lambda nodes: None, lambda: None))
    try:
        yield loop
    finally:
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)


def noise(node):
    return event("pcie.replays", node, delta=1, total=1, per_minute=1)


async def stored_nodes(bus):
    return (await read_state(bus))[0].nodes.keys()


@pytest.mark.parametrize(("seconds", "at_once"), [(NEVER, True), (0, False)])
async def test_a_backlog_is_stored_now_and_then_and_wholly_before_a_worker_sees_it(bus, monkeypatch, seconds, at_once):
    monkeypatch.setattr(port, "BATCH", 2)
    monkeypatch.setattr(leader_loop, "ROUND_SECONDS", 1e-3)
    monkeypatch.setattr(leader_loop, "CATCH_UP_SECONDS", seconds)
    names = {f"n{number}" for number in range(100)}
    for name in names:
        await publish(bus, noise(name))
    async with leading(bus) as loop:
        state = (await loop.channel.world()).state
        assert (state.nodes.keys(), state.changed) == (names, False)
    stored, head, _ = await read_state(bus)
    assert (stored.nodes.keys(), head.commits == 1) == (names, at_once)


async def test_outcomes_that_are_being_gathered_are_stored_with_an_event_and_not_for_a_decisions_echo(bus, monkeypatch):
    monkeypatch.setattr(worker_channel, "_GATHER_SECONDS", NEVER)
    async with leading(bus, inbox := Inbox()) as loop:
        await loop.channel.world()
        inbox.post(Heartbeats(heard={"heard": {}}))
        await publish(bus, event("node.reporting", "other"))
        await eventually(lambda: loop._position == 1)
        assert "heard" not in (await loop.channel.world()).state.nodes
        await publish(bus, noise("n1"))
        await eventually(lambda: not inbox.items)
        assert await stored_nodes(bus) >= {"heard", "n1"}


async def test_outcomes_that_a_term_took_and_could_not_store_are_stored_by_the_next(bus):
    async with leading(bus, inbox := Inbox()) as loop:
        await loop.channel.world()
    inbox.items.append(Heartbeats(heard={"heard": {}}))
    async with leading(bus, inbox):
        await eventually(lambda: not inbox.items)
    assert "heard" in await stored_nodes(bus)


async def test_each_decision_is_published_and_logged_once(bus):
    with capture_logs() as logs:
        async with leading(bus) as loop:
            await publish(bus, event("device.lost"))
            state = (await loop.channel.world()).state
            await eventually(lambda: state.incidents and not state.unpublished)
    assert [line["event"] for line in logs] == ["incident.opened", "node.cordoned"]
    assert (await bus.info()).last == 1 + len(logs)


async def test_a_bus_with_no_room_for_decisions_ends_no_term_and_gets_each_once_it_has(bus, monkeypatch):
    room, offered, append = 1, [], bus.append

    async def append_if_there_is_room(subject, payload, message_id):
        nonlocal room
        offered.append(subject.split(".", 2)[2])
        if not room:
            raise port.BusError("maximum messages exceeded")
        room -= 1
        await append(subject, payload, message_id)

    await publish(bus, event("device.lost"))
    monkeypatch.setattr(bus, "append", append_if_there_is_room)
    with capture_logs() as logs:
        async with leading(bus) as loop:
            state = (await loop.channel.world()).state
            await eventually(lambda: offered.count("node.cordoned") > 1)
            assert [each.type for each in state.unpublished.values()] == ["node.cordoned"]
            logged, room = [line["event"] for line in logs], 1
            await eventually(lambda: not state.unpublished)
    assert (
        logged == [line["event"] for line in logs] == ["incident.opened", "node.cordoned", leader_loop.CANNOT_PUBLISH]
    )
    assert (offered.count("incident.opened"), (await bus.info()).last) == (1, 3)


async def test_a_decision_is_logged_though_its_term_ends_before_it_is_published(bus, monkeypatch):
    offered = asyncio.Event()

    async def hang(*_):
        offered.set()
        await asyncio.sleep(NEVER)

    await publish(bus, event("device.lost"))
    monkeypatch.setattr(bus, "append", hang)
    with capture_logs() as logs:
        for _ in range(2):
            offered.clear()
            async with leading(bus):
                await offered.wait()
    assert [line["event"] for line in logs] == ["incident.opened", "node.cordoned"]


def test_the_cpu_clock_asks_the_kernel_again_once_its_reading_is_old(monkeypatch):
    wall, cpu = iter([10, 10 + cpu_clock.RESOLUTION / 2, 10 + cpu_clock.RESOLUTION]), iter([1, 2])
    with monkeypatch.context() as patch:
        patch.setattr(time, "monotonic", lambda: next(wall))
        patch.setattr(time, "thread_time", lambda: next(cpu))
        clock = cpu_clock.CpuClock()
        readings = [clock.read() for _ in range(3)]
    assert readings == [1, 1, 2]
