"""The bus on NATS JetStream: one stream, and key-value buckets.

Records are written by plain publish and read by direct get, both on subjects that end in the key. That lets a server
restrict each agent to its own node, with no rights to the JetStream API.
"""

import json
import uuid
from base64 import b64decode
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing, suppress
from datetime import datetime
from typing import Any, get_args

import nats.errors
from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.js.errors import APIError, NotFoundError

from gpu_watchdog.bus import port
from gpu_watchdog.bus.connection import TIMEOUT, Connection, deadline
from gpu_watchdog.bus.node_login import NodeLogin
from gpu_watchdog.bus.permissions import JOINED_ROOT
from gpu_watchdog.bus.port import Batch, Bucket, Entry, LogInfo, Record
from gpu_watchdog.bus.pulls import Pulls
from gpu_watchdog.concurrent_calls import call_for_each
from gpu_watchdog.config.bus import BusSettings
from gpu_watchdog.logs import log
from gpu_watchdog.model.events.base import MAX_EVENT_BYTES
from gpu_watchdog.model.subjects import escape

KEPT_PER_SUBJECT = 20_000
"""Two full outboxes."""

_HEADER_BYTES = 1024
_CALLS_AT_ONCE = 50
"""That many of the largest records fit in the 64 MB that a server holds for one client."""
_NANO = 1_000_000_000
_MARK = f"gpu-watchdog format {port.FORMAT}"
_NAME_IN_USE = 10058
_NO_MESSAGE = 10037
_DELETE_FAILED = (10043, 10057)
_NO_MORE = ("404", "408")
_OPTIONAL = {"faults": "ended faults", "members": "nodes that join with a secret"}


class JetStreamBus:
    def __init__(self, settings: BusSettings, node: str | None = None, login: NodeLogin | None = None) -> None:
        self._settings = settings
        self._prefix = settings.prefix
        self._connection = Connection(settings, node, login)
        self._root = JOINED_ROOT if login else ""

    async def prepare(self) -> None:
        async with self._connection.use() as client:
            for wanted in self._streams():
                try:
                    found = await _found_or_created(client, wanted)
                except APIError as error:
                    # An account may have no room for one more stream, and an engine can lead without these.
                    if not (purpose := _OPTIONAL.get(wanted["name"].removeprefix(f"KV_{self._prefix}_"))):
                        raise
                    log.warning(f"cannot create the bucket for {purpose}", error=error.description)
                    continue
                if not found.get("description", "").startswith(f"{_MARK},"):
                    raise self._connection.failure(
                        f"the stream {wanted['name']} is not of {_MARK}; choose another bus.prefix"
                    )
                if found | wanted != found:
                    await _api(client, f"STREAM.UPDATE.{wanted['name']}", found | wanted)

    async def destroy(self) -> None:
        """Delete everything under the prefix. This is not part of the port: only the demo cleans up after itself."""
        async with self._connection.use() as client:
            for stream in self._streams():
                with suppress(NotFoundError):
                    await _api(client, f"STREAM.DELETE.{stream['name']}")

    async def append(self, subject: str, payload: bytes, message_id: str) -> None:
        await self._store(f"{self._prefix}.{subject}", payload, {"Nats-Msg-Id": message_id})

    async def info(self) -> LogInfo:
        async with self._connection.use() as client:
            info = await _api(client, f"STREAM.INFO.{self._prefix}")
        return LogInfo(info["config"].get("description", ""), info["state"]["last_seq"])

    def read(self, after: int = 0, node: str | None = None, payloads: bool = True) -> AsyncGenerator[Batch]:
        config: dict[str, Any] = {"deliver_policy": "by_start_sequence", "opt_start_seq": after + 1}
        config["headers_only"] = not payloads
        if node:
            config["filter_subject"] = f"{self._prefix}.*.{escape(node)}.>"
        return self._consume(self._prefix, f"{self._prefix}.", config)

    async def delete(self, positions: Sequence[int]) -> None:
        """One by one. On 2.9, a purge of one node's subjects would make readers skip the other nodes' entries too."""
        async with self._connection.use() as client:
            await call_for_each(positions, lambda position: _delete(client, self._prefix, position), _CALLS_AT_ONCE)

    async def put(self, bucket: Bucket, key: str, value: bytes, expect: int | None = None) -> int:
        headers = None if expect is None else {"Nats-Expected-Last-Subject-Sequence": str(expect)}
        return await self._store(f"$KV.{self._prefix}_{bucket}.{key}", value, headers)

    async def get(self, bucket: Bucket, key: str) -> Record | None:
        name = f"{self._prefix}_{bucket}"
        if bucket == "engine":
            record = await self._latest(name, key)
            return record if record and record.value else None
        async with self._connection.use() as client, deadline():
            reply = await client.request(f"{self._root}$JS.API.DIRECT.GET.KV_{name}.$KV.{name}.{key}", timeout=TIMEOUT)
        headers = reply.headers or {}
        if headers.get("Status", "404") != "404":
            raise self._connection.failure(f"cannot read {bucket}/{key}: status {headers['Status']}")
        if not reply.data:
            return None
        # Early 2.9 servers write "2026-03-01 10:00:00.123 +0000 UTC", later ones RFC 3339.
        stored = datetime.fromisoformat(headers["Nats-Time-Stamp"].replace(" +0000 UTC", "Z"))
        return Record(reply.data, int(headers["Nats-Sequence"]), stored.timestamp())

    async def records(self, bucket: Bucket) -> dict[str, Record]:
        """A consumer is quick but can miss keys, which are then read one by one.

        A key that is rewritten moves to the end, where a slow reader never gets. During a burst of rewrites the server
        may say too early that nothing is pending. After a purge, 2.9 skips what is left.
        """
        name = f"{self._prefix}_{bucket}"
        found: dict[str, Record] = {}
        newest = await self._latest(name, ">") if bucket == "engine" else None
        read, position, goal = 0, 0, newest.revision if newest else 0
        async with aclosing(self._consume(f"KV_{name}", f"$KV.{name}.", {"deliver_policy": "all"})) as batches:
            async for batch in batches:
                found |= {entry.subject: Record(entry.payload, entry.position, entry.time) for entry in batch.entries}
                position = batch.entries[-1].position if batch.entries else position
                read += len(batch.entries)
                if position >= goal and (batch.at_end or not batch.entries or read > 2 * len(found)):
                    break
        if not batch.at_end or len(found) != await self._count(name):
            missed = [key for key in await self.keys(bucket) if key not in found]
            records = await call_for_each(missed, lambda key: self.get(bucket, key), _CALLS_AT_ONCE)
            found |= {key: record for key, record in zip(missed, records, strict=True) if record}
        # A record deleted with NATS's own tools leaves an empty marker.
        return {key: record for key, record in found.items() if record.value}

    async def keys(self, bucket: Bucket) -> list[str]:
        """The server lists 100,000 at a time, and takes about a second for that many."""
        name = f"{self._prefix}_{bucket}"
        subjects: list[str] = []
        async with self._connection.use() as client:
            while True:
                asked = {"subjects_filter": ">", "offset": len(subjects)}
                try:
                    info = await _api(client, f"STREAM.INFO.KV_{name}", asked)
                except NotFoundError:
                    return []
                subjects += info["state"].get("subjects") or ()
                if len(subjects) >= info["total"]:
                    return [subject.removeprefix(f"$KV.{name}.") for subject in subjects]

    async def close(self) -> None:
        await self._connection.close()

    async def _count(self, name: str) -> int:
        async with self._connection.use() as client:
            return int((await _api(client, f"STREAM.INFO.KV_{name}"))["state"]["messages"])

    async def _latest(self, name: str, key: str) -> Record | None:
        """From the leader. A replica that answers a direct get or feeds a consumer may lack the engine's last write."""
        async with self._connection.use() as client:
            try:
                reply = await _api(client, f"STREAM.MSG.GET.KV_{name}", {"last_by_subj": f"$KV.{name}.{key}"})
            except NotFoundError as error:
                if error.err_code == _NO_MESSAGE:
                    return None
                raise
        found = reply["message"]
        return Record(b64decode(found.get("data", "")), found["seq"], datetime.fromisoformat(found["time"]).timestamp())

    def _streams(self) -> list[dict[str, Any]]:
        retention = self._settings.retention
        shared = {
            "storage": "file",
            "num_replicas": self._settings.replicas,
            "max_age": int(retention * _NANO),
            "duplicate_window": int(min(port.DUPLICATE_WINDOW, retention) * _NANO),
        }
        events: dict[str, Any] = {
            "name": self._prefix,
            "subjects": [f"{self._prefix}.>"],
            # By subject and never in all, so that a node's storm evicts only its own events of that type.
            "max_msgs_per_subject": KEPT_PER_SUBJECT,
            "max_msg_size": MAX_EVENT_BYTES + _HEADER_BYTES,
        }
        buckets: list[dict[str, Any]] = [
            {
                "name": f"KV_{self._prefix}_{bucket}",
                "subjects": [f"$KV.{self._prefix}_{bucket}.>"],
                "max_msgs_per_subject": 1,
                "discard": "new",
                "allow_direct": True,
                # With roll-ups, the right to write one key is the right to empty the bucket.
                "allow_rollup_hdrs": False,
                "deny_delete": True,
                "max_age": int((port.lifetime(bucket, retention) or 0) * _NANO),
                "max_msg_size": port.LARGEST_RECORD.get(bucket, -1),
            }
            for bucket in get_args(Bucket)
        ]
        return [shared | stream for stream in (events, *buckets)]

    async def _store(self, subject: str, payload: bytes, headers: dict[str, str] | None) -> int:
        async with self._connection.use() as client:
            return int((await _request(client, self._root + subject, payload, headers))["seq"])

    async def _consume(self, stream: str, prefix: str, config: dict[str, Any]) -> AsyncGenerator[Batch]:
        """Pull through a throw-away consumer. The caller remembers its position, so nothing is acknowledged.

        The client's own `fetch` cannot distinguish an idle stream from a lost server, and an engine must.

        The server's count of pending messages can be too high: 2.9 keeps one in it that is removed before its delivery.
        So past the number that was there at first, requests ask the server to say when it runs dry.
        """
        config = config | {"ack_policy": "none", "mem_storage": True, "num_replicas": 1}
        config["inactive_threshold"] = 30 * _NANO
        async with self._connection.use() as client:
            consumer = await _api(client, f"CONSUMER.CREATE.{stream}", {"stream_name": stream, "config": config})
            path = f"{stream}.{consumer['name']}"
            pulls = Pulls(client, path)
            position, delivered, pending = 0, 0, consumer["num_pending"]
            try:
                if not pending:
                    yield Batch([], at_end=True)
                while True:
                    async with deadline():
                        messages = await pulls.next(no_wait=pending > 0 and delivered >= consumer["num_pending"])
                    entries = []
                    for message in messages:
                        if not message.reply:
                            if (status := (message.headers or {}).get("Status")) not in _NO_MORE:
                                raise self._connection.failure(f"reading was interrupted (status {status})")
                            if pulls.ran_dry(message):
                                pending = 0
                            elif pending and len(messages) == 1:
                                # Either the count is wrong, or the server was too slow to answer.
                                pending = await _count_pending(client, stream, config, position)
                            continue
                        position, number, stored, pending = _receipt(message)
                        delivered += 1
                        if number != delivered:
                            raise self._connection.failure("a message went missing in transit")
                        subject = message.subject[len(prefix) :]
                        entries.append(Entry(position, subject, message.data, stored / _NANO, _other_bytes(message)))
                    yield Batch(entries, at_end=not pending)
            finally:
                with suppress(nats.errors.Error, OSError):
                    async with deadline():
                        await pulls.close()


async def _count_pending(client: Client, stream: str, config: dict[str, Any], after: int) -> int:
    """A new consumer's count is right."""
    if after:
        if (await _api(client, f"STREAM.INFO.{stream}"))["state"]["last_seq"] == after:
            return 0
        config = config | {"deliver_policy": "by_start_sequence", "opt_start_seq": after + 1}
    consumer = await _api(client, f"CONSUMER.CREATE.{stream}", {"stream_name": stream, "config": config})
    await _api(client, f"CONSUMER.DELETE.{stream}.{consumer['name']}")
    return int(consumer["num_pending"])


def _receipt(message: Msg) -> list[int]:
    """Stream position, delivery number, time and messages left, from either form of the reply subject."""
    tokens = message.reply.split(".")
    return [int(token) for token in (tokens[5:9] if len(tokens) == 9 else tokens[7:11])]


def _other_bytes(message: Msg) -> int:
    """The server gives the size of a payload that it leaves out. A publisher may have set that header to anything."""
    if not (headers := message.headers):
        return 0
    left_out = headers.get("Nats-Msg-Size", "")
    is_size = not message.data and left_out.isdecimal() and len(left_out) < 10
    return sum(map(len, (*headers, *headers.values()))) + (int(left_out) if is_size else 0)


async def _delete(client: Client, stream: str, position: int) -> None:
    try:
        await _api(client, f"STREAM.MSG.DELETE.{stream}", {"seq": position, "no_erase": True})
    except APIError as error:
        # One of the codes also stands for other failures.
        if error.err_code not in _DELETE_FAILED or "found" not in str(error.description):
            raise


async def _found_or_created(client: Client, wanted: dict[str, Any]) -> dict[str, Any]:
    """A stream's configuration. Its description is its identity, as the server's `created` can change at a restart."""
    try:
        info = await _api(client, f"STREAM.INFO.{wanted['name']}")
    except NotFoundError:
        try:
            config = wanted | {"description": f"{_MARK}, {uuid.uuid4()}"}
            info = await _api(client, f"STREAM.CREATE.{wanted['name']}", config)
        except APIError as error:
            if error.err_code != _NAME_IN_USE:
                raise
            # Another engine was quicker.
            info = await _api(client, f"STREAM.INFO.{wanted['name']}")
    return dict(info["config"])


async def _api(client: Client, call: str, body: dict[str, Any] | None = None) -> dict[str, Any]:
    return await _request(client, f"$JS.API.{call}", json.dumps(body).encode() if body else b"")


async def _request(client: Client, subject: str, body: bytes, headers: dict[str, str] | None = None) -> dict[str, Any]:
    async with deadline():
        reply: dict[str, Any] = json.loads((await client.request(subject, body, TIMEOUT, headers=headers)).data)
    if "error" in reply:
        APIError.from_error(reply["error"])
    return reply
