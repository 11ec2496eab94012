"""How soon one node is cordoned, and how fast a thousand are, against bare lightkube calls to the same API server."""

import asyncio
import statistics
import time
from contextlib import asynccontextmanager

from bench import LOST, Row, Stopwatch, bench
from lightkube import AsyncClient, KubeConfig
from lightkube.resources.core_v1 import Node

from gpu_watchdog.bus.port import publish
from gpu_watchdog.engine.workers.scheduler import CALLS_AT_ONCE
from gpu_watchdog.model.events.base import Event
from gpu_watchdog.model.events.commands import ReleaseRequested
from support.events import event

SAMPLES, FLEET = 100, 1000


@asynccontextmanager
async def watching(client, **options):
    """A queue of (time, name, unschedulable), one for each change that the API server makes."""
    changes = asyncio.Queue()

    async def watch():
        async for _, node in client.watch(Node, **options):
            changes.put_nowait((time.perf_counter(), node.metadata.name, bool(node.spec.unschedulable)))

    task = asyncio.create_task(watch())
    yield changes
    task.cancel()


async def until(changes, name, unschedulable):
    while (change := await changes.get())[1:] != (name, unschedulable):
        pass
    return change[0]


async def xid_to_cordon():
    async with bench() as b:
        kube, node = b.kubernetes(), b.gpus()
        kube.add_nodes("gpu-01", "bare")
        client = AsyncClient(KubeConfig.from_file(kube.kubeconfig))
        await b.engine(
            "rules: [{name: xid, event: xid.logged, actions: [cordon], until: manual}]", scheduler=kube.config
        )
        await b.agent(node)
        ours, bare = [], []
        async with watching(client) as changes:
            for sample in range(SAMPLES + 3):
                await asyncio.sleep(0.15)
                started = time.perf_counter()
                # A new code each time, since repeats of one are sent as counts.
                node.gpus[0].xid(200 + sample, nvml=False)
                ours.append(await until(changes, "gpu-01", True) - started)
                await publish(b.bus, Event.of(ReleaseRequested(node="gpu-01", by="benchmark"), time.time()))
                await until(changes, "gpu-01", False)
                await asyncio.sleep(0.15)
                watch = Stopwatch()
                await client.patch(Node, "bare", {"spec": {"unschedulable": True}})
                bare.append(watch.seconds)
                await client.patch(Node, "bare", {"spec": {"unschedulable": False}})
        await client.close()
    median, p99, call = (
        statistics.median(ours[3:]),
        statistics.quantiles(ours[3:], n=100)[98],
        statistics.median(bare[3:]),
    )
    figures = f"{median * 1000:.1f} ms (p99 {p99 * 1000:.0f} ms)"
    return Row(
        "Xid line to unschedulable",
        figures,
        f"{call * 1000:.1f} ms",
        f"{median / call:.1f}",
        "at most 2, never above 3",
        median <= 2 * call,
    )


async def mass_failure():
    async with bench() as b:
        kube = b.kubernetes()
        names, others = ([f"{kind}-{number}" for number in range(FLEET)] for kind in ("gpu", "bare"))
        kube.add_nodes(*names, *others)
        client, slots = AsyncClient(KubeConfig.from_file(kube.kubeconfig)), asyncio.Semaphore(CALLS_AT_ONCE)
        await b.engine(LOST, scheduler=kube.config)

        async def cordon(name):
            async with slots:
                version = (await client.get(Node, name)).metadata.resourceVersion
                await client.patch(
                    Node, name, {"metadata": {"resourceVersion": version}, "spec": {"unschedulable": True}}
                )

        async def rate(work, prefix):
            """Both are timed to the last change that the same watch sees."""
            watch, out = Stopwatch(), set()
            task = asyncio.gather(*work)
            while len(out) < FLEET:
                if (name := (await changes.get())[1]).startswith(prefix):
                    out.add(name)
            seconds = watch.seconds
            await task
            return FLEET / seconds

        faults = [event("device.lost", name) for name in names]
        async with watching(client, fields={"spec.unschedulable": "true"}) as changes:
            await asyncio.sleep(2)
            bare = await rate(map(cordon, others), "bare")
            ours = await rate((publish(b.bus, fault) for fault in faults), "gpu")
        await client.close()
    return Row(
        "1,000 nodes fail at once",
        f"{ours:.0f}/s",
        f"{bare:.0f}/s",
        f"{ours / bare:.2f}",
        "at least 0.85",
        ours >= 0.85 * bare,
    )


async def measure():
    yield await xid_to_cordon()
    yield await mass_failure()
