"""How the web page copes as a fleet grows: the real command on a real nats-server, and headless Chromium.

The nodes are those of scale.py, with the demo's busy GPUs. One in a hundred has an incident.
"""

import asyncio
import re
import statistics
import time
from datetime import UTC, datetime

import httpx2
import nats
from bench import Row, Stopwatch, bench, cpu_seconds, megabytes
from scale import Simulator

from gpu_watchdog.bus.port import publish
from gpu_watchdog.demo.busy import BusyFleet
from gpu_watchdog.model.records import Report
from support.browser import chromium
from support.events import event
from support.parts import eventually
from support.web import address_of

SIZES = (1_000, 10_000)
VIEWERS, READINGS, CHANGES = 20, 8, 9
BETWEEN, CHANGE = "between readings (ms)", "a change reaches the page (ms)"

_SHOWN = (
    """while (!document.querySelector('a[title^="%s: critical"]')) await new Promise((go) => setTimeout(go, 50));"""
)
_READY = "const {showFleet} = await import('./static/fleet.js'), fleet = await (await fetch('api/fleet')).json();"
# Each gives the milliseconds until the browser has laid the result out and painted it.
_TIMED = (
    "const start = performance.now(); %s; await new Promise((done) => requestAnimationFrame(() => setTimeout(done)));"
)
_IN_BROWSER = {
    "redraw for a new reading": "showFleet(fleet)",
    "search for one rack and SKU": "search.value = 'rack=r17 h100'; search.oninput()",
    "clear the search, and draw every node": "search.value = ''; search.oninput()",
}


def busy_reports():
    limits = {"warning": 84, "critical": 89}
    for gpus in (gpus for gpus in BusyFleet().gpus.values() if len(gpus) == 8):
        thresholds = {each.slot: {"core": limits, "memory": limits} for each in gpus}
        report = Report(node="NODE", labels={"rack": "RACK"}, time=datetime.now(UTC), gpus=gpus, thresholds=thresholds)
        yield report.model_dump_json(exclude_none=True).encode()


async def watch(url):
    """Poll as the page does. Gives each answer's delay, and when each reading seen was taken."""
    delays, readings = [], set()

    async def viewer(client, number):
        await asyncio.sleep(number / VIEWERS)
        while len(readings) <= READINGS:
            start = time.monotonic()
            reply = await client.get(f"{url}api/fleet")
            delays.append(time.monotonic() - start)
            readings.add(re.match(rb'{"time":"([^"]+)"', reply.content)[1].decode())
            await asyncio.sleep(1)

    async with httpx2.AsyncClient(timeout=60, trust_env=False) as client:
        await asyncio.gather(*(viewer(client, number) for number in range(VIEWERS)))
    return delays, sorted(datetime.fromisoformat(each).timestamp() for each in readings)


async def until_shown(b, fleet, browser, number):
    """From a lost GPU's event until the open page has drawn its node as critical. Each starts at another phase."""
    node = fleet.nodes[number + 1]
    await asyncio.sleep(number / CHANGES)
    stopwatch = Stopwatch()
    await publish(b.bus, event("device.lost", node, labels=fleet.labels(node)))
    await asyncio.to_thread(browser.run, _SHOWN % node)
    return stopwatch.seconds


async def figures(size):
    async with bench() as b:
        await b.bus.prepare()
        fleet = Simulator(client := await nats.connect(b.server.url), size, *busy_reports())
        b.stack.push_async_callback(client.close)
        await fleet.start()
        b.stack.callback(asyncio.create_task(fleet.run()).cancel)
        for number, node in enumerate(fleet.nodes[::101]):
            kind = "device.lost" if number % 2 else "temperature.crossed"
            await publish(b.bus, event(kind, node, labels=fleet.labels(node), level="warning"))
        await b.engine()
        web = b.cli.start("web", config=b.config | {"web": {"listen": "127.0.0.1:0"}})
        url, pid = await address_of(web), web.process.pid
        await b.settled()
        stopwatch = Stopwatch()
        reply = await asyncio.to_thread(httpx2.get, f"{url}api/fleet", timeout=60, trust_env=False)
        found = {"first answer (ms)": 1000 * stopwatch.seconds}
        assert len(reply.json()["nodes"]) == size
        found["document, gzipped (KB)"] = reply.num_bytes_downloaded / 1000
        used = cpu_seconds(pid)
        delays, readings = await watch(url)
        found["server's CPU time per reading (ms)"] = 1000 * (cpu_seconds(pid) - used) / (len(readings) - 1)
        found[f"median answer to {VIEWERS} viewers (ms)"] = 1000 * statistics.median(delays)
        found["slowest answer (ms)"] = 1000 * max(delays)
        found[BETWEEN] = 1000 * (readings[-1] - readings[2]) / (len(readings) - 3)
        found["server's peak memory (MB)"] = megabytes(pid, "VmHWM")
        with chromium(b.folder) as browser:
            browser.emulate()
            stopwatch = Stopwatch()
            await asyncio.to_thread(browser.open, url)
            await eventually(lambda: browser.run("return document.querySelectorAll('a.mark').length") == size)
            found["open the page (ms)"] = 1000 * stopwatch.seconds
            changes = [await until_shown(b, fleet, browser, number) for number in range(CHANGES)]
            found |= {CHANGE: 1000 * statistics.median(changes), "the slowest such change (ms)": 1000 * max(changes)}
            for name, script in _IN_BROWSER.items():
                found[f"{name} (ms)"] = browser.run(f"{_READY} {_TIMED % script} return performance.now() - start")
    return found


async def measure():
    small, large = [await figures(size) for size in SIZES]
    for name, ours in large.items():
        row = Row(f"The page, {SIZES[1]:,} nodes: {name}", f"{ours:,.0f}", f"{small[name]:,.0f}")
        row.ratio = f"{ours / small[name]:.1f}"
        if name in (BETWEEN, CHANGE):
            row.target, row.met = "under 2,000", ours < 2000
        yield row
