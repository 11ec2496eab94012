"""What the benchmarks share: the tests' real servers in a scratch folder, and the form of a result."""

import asyncio
import json
import os
import subprocess
import tempfile
import time
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from gpu_watchdog.bus.port import open_bus
from gpu_watchdog.config.settings import Settings
from gpu_watchdog.store.state_store import HEAD, parse_head
from support import nvml
from support.commands import COMMAND, Commands
from support.kubernetes import Cluster
from support.nats import NatsServer
from support.parts import eventually

LOST = "rules: [{name: lost, event: device.lost, actions: [cordon]}]"


@dataclass
class Row:
    measure: str
    ours: str
    baseline: str = ""
    ratio: str = ""
    target: str = ""
    met: bool | None = None


class Bench:
    def __init__(self, folder, stack):
        self.folder, self.stack = folder, stack
        self.cli = Commands(folder)
        self.server = NatsServer(folder / "nats").start()
        stack.callback(self.server.stop)
        stack.callback(self.stop_daemons)
        self.config = {"state_dir": str(folder / "state"), "bus": {"url": self.server.url}}
        self.bus = open_bus(Settings.model_validate(self.config))
        stack.push_async_callback(self.bus.close)

    def stop_daemons(self):
        for daemon in self.cli.daemons:
            daemon.stop()

    def command(self, *words):
        (config := self.folder / "reader.yaml").write_text(json.dumps(self.config))
        return [COMMAND, *words, "-c", config]

    def kubernetes(self):
        (folder := self.folder / "kubernetes").mkdir()
        cluster = Cluster(folder)
        self.stack.callback(cluster.daemons.stop)
        cluster.start()
        return cluster

    def gpus(self, count=8):
        (folder := self.folder / "nvml-node").mkdir()
        node = nvml.FakeNvml(folder, nvml.build(folder))
        for _ in range(count):
            node.add("h100")
        return node

    async def engine(self, rules=None, **settings):
        if rules:
            (self.folder / "rules.yaml").write_text(rules if isinstance(rules, str) else json.dumps(rules))
            settings["rules"] = str(self.folder / "rules.yaml")
        engine = self.cli.start("engine", config=self.config | {"engine": {"max_cordoned": "100%"} | settings})
        await eventually(lambda: '"leading"' in engine.log, timeout=120)
        return engine

    async def agent(self, node, env=None, /, **settings):
        """With the default interval and heartbeat."""
        section = node.agent_config | {"interval": "1s", "heartbeat": "10s"} | settings
        agent = self.cli.start("agent", config=self.config | {"agent": section}, env=node.env | (env or {}))
        await eventually(lambda: node.looks > 2)
        return agent

    async def stored_up_to(self, position):
        """Return when the engine has stored its state as of this position."""
        while parse_head(await self.bus.get("engine", HEAD)).position < position:
            await asyncio.sleep(0.02)

    async def settled(self):
        """Return when the engine has stopped publishing decisions."""
        last = None
        while last != (last := (await self.bus.info()).last):
            await asyncio.sleep(1)


@asynccontextmanager
async def bench():
    async with AsyncExitStack() as stack:
        yield Bench(Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="gpu-watchdog-bench-"))), stack)


def seconds_of(argv):
    """Of a whole process. 124 is the status of a `wait` that has timed out."""
    watch = Stopwatch()
    done = subprocess.run(argv, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
    assert done.returncode in (0, 124), done.stderr
    return watch.seconds


def family(pid):
    children = " ".join(path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/children")).split()
    return [pid, *(each for child in children for each in family(int(child)))]


def cpu_seconds(pid):
    """Of a process and its living children, with their threads that have ended. The ids are clock_getcpuclockid's."""
    return sum(time.clock_gettime(~member << 3 | 2) for member in family(pid))


def megabytes(pid, kind="Pss"):
    """`Pss` or `Rss` of a process and its children, or `VmHWM` for their peaks."""
    file = "status" if kind == "VmHWM" else "smaps_rollup"
    lines = (line for member in family(pid) for line in Path(f"/proc/{member}/{file}").read_text().splitlines())
    return sum(int(line.split()[1]) for line in lines if line.startswith(f"{kind}:")) * 1024 / 1e6


def machine():
    model = next((line for line in Path("/proc/cpuinfo").read_text().splitlines() if "model name" in line), ": ?")
    return f"{os.cpu_count()} cores ({model.partition(': ')[2]}), load {os.getloadavg()[0]:.1f}"


class Stopwatch:
    def __init__(self):
        self._started = time.perf_counter()

    @property
    def seconds(self):
        return time.perf_counter() - self._started
