"""The bus on NATS JetStream: one stream, and key-value buckets.

Records are written by plain publish and read by direct get, both on subjects that end in the key. That lets a server
restrict each agent to its own node, with no rights to the JetStream API.
"""

import uuid
from base64 import b64decode
from collections.abc import AsyncGenerator, Container, Sequence
from contextlib import aclosing, suppress
from datetime import datetime
from typing import Any, get_args

from nats.aio.client import Client
from nats.js.errors import APIError, NotFoundError

from gpu_watchdog.bus import consumer, port
from gpu_watchdog.bus.connection import TIMEOUT, Connection, deadline
from gpu_watchdog.bus.jetstream_api import NANO, api, request
from gpu_watchdog.bus.node_login import NodeLogin
from gpu_watchdog.bus.permissions import JOINED_ROOT
from gpu_watchdog.bus.port import Batch, Bucket, Changes, Cursor, Entry, LogInfo, Record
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
_MARK = f"gpu-watchdog format {port.FORMAT}"
_NAME_IN_USE = 10058
_NO_MESSAGE = 10037
_DELETE_FAILED = (10043, 10057)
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
                    await api(client, f"STREAM.UPDATE.{wanted['name']}", found | wanted)

    async def destroy(self) -> None:
        """Delete everything under the prefix. This is not part of the port: only the demo cleans up after itself."""
        async with self._connection.use() as client:
            for stream in self._streams():
                with suppress(NotFoundError):
                    await api(client, f"STREAM.DELETE.{stream['name']}")

    async def append(self, subject: str, payload: bytes, message_id: str) -> None:
        await self._store(f"{self._prefix}.{subject}", payload, {"Nats-Msg-Id": message_id})

    async def info(self) -> LogInfo:
        return (await self._stream(self._prefix))[0]

    def read(self, after: int = 0, node: str | None = None, payloads: bool = True) -> AsyncGenerator[Batch]:
        only = {"filter_subject": f"{self._prefix}.*.{escape(node)}.>"} if node else {}
        return self._consume(self._prefix, f"{self._prefix}.", after, headers_only=not payloads, **only)

    async def position_before(self, moment: float) -> int:
        async with self._connection.use() as client:
            return await consumer.position_before(client, self._prefix, moment)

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
        found: Changes = {}
        async for part in self.changes(bucket, Cursor()):
            found |= part
        return {key: record for key, record in found.items() if record}

    async def changes(self, bucket: Bucket, cursor: Cursor) -> AsyncGenerator[Changes]:
        """A consumer is quick but can miss keys, which are then read one by one. In a large bucket that is slow.

        A key that is rewritten moves to the end, where a slow reader never gets. During a burst of rewrites the server
        may say too early that nothing is pending. After a purge, 2.9 skips what is left.
        """
        name = f"{self._prefix}_{bucket}"
        async with self._connection.use() as client:
            log, count = await self._stream(f"KV_{name}")
        if gone := _rewind(cursor, client, log):
            yield gone
        # A replica may lack the engine's last write.
        newest = await self._latest(name, ">") if bucket == "engine" else None
        read, goal, seen, at_end = 0, newest.revision if newest else 0, set[str](), True
        if cursor.position < log.last:
            async with aclosing(self._consume(f"KV_{name}", f"$KV.{name}.", cursor.position)) as batches:
                async for batch in batches:
                    seen.update(part := _advance(cursor, batch.entries))
                    read += len(batch.entries)
                    yield part
                    at_end = batch.at_end or (cursor.position >= log.last and len(seen) >= count)
                    if cursor.position >= goal and (at_end or read > 2 * count):
                        break
            count = (await self._stream(f"KV_{name}"))[1]
        if not at_end or len(cursor.known) != count:
            yield await self._read_missed(bucket, cursor, current=cursor.known if at_end else seen)

    async def _read_missed(self, bucket: Bucket, cursor: Cursor, current: Container[str]) -> Changes:
        """The records whose keys are not `current`, and those that are gone."""
        keys = await self.keys(bucket)
        missed = [key for key in keys if key not in current]
        records = await call_for_each(missed, lambda key: self.get(bucket, key), _CALLS_AT_ONCE)
        found, gone = dict(zip(missed, records, strict=True)), cursor.known.keys() - set(keys)
        for key in gone:
            del cursor.known[key]
        cursor.known |= {key: record.time if record else 0 for key, record in found.items()}
        return dict.fromkeys(gone) | found

    async def keys(self, bucket: Bucket) -> list[str]:
        """The server lists 100,000 at a time, and takes about a second for that many."""
        name = f"{self._prefix}_{bucket}"
        subjects: list[str] = []
        async with self._connection.use() as client:
            while True:
                asked = {"subjects_filter": ">", "offset": len(subjects)}
                try:
                    info = await api(client, f"STREAM.INFO.KV_{name}", asked)
                except NotFoundError:
                    return []
                subjects += info["state"].get("subjects") or ()
                if len(subjects) >= info["total"]:
                    return [subject.removeprefix(f"$KV.{name}.") for subject in subjects]

    async def close(self) -> None:
        await self._connection.close()

    async def _stream(self, name: str) -> tuple[LogInfo, int]:
        """With its number of messages."""
        async with self._connection.use() as client:
            info = await api(client, f"STREAM.INFO.{name}")
        return LogInfo(info["config"].get("description", ""), info["state"]["last_seq"]), info["state"]["messages"]

    async def _latest(self, name: str, key: str) -> Record | None:
        """From the leader. A replica that answers a direct get or feeds a consumer may lack the engine's last write."""
        async with self._connection.use() as client:
            try:
                reply = await api(client, f"STREAM.MSG.GET.KV_{name}", {"last_by_subj": f"$KV.{name}.{key}"})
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
            "max_age": int(retention * NANO),
            "duplicate_window": int(min(port.DUPLICATE_WINDOW, retention) * NANO),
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
                "max_age": int((port.lifetime(bucket, retention) or 0) * NANO),
                "max_msg_size": port.LARGEST_RECORD.get(bucket, -1),
            }
            for bucket in get_args(Bucket)
        ]
        return [shared | stream for stream in (events, *buckets)]

    async def _store(self, subject: str, payload: bytes, headers: dict[str, str] | None) -> int:
        async with self._connection.use() as client:
            return int((await request(client, self._root + subject, payload, headers))["seq"])

    async def _consume(self, stream: str, prefix: str, after: int, **config: Any) -> AsyncGenerator[Batch]:
        async with (
            self._connection.use() as client,
            aclosing(consumer.consume(client, stream, prefix, after, config, self._connection.failure)) as batches,
        ):
            async for batch in batches:
                yield batch


def _rewind(cursor: Cursor, client: Client, log: LogInfo) -> Changes:
    """Starts the cursor again if its position cannot be trusted. Returns the records that went with an old bucket."""
    # A server that comes back without its last writes gives out their positions again.
    if client is not cursor.connection:
        cursor.connection, cursor.position = client, 0
    if log.identity == cursor.identity and log.last >= cursor.position:
        return {}
    gone: Changes = dict.fromkeys(cursor.known)
    cursor.identity, cursor.position, cursor.known = log.identity, 0, {}
    return gone


def _advance(cursor: Cursor, entries: Sequence[Entry]) -> Changes:
    """A record deleted with NATS's own tools leaves an empty marker."""
    for each in entries:
        cursor.known[each.subject], cursor.position = each.time, each.position
    return {each.subject: Record(each.payload, each.position, each.time) if each.payload else None for each in entries}


async def _delete(client: Client, stream: str, position: int) -> None:
    try:
        await api(client, f"STREAM.MSG.DELETE.{stream}", {"seq": position, "no_erase": True})
    except APIError as error:
        # One of the codes also stands for other failures.
        if error.err_code not in _DELETE_FAILED or "found" not in str(error.description):
            raise


async def _found_or_created(client: Client, wanted: dict[str, Any]) -> dict[str, Any]:
    """A stream's configuration. Its description is its identity, as the server's `created` can change at a restart."""
    try:
        info = await api(client, f"STREAM.INFO.{wanted['name']}")
    except NotFoundError:
        try:
            config = wanted | {"description": f"{_MARK}, {uuid.uuid4()}"}
            info = await api(client, f"STREAM.CREATE.{wanted['name']}", config)
        except APIError as error:
            if error.err_code != _NAME_IN_USE:
                raise
            # Another engine was quicker.
            info = await api(client, f"STREAM.INFO.{wanted['name']}")
    return dict(info["config"])
