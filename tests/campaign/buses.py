"""The two buses: three NATS servers, or one machine's file. Each is read past the product's own way of reading."""

import asyncio
import json
import random
import socket
import sqlite3
import time
from base64 import b64decode
from contextlib import closing, suppress

import nats.errors

from campaign.processes import Process
from campaign.record import Stored
from support.parts import program

PREFIX = "gpuwatchdog"
_FIRST_STREAMS = 6
"""As many as the first release has."""


class NatsCluster:
    def __init__(self, home, record):
        *self._ports, a, b, c = _ports(6)
        self.config = {"bus": {"url": [f"nats://127.0.0.1:{port}" for port in self._ports]}}
        self.leader = None
        """The process id of the engine that last held the lease."""
        self.read_to_end_at = 0.0
        self.servers, self._record, self._nats = [], record, nats.NATS()
        routes = ",".join(f"nats://127.0.0.1:{port}" for port in (a, b, c))
        for number, (port, route) in enumerate(zip(self._ports, (a, b, c), strict=True)):
            name = f"server-{number}"
            argv = [program("nats-server"), "-js", "-sd", "store", "-a", "127.0.0.1", "-p", str(port), "-n", name]
            argv += ["--cluster_name", "campaign", "--cluster", f"nats://127.0.0.1:{route}", "--routes", routes]
            self.servers.append(Process(name, home(name), argv, record))

    async def section(self, link, first=0):
        ports = self._ports[first % 3 :] + self._ports[: first % 3]
        return {"url": [f"nats://127.0.0.1:{await link.to(port)}" for port in ports], "replicas": 3}

    async def start(self):
        async def ignore(_):
            pass

        for server in self.servers:
            await server.start()
        patience = {"max_reconnect_attempts": -1, "reconnect_time_wait": 0.2, "ping_interval": 1}
        # With no buffer, a request cannot be sent late: a wipe happens when the record says it did.
        await self._nats.connect(self.config["bus"]["url"], error_cb=ignore, pending_size=0, **patience)

    async def close(self):
        with suppress(nats.errors.Error, OSError):
            await self._nats.close()
        for server in self.servers:
            await server.kill()

    async def ask(self, call, body=None):
        """JetStream's answer, or nothing if there is none just now."""
        with suppress(nats.errors.Error, OSError):
            reply = await self._nats.request(f"$JS.API.{call}", json.dumps(body).encode() if body else b"", 2)
            return json.loads(reply.data)
        return {}

    async def outwait_creation(self, timeout=30):
        """On 2.9, a stream whose servers are killed while it is being created may never work."""
        deadline = time.monotonic() + timeout
        while self._nats.connected_server_version.minor < 10 and time.monotonic() < deadline:
            streams = (await self.ask("STREAM.LIST")).get("streams") or ()
            replicas = [each for stream in streams for each in stream.get("cluster", {}).get("replicas", ())]
            if len(streams) >= _FIRST_STREAMS and sum(each["current"] for each in replicas) == 2 * len(streams):
                return
            await asyncio.sleep(0.5)

    async def follow(self):
        """Message by message from the stream's leader."""
        identity, position = None, 0
        while True:
            await asyncio.sleep(0.2)
            head = await self.ask(f"STREAM.MSG.GET.KV_{PREFIX}_engine", {"last_by_subj": f"$KV.{PREFIX}_engine.head"})
            if "message" in head and (holder := json.loads(b64decode(head["message"]["data"]))["holder"]):
                self.leader = int(holder.split("/")[1])
            began, wipes = time.time(), self._wipes()
            if "config" not in (info := await self.ask(f"STREAM.INFO.{PREFIX}")):
                continue
            if identity != (identity := info["config"]["description"]):
                position = 0
            places = range(position + 1, min(info["state"]["last_seq"], position + 50) + 1)
            for found in await asyncio.gather(*(self.ask(f"STREAM.MSG.GET.{PREFIX}", {"seq": n}) for n in places)):
                if "message" not in found or wipes != self._wipes():
                    break
                self._record.stream.append(Stored(json.loads(b64decode(found["message"]["data"])), time.time()))
                position += 1
            if position == info["state"]["last_seq"]:
                self.read_to_end_at = began

    def _wipes(self):
        return sum(loss.what != "agent" for loss in self._record.losses)


class Embedded:
    servers, leader = (), None

    def __init__(self, state_dir, record):
        self.config, self.read_to_end_at = {"state_dir": str(state_dir)}, 0.0
        self._file, self._record = state_dir / "bus.db", record

    async def section(self, link, first=0):
        return {}

    async def start(self):
        pass

    async def close(self):
        pass

    async def follow(self):
        identity, position = None, 0
        while True:
            await asyncio.sleep(0.2)
            began = time.time()
            # It does not wait for a lock, which a frozen process may hold.
            with suppress(sqlite3.Error), closing(sqlite3.connect(f"file:{self._file}?mode=ro", 0, uri=True)) as db:
                if identity != (identity := db.execute("SELECT value FROM identity").fetchone()):
                    position = 0
                for place, payload in db.execute("SELECT position, payload FROM log WHERE position > ?", [position]):
                    self._record.stream.append(Stored(json.loads(payload), time.time()))
                    position = place
                self.read_to_end_at = began


def _ports(count):
    """From below the ephemeral range, where no other connection takes the port of a server that is down."""
    found = []
    for port in random.SystemRandom().sample(range(20_000, 32_000), 200):
        with suppress(OSError), socket.socket() as probe:
            probe.bind(("127.0.0.1", port))
            found.append(port)
        if len(found) == count:
            break
    return found
