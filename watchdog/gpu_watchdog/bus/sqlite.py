"""The embedded bus: one SQLite file, which any number of processes on the machine may share."""

import asyncio
import fcntl
import os
import sqlite3
import time
import uuid
from collections.abc import AsyncGenerator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from gpu_watchdog.bus import port
from gpu_watchdog.bus.port import (
    Batch,
    Bucket,
    BusError,
    Changes,
    ConflictError,
    Cursor,
    DamagedError,
    Entry,
    LogInfo,
    NewerFormatError,
    Record,
    TooLargeError,
    UnwritableError,
)
from gpu_watchdog.model.events.base import MAX_EVENT_BYTES
from gpu_watchdog.model.subjects import escape
from gpu_watchdog.model.text import one_line
from gpu_watchdog.sqlite_files import is_damage, is_full

T = TypeVar("T")

FILE = "bus.db"

_POLL_SECONDS = 0.1
_SCHEMA = """
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS log (
    position INTEGER PRIMARY KEY AUTOINCREMENT, subject TEXT, payload BLOB, time REAL, id TEXT, node TEXT);
CREATE INDEX IF NOT EXISTS log_by_id ON log (id);
CREATE INDEX IF NOT EXISTS log_by_node ON log (node);
CREATE INDEX IF NOT EXISTS log_by_time ON log (time);
CREATE TABLE IF NOT EXISTS records (
    bucket TEXT, key TEXT, value BLOB, revision INTEGER, time REAL, PRIMARY KEY (bucket, key));
CREATE TABLE IF NOT EXISTS identity (one INTEGER PRIMARY KEY, value TEXT);
COMMIT;
"""


class SqliteBus:
    def __init__(self, folder: Path, retention: float) -> None:
        self._path = folder / FILE
        self._retention = retention
        self._db: sqlite3.Connection | None = None
        self._inode = 0
        # One thread owns the connection, so that waiting for the disk or a lock never stalls the event loop.
        self._thread = ThreadPoolExecutor(1, "bus")
        self._appended = asyncio.Event()

    async def prepare(self) -> None:
        await self._run(create_tables, create=True)

    async def verify(self) -> None:
        """Read the whole file, and raise DamagedError if it is. This is not part of the port."""
        await self._run(check_integrity)

    async def append(self, subject: str, payload: bytes, message_id: str) -> None:
        def add(db: sqlite3.Connection) -> None:
            db.execute("DELETE FROM log WHERE time < ?", (time.time() - self._retention,))
            insert(db, subject, payload, message_id)

        _check_size(payload, MAX_EVENT_BYTES)
        await self._run(add)
        self._appended.set()
        self._appended = asyncio.Event()

    async def info(self) -> LogInfo:
        rows = await self._select("SELECT value, (SELECT ifnull(max(seq), 0) FROM sqlite_sequence) FROM identity")
        return LogInfo(*rows[0])

    async def read(self, after: int = 0, node: str | None = None, payloads: bool = True) -> AsyncGenerator[Batch]:
        columns = "payload, time" if payloads else "x'', time, length(payload)"
        whose = "node = ?" if node else "? IS NULL"
        query = f"SELECT position, subject, {columns} FROM log WHERE position > ? AND {whose} ORDER BY position LIMIT ?"
        quiet_until = 0.0
        while True:
            appended = self._appended
            rows = await self._select(query, after, escape(node) if node else None, port.BATCH)
            at_end = len(rows) < port.BATCH
            if rows or time.monotonic() >= quiet_until:
                after = rows[-1][0] if rows else after
                yield Batch([Entry(*row) for row in rows], at_end)
                quiet_until = time.monotonic() + port.IDLE_SECONDS if at_end else 0.0
            if at_end:
                # Other processes' entries are found by polling; this one's wake the reader at once.
                with suppress(TimeoutError):
                    async with asyncio.timeout(_POLL_SECONDS):
                        await appended.wait()

    async def position_before(self, moment: float) -> int:
        last = (await self.info()).last
        query = "SELECT ifnull(min(position) - 1, ?) FROM log INDEXED BY log_by_time WHERE time >= ?"
        return int((await self._select(query, last, moment))[0][0])

    async def delete(self, positions: Sequence[int]) -> None:
        await self._run(lambda db: db.executemany("DELETE FROM log WHERE position = ?", zip(positions)))

    async def put(self, bucket: Bucket, key: str, value: bytes, expect: int | None = None) -> int:
        def write(db: sqlite3.Connection) -> int:
            db.execute("BEGIN IMMEDIATE")
            if bucket == "faults":
                # Only its keys are never used again.
                db.execute("DELETE FROM records WHERE bucket = ? AND time <= ?", (bucket, self._oldest(bucket)))
            row = db.execute("SELECT revision FROM records WHERE bucket = ? AND key = ?", (bucket, key)).fetchone()
            revision: int = row[0] if row else 0
            if expect not in (None, revision):
                raise ConflictError(f"the record {bucket}/{key} was changed by someone else")
            db.execute("REPLACE INTO records VALUES (?, ?, ?, ?, ?)", (bucket, key, value, revision + 1, time.time()))
            return revision + 1

        _check_size(value, port.LARGEST_RECORD.get(bucket))
        return await self._run(write)

    async def get(self, bucket: Bucket, key: str) -> Record | None:
        return (await self._records(bucket, key)).get(key)

    async def records(self, bucket: Bucket) -> dict[str, Record]:
        return await self._records(bucket, None)

    async def changes(self, bucket: Bucket, cursor: Cursor) -> AsyncGenerator[Changes]:
        """It reads the whole bucket, which is one machine's."""
        records, known = await self.records(bucket), cursor.known
        cursor.known = {key: record.time for key, record in records.items()}
        changed = {key: each if each.value else None for key, each in records.items() if known.get(key) != each.time}
        yield dict.fromkeys(known.keys() - records.keys()) | changed

    async def keys(self, bucket: Bucket) -> list[str]:
        rows = await self._select("SELECT key FROM records WHERE bucket = ? AND time > ?", bucket, self._oldest(bucket))
        return [key for (key,) in rows]

    async def close(self) -> None:
        await self._in_thread(self._disconnect)

    def _oldest(self, bucket: Bucket) -> float:
        kept = port.lifetime(bucket, self._retention)
        return 0 if kept is None else time.time() - kept

    async def _records(self, bucket: Bucket, key: str | None) -> dict[str, Record]:
        oldest = self._oldest(bucket)
        query = "SELECT key, CAST(value AS BLOB), revision, time FROM records WHERE bucket = ? AND time > ?"
        if key is None:
            rows = await self._select(query, bucket, oldest)
        else:
            rows = await self._select(f"{query} AND key = ?", bucket, oldest, key)
        return {row[0]: Record(*row[1:]) for row in rows}

    async def _select(self, query: str, *values: object) -> list[Any]:
        return await self._run(lambda db: db.execute(query, values).fetchall())

    async def _run(self, work: Callable[[sqlite3.Connection], T], create: bool = False) -> T:
        return await self._in_thread(lambda: self._transact(work, create))

    async def _in_thread(self, work: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, work)

    def _transact(self, work: Callable[[sqlite3.Connection], T], create: bool = False) -> T:
        for _ in range(3):
            try:
                with self._connection(create) as db:
                    return work(db)
            except (sqlite3.Error, OSError, NewerFormatError) as error:
                self._recover(last := error)
        raise self._failure(last)

    def _recover(self, error: Exception) -> None:
        """A subclass may return, to have the work tried again."""
        self._disconnect()
        raise self._failure(error) from None

    def _failure(self, error: Exception) -> BusError:
        if isinstance(error, BusError):
            return error
        if is_damage(error):
            return DamagedError(f"the embedded bus {self._path} is damaged ({why(error)}); {port.AFRESH}")
        if "readonly" in str(error):
            return BusError(f"cannot use the embedded bus {self._path}: {error}; use sudo, or start the service")
        if is_full(self._path.parent):
            return UnwritableError(f"cannot use the embedded bus {self._path}: the disk is full ({why(error)})")
        return BusError(f"cannot use the embedded bus {self._path}: {why(error)}")

    def _connection(self, create: bool) -> sqlite3.Connection:
        if _is_in_memory(self._path.parent):
            raise UnwritableError(
                f"`gpu-watchdog run` cannot write {self._path}, as on a full disk. It goes on alerting, but keeps the"
                " bus in memory, where no other command can reach it"
            )
        # The tables come a moment after the file.
        if not (create or self._db or (self._path.exists() and check_format(self._file(create=True), self._path))):
            self._disconnect()
            raise BusError(
                f"there is no bus at {self._path} yet: start `gpu-watchdog run`, or set bus.url to reach a fleet"
            )
        return self._file(create)

    def _file(self, create: bool) -> sqlite3.Connection:
        """SQLite would go on using a file that has been moved away or emptied, and nobody else would see the writes."""
        if self._db is None:
            if create:
                self._path.parent.mkdir(parents=True, exist_ok=True)
            elif self._path.stat().st_size == 0:
                raise sqlite3.DatabaseError("it is empty")
            self._db = sqlite3.connect(self._path, timeout=3)
            self._inode = self._path.stat().st_ino
            check_format(self._db, self._path)
        elif (found := self._path.stat()).st_ino != self._inode:
            raise FileNotFoundError("another file has taken its place")
        elif found.st_size == 0 and not create:
            raise sqlite3.DatabaseError("it is empty")
        return self._db

    def _disconnect(self) -> None:
        if self._db:
            self._db.close()
        self._db = None


def create_tables(db: sqlite3.Connection, identity: str | None = None) -> None:
    db.execute("PRAGMA journal_mode = WAL")
    db.executescript(_SCHEMA)
    with db:
        db.execute("INSERT OR IGNORE INTO identity VALUES (1, ?)", (identity or str(uuid.uuid4()),))
        db.execute(f"PRAGMA user_version = {port.FORMAT}")


def insert(db: sqlite3.Connection, subject: str, payload: bytes, message_id: str) -> None:
    now = time.time()
    db.execute(
        "INSERT INTO log (subject, payload, time, id, node) SELECT ?, ?, ?, ?, ?"
        " WHERE NOT EXISTS (SELECT 1 FROM log WHERE id = ? AND time > ?)",
        (subject, payload, now, message_id, subject.split(".")[1], message_id, now - port.DUPLICATE_WINDOW),
    )


def check_format(db: sqlite3.Connection, path: Path) -> int:
    """Returns it, or 0 for a file without tables."""
    found: int = db.execute("PRAGMA user_version").fetchone()[0]
    if found > port.FORMAT:
        raise NewerFormatError(f"cannot use the embedded bus {path}: it has format {found}, from a newer gpu-watchdog")
    return found


def check_integrity(db: sqlite3.Connection) -> None:
    if db.execute("PRAGMA integrity_check(1)").fetchall() != [("ok",)]:
        raise sqlite3.DatabaseError("it fails SQLite's integrity check")
    if not db.execute("SELECT (SELECT max(position) FROM log) FROM identity").fetchall():
        raise sqlite3.DatabaseError("it has no identity")


def why(error: Exception) -> str:
    return one_line(getattr(error, "strerror", None) or str(error), 200)


def _check_size(value: bytes, largest: int | None) -> None:
    if largest and len(value) > largest:
        raise TooLargeError(f"{len(value):,} bytes is over the embedded bus's limit of {largest:,}")


def _is_in_memory(folder: Path) -> bool:
    """See failsafe.py, which holds a lock on the folder meanwhile."""
    try:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
        finally:
            os.close(descriptor)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
