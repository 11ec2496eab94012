"""The failures. Each is a context manager: it begins on entry, and is mended on exit."""

import asyncio
import resource
import shutil
import signal
import time
from collections import defaultdict
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial

from campaign.buses import PREFIX
from campaign.record import JUMP, Loss
from support.parts import eventually


class Injector:
    def __init__(self, stage, witness):
        self._stage, self._witness, self._record = stage, witness, stage.record
        self._busy = defaultdict(asyncio.Lock)

    async def inject(self, step):
        """Failures overlap, except that two of one family on one target take turns."""
        stage, (family, failure) = self._stage, KINDS[step.kind]
        if step.kind.endswith(("agent", "machine", "node")):
            target = stage.nodes[step.pick % len(stage.nodes)]
        elif step.kind.endswith("engine"):
            # The leader, three times in four.
            target = sorted(stage.engines, key=lambda each: each.pid != stage.bus.leader)[step.pick % 4 == 0]
        else:
            target = stage.bus.servers[step.pick % 3] if step.kind.endswith("server") else None
        async with target.busy[family] if target and family != "nats" else self._busy[family]:
            if family == "nats":
                await stage.bus.outwait_creation()
            self._record.failures.append((step.kind, target.name if target else "", time.time()))
            async with asynccontextmanager(failure)(self, target, step.pick):
                await asyncio.sleep(step.seconds)

    async def upgrade(self):
        """As docs/how-to/upgrade.md says: the engines together, and then the agents. Failures go on meanwhile."""
        for daemons in (self._stage.engines, *([node] for node in self._stage.nodes)):
            async with AsyncExitStack() as stack:
                for daemon in daemons:
                    await stack.enter_async_context(daemon.busy["process"])
                for daemon in daemons:
                    self._record.failures.append(("upgrade", daemon.name, time.time()))
                    await daemon.kill(signal.SIGTERM)
                for daemon in daemons:
                    daemon.code = {}
                    await daemon.start()
            await asyncio.sleep(3)

    async def _kill(self, process, _):
        await process.kill()
        yield
        await process.start()

    async def _freeze(self, process, _):
        process.signal(signal.SIGSTOP)
        yield
        process.signal(signal.SIGCONT)

    async def _kill_cluster(self, *_):
        await asyncio.gather(*(server.kill() for server in self._stage.bus.servers))
        yield
        for server in self._stage.bus.servers:
            await server.start()

    async def _cut(self, daemon, _):
        link = daemon.link if daemon else self._stage.scheduler.link
        link.cut()
        yield
        link.mend()

    async def _stall(self, daemon, _):
        link = daemon.link if daemon else self._stage.scheduler.link
        link.stall()
        yield
        link.mend()

    async def _lose_answer(self, engine, _):
        """The engine cannot know whether its commit was stored."""
        engine.link.cut_after(f"HPUB $KV.{PREFIX}_engine.".encode())
        yield
        # A standby commits nothing.
        self._record.misses += ["lose answer to engine"] * (not engine.link.is_cut)
        engine.link.mend()

    async def _long_outage(self, node, _):
        """An event is stored, its acknowledgement lost, and it is sent again when the stream has forgotten its id."""
        node.link.cut_after(f"HPUB {PREFIX}.events.".encode())
        node.xid()
        yield
        await asyncio.sleep(self._stage.plan.window)
        node.link.mend()

    async def _fill_disk(self, node, _):
        # The limit kills a process that has only just started: Python has yet to ignore SIGXFSZ.
        await node.looked()
        node.limit_files(0)
        node.xid()
        yield
        node.limit_files(resource.RLIM_INFINITY)
        # Until it has saved again, a kill would be the failure below.
        await node.looked()

    async def _kill_on_full_disk(self, node, _):
        await node.looked()
        async with self._destroying("agent", node.name), self._destroying(*["bus"] * self._stage.plan.embedded):
            node.limit_files(0)
            node.xid()
            yield
            await node.kill()
            await node.start()
            await node.looked()

    async def _damage_state(self, node, pick):
        async with self._destroying("agent", node.name):
            await node.kill()
            for path in (node.folder / "state").glob("agent.db*"):
                content = path.read_bytes()
                path.write_bytes(content[:50] if pick % 2 else b"\xa5" * len(content))
            yield
            await node.start()
            await node.looked()

    async def _damage_bus(self, node, pick):
        """The embedded one, while it is in use or not."""
        async with self._destroying("bus"):
            if pick % 2:
                await node.kill()
            for path in (node.folder / "state").glob("bus.db*"):
                if pick % 2 and "damaged" not in path.name:
                    path.write_bytes(b"\xa5" * path.stat().st_size)
                else:
                    path.unlink(missing_ok=True)
            yield
            if pick % 2:
                await node.start()
            await node.looked()
            await self._witness.catch_up(60)

    async def _replace(self, node, pick, renamed=False):
        """Another machine takes the node's place, under its name or, as in a cloud, under a new one."""
        is_deleted = renamed or (pick % 2)
        name = f"{node.name}x" if renamed else node.name
        # An agent's first start reads the log from its end.
        async with self._destroying("agent", node.name), self._destroying("agent", name), node.busy["scheduler"]:
            await node.kill()
            if is_deleted:
                await self._delete(node)
            yield
            node.take_new_cards(name)
            if is_deleted:
                await self._stage.join(node)
            await node.start()
            await node.looked()

    async def _register_again(self, node, _):
        async with node.busy["scheduler"]:
            await self._delete(node)
            yield
            await self._stage.join(node)
            self._record.deletions.append((node.name, time.time()))

    async def _delete(self, node):
        await self._stage.scheduler.remove(node)
        node.lose_job()
        self._record.deletions.append((node.name, time.time()))

    async def _wipe_stream(self, *_):
        async def deleted():
            return (await self._stage.bus.ask(f"STREAM.DELETE.{PREFIX}")).get("success")

        async with self._destroying("stream"):
            await eventually(deleted, 120)
        yield

    async def _wipe_bus(self, *_):
        """Every server loses its disk: the stream, the heartbeats and the engine's state."""
        async with self._destroying("bus"):
            await asyncio.gather(*(server.kill() for server in self._stage.bus.servers))
            for server in self._stage.bus.servers:
                shutil.rmtree(server.folder / "store", ignore_errors=True)
            yield
        for server in self._stage.bus.servers:
            await server.start()

    async def _jump(self, daemon, pick):
        daemon.clock.set(JUMP * (1, -1, 24, -24)[pick // 20 % 4])
        await asyncio.sleep(daemon.clock.LAG)
        yield
        daemon.clock.set(0)

    async def _fail_slack(self, _, pick, stalls=False):
        slack = self._stage.slack
        before = len(slack.requests)
        if stalls:
            slack.stall()
        elif pick % 2:
            slack.fail(500, times=1000)
        else:
            slack.rate_limit(times=1000)
        yield
        self._record.misses += ["stall slack" if stalls else "fail slack"] * (len(slack.requests) == before)
        slack.recover()

    @asynccontextmanager
    async def _destroying(self, what=None, node=None):
        if what is None:
            yield
            return
        if what != "agent":
            # What the witness has not seen by now, the checker must excuse.
            await self._witness.catch_up(20)
        self._record.losses.append(loss := Loss(what, time.time(), float("inf"), node))
        yield
        loss.end = time.time()

    async def administer(self, node, seconds, take_over):
        """Cordon a node for a while. With `take_over`, even one that the watchdog has out, by uncordoning it first."""
        scheduler = self._stage.scheduler
        overruled = take_over and await scheduler.set_out(node, False, anyones=True)
        if await scheduler.set_out(node, True):
            await asyncio.sleep(seconds)
            await scheduler.set_out(node, False)
        if overruled:
            self._record.overrulings.append((node, time.time()))


KINDS = {
    "kill agent": ("process", Injector._kill),
    "kill engine": ("process", Injector._kill),
    "kill server": ("nats", Injector._kill),
    "kill cluster": ("nats", Injector._kill_cluster),
    "freeze agent": ("process", Injector._freeze),
    "freeze engine": ("process", Injector._freeze),
    "freeze server": ("nats", Injector._freeze),
    "cut agent": ("link", Injector._cut),
    "cut engine": ("link", Injector._cut),
    "stall agent": ("link", Injector._stall),
    "stall engine": ("link", Injector._stall),
    "lose answer to engine": ("link", Injector._lose_answer),
    "long outage of agent": ("link", Injector._long_outage),
    "full disk of agent": ("process", Injector._fill_disk),
    "full disk and kill of agent": ("process", Injector._kill_on_full_disk),
    "damage state of agent": ("process", Injector._damage_state),
    "wipe stream": ("nats", Injector._wipe_stream),
    "wipe bus": ("nats", Injector._wipe_bus),
    "jump clock of agent": ("clock", Injector._jump),
    "jump clock of engine": ("clock", Injector._jump),
    "cut scheduler": ("scheduler", Injector._cut),
    "stall scheduler": ("scheduler", Injector._stall),
    "fail slack": ("slack", Injector._fail_slack),
    "stall slack": ("slack", partial(Injector._fail_slack, stalls=True)),
    "damage bus of machine": ("process", Injector._damage_bus),
    "replace machine": ("process", Injector._replace),
    "replace node": ("process", partial(Injector._replace, renamed=True)),
    "delete and register node": ("process", Injector._register_again),
}
