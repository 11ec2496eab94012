"""What `node_health()` costs a training process, and what many such processes cost the server."""

import asyncio
import json
import os
import subprocess
import sys
from collections import Counter

import nats
from bench import Row, bench, cpu_seconds
from scale import Simulator, a_real_report

from gpu_watchdog.bus.port import BusError, open_bus
from gpu_watchdog.config.settings import Settings
from gpu_watchdog.fleet.health_cache import INTERVAL
from gpu_watchdog.fleet.node_health import read_node_health
from gpu_watchdog.store.state_mirror import StateMirror

NODES, RANKS, SECONDS = 1000, 500, 30

ONE_RANK = f"""
import json, statistics, time, timeit
started = time.process_time()
from gpu_watchdog import node_health
found, started = {{"import": time.process_time() - started}}, time.perf_counter()
node_health("gpu-000001")
found["first"] = time.perf_counter() - started
while node_health("gpu-000001").level != "healthy":
    time.sleep(0.1)
calls, others = [], time.process_time() - time.thread_time()
for _ in range({SECONDS} * 100):
    time.sleep(0.01)
    started = time.perf_counter()
    node_health("gpu-000001")
    calls.append(time.perf_counter() - started)
found["thread"] = (time.process_time() - time.thread_time() - others) / {SECONDS}
found["loop"] = timeit.timeit(lambda: node_health("gpu-000001"), number=100_000, timer=time.thread_time) / 100_000
print(json.dumps(found | {{"median": statistics.median(calls), "p99": statistics.quantiles(calls, n=100)[-1]}}))
"""


async def rank(b, number, readings):
    """The readings of one rank's thread, on a connection of its own. So many threads would only measure the GIL."""
    bus, states = open_bus(Settings.model_validate(b.config)), StateMirror()
    await asyncio.sleep(INTERVAL * number / RANKS)
    try:
        while True:
            try:
                await states.catch_up(bus)
                readings[(await read_node_health(bus, states, f"gpu-{number // 8:06}")).level] += 1
            except BusError as error:
                readings[str(error)] += 1
            await asyncio.sleep(0.9 * INTERVAL)
    finally:
        await bus.close()


async def server_load(b):
    before = cpu_seconds(b.server.process.pid)
    await asyncio.sleep(SECONDS)
    return (cpu_seconds(b.server.process.pid) - before) / SECONDS


async def measure():
    report = await a_real_report()
    async with bench() as b:
        await b.bus.prepare()
        fleet = Simulator(await nats.connect(b.server.url, ping_interval=600), NODES, report)
        await fleet.start()
        running = asyncio.create_task(fleet.run())
        await b.engine()
        await b.stored_up_to(NODES)

        env = os.environ | {"GPU_WATCHDOG_BUS__URL": b.server.url}
        found = json.loads(await asyncio.to_thread(subprocess.check_output, [sys.executable, "-c", ONE_RANK], env=env))
        yield Row("`node_health`: CPU time to import it", f"{found['import']:.1f} s")
        yield Row(f"First call, {NODES:,} nodes", f"{found['first'] * 1e3:.0f} ms")
        yield Row("A later call, in a tight loop", f"{found['loop'] * 1e6:.1f} µs")
        yield Row(
            "A later call, after a step of 10 ms", f"{found['median'] * 1e6:.0f} µs (p99 {found['p99'] * 1e6:.0f} µs)"
        )
        yield Row("Its thread's CPU", f"{found['thread'] * 1e3:.1f} ms/s")

        alone, readings = await server_load(b), Counter()
        ranks = [asyncio.create_task(rank(b, number, readings)) for number in range(RANKS)]
        await asyncio.sleep(SECONDS)
        readings.clear()
        loaded = await server_load(b)
        name = f"Server's CPU with {RANKS} ranks (readings: {dict(readings)})"
        yield Row(name, f"{loaded:.3f} cores", f"{alone:.3f} cores", f"{loaded / alone:.1f}")
        for task in (*ranks, running):
            task.cancel()
        await asyncio.gather(*ranks, return_exceptions=True)
        await fleet.client.close()
