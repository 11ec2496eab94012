"""The shortcuts that a large fleet needs give the same answers as reading and judging everything."""

import random
import time
from datetime import UTC, datetime

import msgspec
import pytest

from gpu_watchdog.fleet import inventory
from gpu_watchdog.fleet.inventory import Inventory, InventoryReader, read_inventory
from gpu_watchdog.fleet.selection import Wanted
from gpu_watchdog.fleet.waiting import Lookout
from gpu_watchdog.model.allocations import Allocation, Claim, Pool, Survey
from gpu_watchdog.model.records import Heartbeat, Report
from gpu_watchdog.model.snapshot import Owner
from gpu_watchdog.model.state import NodeState, State
from gpu_watchdog.model.subjects import escape
from gpu_watchdog.store.state_store import Head, StateStore
from gpu_watchdog.web.picture import Picture
from support.events import event
from support.inventory import GIB, cards

NAMES = [f"n{number}.example" for number in range(12)]
RACKS = [{}, {"rack": "r1"}, {"rack": "r2"}, {"rack": "r3"}]


class RandomFleet:
    def __init__(self, bus, seed):
        self.bus, self.draw = bus, random.Random(seed)
        self.state, self.store = State(), StateStore(bus, Head(), 0)

    async def fill(self):
        for change in (self.report, self.beat, self.allocate, self.judge):
            for name in self.draw.sample(NAMES, len(NAMES) - 1):
                await change(name)
        await self.survey("")
        return self

    async def change(self):
        changes = [self.report, self.beat, self.allocate, self.judge] * 3 + [self.survey]
        await self.draw.choice(changes)(self.draw.choice(NAMES))

    async def report(self, name):
        draw = self.draw
        gpus = cards(draw.choice(["h100", "t4", "mi300"]), 3) + cards("a100", draw.randrange(2), ["1g.10gb"], first=3)
        for gpu in draw.sample(gpus, draw.randrange(4)):
            gpu.owners = [Owner(pid=1, user="ada", slurm_job="7")]
        report = Report(node=name, labels=draw.choice(RACKS), time=datetime.now(UTC), gpus=gpus)
        await self.bus.put("reports", escape(name), report.model_dump_json().encode())

    async def beat(self, name):
        beat = Heartbeat(interval=600, watching=self.draw.random() < 0.8)
        await self.bus.put("heartbeats", escape(name), beat.model_dump_json().encode())

    async def allocate(self, name):
        size = self.draw.choice([3, 6])
        pool = Pool("gpu", size, size, claims=[Claim(1, "ada", "7")] * self.draw.randrange(3))
        node = Allocation(1, self.draw.random() < 0.2, pools=[pool], labels=self.draw.choice(RACKS))
        await self.bus.put("allocations", escape(name), msgspec.json.encode(node))

    async def survey(self, _):
        survey = Survey(1, self.draw.choice(["slurm", None]), 0, 600)
        await self.bus.put("allocations", "_fleet", msgspec.json.encode(survey))

    async def judge(self, name):
        draw, hot = self.draw, event("temperature.crossed", name)
        node = NodeState(labels=draw.choice(RACKS), scheduler_labels=draw.choice([None, {}]), stated=True)
        node.conditions = draw.choice([{}, {hot.condition: hot}])
        self.state.nodes.put(name, node)
        await self.store.commit(self.state, holder=draw.choice(["engine"] * 5 + [None]), lease=600)

    def wanted(self):
        choices = {
            "skus": [frozenset({"h100"}), frozenset({"t4", "a100"})],
            "vendor": ["AMD", "nvidia"],
            "min_memory": [9 * GIB, 40 * GIB],
            "free": [True],
            "count": [2, 3],
            "labels": RACKS,
            "devices": [{"gpu": 1}],
            "nodes": [frozenset(self.draw.sample(NAMES, 2))],
            "users": [frozenset({"ada"})],
        }
        return Wanted(**{name: self.draw.choice(each) for name, each in choices.items() if self.draw.random() < 0.3})


def the_long_way(whole, wanted, source="all"):
    rows = (list(whole.select(Wanted(), source, [name])) for name in whole.names(source))
    suitable = (own for own in rows if own and wanted.suits_node(own[0]["node"], own[0]["labels"]))
    return [row for own in suitable for row in wanted.select(own)]


def places(rows):
    return [(row["node"], row["pci"], row["state"], row["health"]) for row in rows]


@pytest.mark.parametrize("seed", range(3))
async def test_a_filter_finds_the_same_gpus_without_reading_or_judging_the_others(bus, monkeypatch, seed):
    monkeypatch.setattr(inventory, "FEW", 6)
    fleet, narrowed, found = await RandomFleet(bus, seed).fill(), 0, 0
    whole = await read_inventory(bus)
    for _ in range(60):
        part = await read_inventory(bus, wanted := fleet.wanted())
        for source in ("all", "driver", "scheduler"):
            rows = places(part.select(wanted, source))
            assert rows == places(the_long_way(whole, wanted, source))
            found += len(rows)
        narrowed += bool(part.unread)
        assert part.misspelt(NAMES) == whole.misspelt(NAMES)
    assert narrowed and found


@pytest.mark.parametrize("seed", range(3))
async def test_a_picture_built_on_the_last_is_the_same_as_a_new_one(bus, seed):
    fleet, reader, picture = await RandomFleet(bus, seed).fill(), InventoryReader(), None
    for _ in range(60):
        now = time.time()
        picture = await Picture.take(await reader.read(bus), now, picture)
        assert picture.fleet() == (await Picture.take(await read_inventory(bus), now)).fleet()
        await fleet.change()


@pytest.mark.parametrize("seed", range(3))
async def test_a_wait_sees_free_gpus_at_the_first_look_after_they_are(bus, seed):
    fleet, wanted = await RandomFleet(bus, seed).fill(), Wanted(free=True, count=3, skus=frozenset({"h100"}))
    lookout, outcomes = Lookout(wanted), set()
    for _ in range(150):
        found, _ = await lookout.look(bus)
        assert places(found) == places(the_long_way(await read_inventory(bus), wanted))
        outcomes.add(bool(found))
        lookout = Lookout(wanted) if found else lookout
        await fleet.change()
    assert outcomes == {False, True}


async def test_a_second_look_judges_only_the_node_that_has_changed(bus, monkeypatch):
    fleet, judged, node = await RandomFleet(bus, 0).fill(), [], Inventory.node
    lookout = Lookout(Wanted(free=True, min_memory=1024 * GIB))
    await lookout.look(bus)
    select = Inventory.select
    # Whether such GPUs exist at all is another question.
    monkeypatch.setattr(Inventory, "select", lambda *given, **more: select(*given, **more) if given[1].free else ())
    monkeypatch.setattr(Inventory, "node", lambda self, name: judged.append(name) or node(self, name))
    await fleet.report(NAMES[0])
    await lookout.look(bus)
    assert judged == [NAMES[0]]
