"""The agent's CPU and memory with 8 GPUs, idle and at work, against nvitop's collector on the same fake library."""

import asyncio
import os

from bench import Row, bench, cpu_seconds, megabytes

from support.daemons import Daemons
from support.nvml import GIB
from support.parts import ROOT

SECONDS = 60
# It pins another nvidia-ml-py, so `make bench` gives it an environment of its own.
NVITOP_PYTHON = ROOT / ".tools/nvitop/bin/python"
# It follows only the processes below `root_pids`. The agent names every GPU's process, so it is given them too.
COLLECTOR = """
import os, time, nvitop
root = nvitop.HostProcess(os.getppid())  # The collector holds it only weakly.
collector = nvitop.ResourceMetricCollector(nvitop.Device.all(), root_pids={root.pid}, interval=1.0)
collector.start(tag="bench")
time.sleep(3.3)
means = [name for name in collector.collect() if name.endswith("mean")]
gpus, jobs = (sum(metric in name for name in means) for metric in ("temperature", "gpu_sm_utilization"))
print(gpus, "GPUs,", jobs, "processes", flush=True)
time.sleep(3600)
"""


def put_to_work(node, daemons):
    for gpu in node.gpus:
        daemons.start(name := f"job-{gpu.number}", "sleep", "3600")
        pid = daemons.processes[name].pid
        (node.root / f"proc/{pid}").symlink_to(f"/proc/{pid}")
        gpu.set(pids=[pid], used=60 * GIB, celsius="60~70", memory_celsius="65~72", utilization="88~100")


def let_drift(node, daemons):
    """A real card's temperatures and power move a little even when it is idle. Here they all move each second."""
    for gpu in node.gpus:
        gpu.set(celsius="39~41", memory_celsius="44~46", milliwatts="68000~74000")


async def compare(change):
    """Milliseconds of CPU a second, ours and theirs; then our PSS and RSS, and their PSS."""
    async with bench() as b:
        node, daemons = b.gpus(8), Daemons(b.folder)
        b.stack.callback(daemons.stop)
        if change:
            change(node, daemons)
        jobs = len(daemons.processes)
        await b.bus.prepare()
        agent = (await b.agent(node)).process.pid
        node.stop_counting()
        daemons.start("nvitop", NVITOP_PYTHON, "-c", COLLECTOR, env=os.environ | node.env)
        daemons.wait_until(lambda: f"8 GPUs, {jobs} processes" in daemons.log("nvitop"), timeout=30)
        assert "FunctionNotFound" not in daemons.log("nvitop"), "the fake library lacks a call that nvitop makes"
        pids = agent, daemons.processes["nvitop"].pid
        before = [cpu_seconds(pid) for pid in pids]
        await asyncio.sleep(SECONDS)
        ours, theirs = ((cpu_seconds(pid) - was) / SECONDS * 1000 for pid, was in zip(pids, before, strict=True))
        assert daemons.processes["nvitop"].poll() is None and "Traceback" not in daemons.log("nvitop")
        return ours, theirs, megabytes(agent), megabytes(agent, "Rss"), megabytes(pids[1])


async def measure():
    cases = {"idle GPUs": None, "idle GPUs whose readings move": let_drift, "working GPUs": put_to_work}
    for gpus, change in cases.items():
        ours, theirs, pss, rss, their_pss = await compare(change)
        target = () if change is let_drift else ("at most 0.33", ours <= theirs / 3)
        yield Row(f"Agent's CPU, 8 {gpus}", f"{ours:.1f} ms/s", f"{theirs:.1f} ms/s", f"{ours / theirs:.2f}", *target)
    yield Row(
        "Agent's memory (PSS)",
        f"{pss:.0f} MB (RSS {rss:.0f})",
        f"{their_pss:.0f} MB",
        f"{pss / their_pss:.1f}",
        "at most 65 MB",
        pss <= 65,
    )
