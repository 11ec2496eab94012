"""Writes down what happens, through connections that no failure is aimed at: the stream, and a watch on the nodes."""

import asyncio
import json
import ssl
import time
from base64 import b64decode
from contextlib import suppress

import httpx2
import nats.errors

from campaign.record import Flip, Rest, Stored
from campaign.stage import PREFIX
from gpu_watchdog.bus.port import BusError, open_bus
from gpu_watchdog.config.settings import Settings
from gpu_watchdog.engine.core.notices import is_early
from gpu_watchdog.store.state_store import read_state
from support.kubernetes import NODES


class Witness:
    def __init__(self, stage):
        self._stage, self._record = stage, stage.record
        self.bus = open_bus(Settings.model_validate({"bus": {"url": stage.urls}}))
        self.kube = httpx2.AsyncClient(
            base_url=stage.kube.url,
            headers=stage.kube.http.headers,
            verify=ssl.create_default_context(cafile=stage.kube.ca_file),
            trust_env=False,
            timeout=None,
        )
        self._nats = nats.NATS()
        self.leader = None
        """The process id of the engine that last held the lease."""
        self.read_to_end_at = 0.0

    async def connect(self):
        async def ignore(_):
            pass

        patience = {"max_reconnect_attempts": -1, "reconnect_time_wait": 0.2, "ping_interval": 1}
        # With no buffer, a request cannot be sent late: a wipe happens when the record says it did.
        await self._nats.connect(self._stage.urls, error_cb=ignore, pending_size=0, **patience)

    async def close(self):
        with suppress(nats.errors.Error, OSError):
            await self._nats.close()
        await self.bus.close()
        await self.kube.aclose()

    async def ask(self, call, body=None):
        """JetStream's answer, or nothing if there is none just now."""
        with suppress(nats.errors.Error, OSError):
            reply = await self._nats.request(f"$JS.API.{call}", json.dumps(body).encode() if body else b"", 2)
            return json.loads(reply.data)
        return {}

    async def follow_stream(self):
        """Message by message from the stream's leader, so as to share no mistake with the engine's way of reading."""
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

    async def catch_up(self, timeout):
        """Returns whether all that the stream held at the call has been written down."""
        began = time.time()
        while self.read_to_end_at < began and time.time() < began + timeout:
            await asyncio.sleep(0.02)
        return self.read_to_end_at >= began

    def _wipes(self):
        return sum(loss.what != "agent" for loss in self._record.losses)

    async def watch_nodes(self):
        """A watch shows every state that the nodes were ever in, however briefly."""
        version, out = (await self.kube.get(NODES)).json()["metadata"]["resourceVersion"], set()
        while True:
            async with self.kube.stream("GET", NODES, params={"watch": "1", "resourceVersion": version}) as watch:
                async for line in watch.aiter_lines():
                    news = json.loads(line)
                    assert news["type"] == "MODIFIED", news
                    name, version = (news["object"]["metadata"][key] for key in ("name", "resourceVersion"))
                    if news["object"]["spec"].get("unschedulable", False) != (name in out):
                        out ^= {name}
                        self._record.flips.append(Flip(name, name in out, version, time.time()))

    async def look_at_rest(self):
        """Returns the nodes whose cordon the engine has left to a person."""
        record = self._record
        try:
            state = (await read_state(self.bus))[0]
        except BusError:
            record.rest = None
            return []
        cordons = {name: node.cordon.phase for name, node in state.nodes.items() if node.cordon}
        unfinished = [f"{name}'s cordon is {phase}" for name, phase in cordons.items() if phase not in _AT_REST]
        # The end of a fault that has flapped is held back for minutes.
        due = [key for key in state.notices if not is_early(state, key, time.time())]
        queues = {"notices": due, "decisions": state.unpublished}
        unfinished += [f"{len(queue)} {name} wait" for name, queue in queues.items() if queue]
        unfinished += [f"{node.name} is unknown" for node in self._stage.nodes if node.name not in state.nodes]
        await asyncio.sleep(1)
        if not await self.catch_up(10):
            unfinished.append("the stream cannot be read to its end")
        incidents = {(each.first.event.node, each.first.policy.rule) for each in state.incidents.values()}
        record.rest, record.slack = Rest(incidents, unfinished), [each.text for each in self._stage.slack.messages]
        return [name for name, phase in cordons.items() if phase == "orphaned"]


_AT_REST = ("held", "waiting")
