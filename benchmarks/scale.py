"""Simulated fleets of growing size: every node has 8 GPUs, a heartbeat each 10 s and a report each minute."""

import asyncio
import os
import signal
import statistics
import time
from itertools import cycle

import nats
from bench import Row, Stopwatch, bench, cpu_seconds, megabytes, seconds_of

from gpu_watchdog.bus.port import open_bus, publish
from gpu_watchdog.config.settings import Settings
from gpu_watchdog.fleet.selection import Wanted
from gpu_watchdog.fleet.waiting import PAUSE, Lookout
from gpu_watchdog.model.records import Heartbeat
from support.events import event
from support.parts import eventually

SIZES = [int(size) for size in os.environ.get("BENCH_NODES", "1000,10000,100000").split(",")]
SECONDS, ROUNDS = 30, 3
# With the seconds that each may take at 10,000 nodes. No node has 9 GPUs, so that `wait` takes one whole look.
COMMANDS = {
    "status": 3,
    "gpus": 3,
    "gpus --by sku": 1.5,
    "gpus --label rack=r7": 1.5,
    "gpus --sku a100": 1.5,
    "wait --count 9 --timeout 0": 1.5,
}


async def a_real_report():
    async with bench() as b:
        await b.bus.prepare()
        await b.agent(b.gpus(8), node="NODE", labels={"rack": "RACK"})
        return (await eventually(lambda: b.bus.get("reports", "NODE"))).value


class Simulator:
    def __init__(self, client, size, *reports):
        """The nodes take turns at the `reports`, in which NODE and RACK stand for their own."""
        self.client = client
        self.nodes = [f"gpu-{number:06}" for number in range(size)]
        self.racks = {node: f"r{number // 40}".encode() for number, node in enumerate(self.nodes)}
        self.shapes = dict(zip(self.nodes, cycle(reports), strict=False))
        self.beat = Heartbeat(interval=10, watching=True, labels={"rack": "RACK"}).model_dump_json().encode()
        self.beats = 0

    async def send(self, messages):
        """The last of each hundred waits for its acknowledgement, so that the server is never flooded."""
        for number, message in enumerate(messages, 1):
            await (self.client.publish(*message) if number % 100 else self.client.request(*message, timeout=60))

    def heartbeats(self, nodes):
        return ((f"$KV.gpuwatchdog_heartbeats.{node}", self.beat.replace(b"RACK", self.racks[node])) for node in nodes)

    def reports(self, nodes):
        for node in nodes:
            report = self.shapes[node].replace(b"NODE", node.encode(), 1).replace(b"RACK", self.racks[node], 1)
            yield f"$KV.gpuwatchdog_reports.{node}", report

    def labels(self, node):
        return {"rack": self.racks[node].decode()}

    async def start(self):
        starts = (event("agent.started", node, labels=self.labels(node)) for node in self.nodes)
        await self.send(self.reports(self.nodes))
        await self.send(self.heartbeats(self.nodes))
        await self.send(
            (f"gpuwatchdog.events.{each.node}.agent.started", each.model_dump_json().encode()) for each in starts
        )

    async def run(self):
        started, tick = time.monotonic(), 0
        while tick := tick + 1:
            await self.send(self.heartbeats(beating := self.nodes[tick % 100 :: 100]))
            await self.send(self.reports(self.nodes[tick % 600 :: 600]))
            self.beats += len(beating)
            await asyncio.sleep(started + tick / 10 - time.monotonic())


async def a_later_look(b):
    """At the pace of `wait`, for GPUs that the fleet has, but never enough of."""

    async def looks():
        bus, lookout, times = open_bus(Settings.model_validate(b.config)), Lookout(Wanted(free=True, count=9)), []
        for _ in range(2 + ROUNDS):
            watch = Stopwatch()
            await lookout.look(bus)
            times.append(watch.seconds)
            await asyncio.sleep(PAUSE)
        await bus.close()
        return statistics.median(times[2:])

    return await asyncio.to_thread(asyncio.run, looks())


async def figures(size, report):
    async with bench() as b:
        await b.bus.prepare()
        fleet = Simulator(await nats.connect(b.server.url, ping_interval=600), size, report)
        await fleet.start()
        running = asyncio.create_task(fleet.run())
        engine = await b.engine()
        await b.stored_up_to(size)
        await asyncio.sleep(5)
        before, beats = cpu_seconds(engine.process.pid), fleet.beats
        await asyncio.sleep(SECONDS)
        found = {"core": (cpu_seconds(engine.process.pid) - before) / SECONDS}
        found["load"] = (fleet.beats - beats) / (size * SECONDS / 10)
        rounds = ROUNDS if size <= 10_000 else 1
        for command in COMMANDS:
            times = [await asyncio.to_thread(seconds_of, b.command(*command.split())) for _ in range(rounds)]
            found[command] = statistics.median(times)
        found["look"] = await a_later_look(b)
        found["memory"] = megabytes(engine.process.pid, "VmHWM")
        engine.stop(signal.SIGKILL)
        watch = Stopwatch()
        await publish(b.bus, event("device.lost", fleet.nodes[0]))
        engine = await b.engine()
        await eventually(lambda: "node.cordoned" in engine.log, timeout=300)
        found["restart"] = watch.seconds
        running.cancel()
        await fleet.client.close()
    return found


async def measure():
    report, smaller = await a_real_report(), None
    forms = {
        "memory": ("engine's peak memory", "{:.0f} MB", 400),
        "core": ("engine's CPU", "{:.2f} cores", 0.5),
        **{command: (f"`{command}`", "{:.1f} s", limit) for command, limit in COMMANDS.items()},
        "look": ("a later look of `wait`", "{:.2f} s", 1.5),
        "restart": ("SIGKILL to acting again", "{:.1f} s", 15),
    }
    for size in SIZES:
        found = await figures(size, report)
        for key, (name, form, limit) in forms.items():
            row = Row(f"{size:,} nodes: {name}", form.format(found[key]))
            if smaller:
                growth, fleet_growth = found[key] / smaller[1][key], size / smaller[0]
                row.baseline, row.ratio = f"{smaller[0]:,} nodes", f"{growth:.1f}"
                row.target, row.met = f"at most {fleet_growth:g}", growth <= fleet_growth
            if size == 10_000:
                row.target = ", ".join(filter(None, (row.target, f"under {form.format(limit)}")))
                row.met = row.met is not False and found[key] < limit
            yield row
        if found["load"] < 0.95:
            yield Row(f"{size:,} nodes: share of heartbeats that the machine managed to send", f"{found['load']:.0%}")
        smaller = size, found
