"""What 8 RDMA ports and a BMC add to an agent with 8 GPUs. The agents run side by side.

The target is set against the agent of commit 3bde559, which reads only GPUs: name the `watchdog` folder of its checkout
in BASELINE. Without that, the baseline is today's agent on a node with no ports, and the row has no target.
"""

import asyncio
import os
from contextlib import AsyncExitStack, closing
from pathlib import Path

from agent_cost import put_to_work
from bench import Row, bench, cpu_seconds, megabytes

from support.bmc import Bmc
from support.daemons import Daemons
from support.host import Host
from support.rdma import add_ports

SECONDS = 120
BASELINE = os.environ.get("BASELINE")


async def start(stack, working, ports=False, bmc=False):
    b = await stack.enter_async_context(bench())
    node, daemons, env = b.gpus(8), Daemons(b.folder), {}
    stack.callback(daemons.stop)
    host = Host(node.root)
    for gpu in node.gpus:
        host.add_nvidia(gpu.pci)
    if working:
        put_to_work(node, daemons)
    if ports:
        add_ports(host)
    elif BASELINE:
        # Python would quietly take today's agent instead.
        assert Path(BASELINE, "gpu_watchdog").is_dir(), f"BASELINE: {BASELINE} has no gpu_watchdog folder"
        env["PYTHONPATH"] = str(Path(BASELINE).resolve())
    if bmc:
        env |= stack.enter_context(closing(Bmc(b.folder / "bmc"))).attach(host)
    await b.bus.prepare()
    agent = await b.agent(node, env)
    node.stop_counting()
    return agent.process.pid


def seconds_with_ended_children(pid):
    ticks = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[13:15]
    return cpu_seconds(pid) + sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")


async def measure():
    for working in (False, True):
        async with AsyncExitStack() as stack:
            pids = [await start(stack, working, *parts) for parts in ((), (True,), (True, True))]
            await asyncio.sleep(15)
            before = [seconds_with_ended_children(pid) for pid in pids]
            await asyncio.sleep(SECONDS)
            after = [seconds_with_ended_children(pid) for pid in pids]
            plain, ports, both = ((now - was) / SECONDS * 1000 for was, now in zip(before, after, strict=True))
        gpus = f"8 {'working' if working else 'idle'} GPUs"
        baseline = f"{plain:.1f} ms/s" + ("" if BASELINE else " (today's, with no ports)")
        target = ("at most 1.25", ports <= 1.25 * plain) if BASELINE else ()
        yield Row(f"Agent's CPU, {gpus} and 8 ports", f"{ports:.1f} ms/s", baseline, f"{ports / plain:.2f}", *target)
        yield Row("The same with a BMC, and ipmitool's time", f"{both:.1f} ms/s", baseline, f"{both / plain:.2f}")
    # Alone, since agents would share pages.
    async with AsyncExitStack() as stack:
        pid = await start(stack, working=True, ports=True, bmc=True)
        await asyncio.sleep(SECONDS - 30)
        pss, rss = megabytes(pid), megabytes(pid, "Rss")
    yield Row("Agent's memory (PSS), with both", f"{pss:.0f} MB (RSS {rss:.0f})", "", "", "at most 65 MB", pss <= 65)
