"""The embedded bus as `gpu-watchdog run` uses it: neither a damaged file nor a full disk stops the alerts.

Both take one path. What can still be read is copied to a database in memory, which serves as the bus until it has been
written back. A damaged file is set aside first. Each step is logged, and published as an event for the rules.
"""

import asyncio
import fcntl
import os
import sqlite3
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, suppress
from pathlib import Path

from gpu_watchdog.bus.port import BusError, DamagedError, NewerFormatError, Record
from gpu_watchdog.bus.sqlite import SqliteBus, check_format, check_integrity, create_tables, insert, why
from gpu_watchdog.config.problems import ConfigError
from gpu_watchdog.config.settings import Settings
from gpu_watchdog.logs import log
from gpu_watchdog.model.events.base import Event, EventData
from gpu_watchdog.model.events.storage import StorageDamaged, StorageFailed, StorageRecovered
from gpu_watchdog.model.subjects import subject_for
from gpu_watchdog.sqlite_files import error_code, is_damage, is_full, set_aside

_TAIL_BYTES = 32 * 1024 * 1024
"""How much of the log is taken into memory, for what the engine has yet to read: two full outboxes."""
_CHECK_SECONDS = 2.0
_CHECK_SHARE = 0.002
"""A large file is checked less often, so that checks take at most this share of the time."""


class FailsafeBus(SqliteBus):
    """Only one may use a file, which the agent's lock ensures. Call `prepare` first, and keep `maintain` running."""

    def __init__(self, settings: Settings, check_state: Callable[[Mapping[str, Record]], object]) -> None:
        """`check_state` is given the engine's records, and raises DamagedError if they cannot be read."""
        super().__init__(settings.state_dir, settings.bus.retention)
        self._agent, self._check_state = settings.agent, check_state
        self._memory: sqlite3.Connection | None = None
        self._lock: int | None = None
        self._told: set[type[EventData]] = set()
        """What has been published for this stay in memory."""

    async def prepare(self) -> None:
        """An engine calls it at the start of each term, and so never waits on a state that it cannot read."""
        await self._in_thread(self._check)

    async def maintain(self) -> None:
        """Look for damage, which pages in the cache would hide, and for room to write back."""
        due = earlier = 0.0
        while True:
            if self._memory or time.monotonic() >= due:
                started = await self._in_thread(time.thread_time)
                with suppress(BusError):
                    await self.prepare()
                spent = await self._in_thread(time.thread_time) - started
                # One slow check says nothing of the file's size.
                due, earlier = time.monotonic() + min(spent, earlier) / _CHECK_SHARE, spent
            await asyncio.sleep(_CHECK_SECONDS)

    async def close(self) -> None:
        await self._in_thread(self._write_back)
        await super().close()
        self._unlock()

    def _connection(self, create: bool) -> sqlite3.Connection:
        return self._memory or self._file(create)

    def _recover(self, error: Exception) -> None:
        if isinstance(error, NewerFormatError):
            raise ConfigError(str(error))
        if self._memory or error_code(error) in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED):
            raise self._failure(error)
        memory = sqlite3.connect(":memory:")
        create_tables(memory)
        # Damage and a full disk can come together, and each can hide the other.
        damage = error if _is_lost(error) else self._copy_file(memory)
        self._memory = memory
        if damage:
            self._salvage(memory)
            with suppress(OSError):
                self._set_aside(damage)
        self._disconnect()
        if problem := self._write_back() if damage else error:
            self._fall_back(problem)

    def _check(self) -> None:
        if not (self._memory or self._db or self._path.exists()):
            self._memory = sqlite3.connect(":memory:")
            create_tables(self._memory)
        if not self._memory:
            self._transact(self._examine)
        elif problem := OSError("the disk is full") if is_full(self._path.parent) else self._write_back():
            self._fall_back(problem)

    def _examine(self, db: sqlite3.Connection) -> None:
        if db is not self._memory:
            db.execute("PRAGMA shrink_memory")
            check_integrity(db)
            self._check_engine(db)

    def _check_engine(self, db: sqlite3.Connection) -> None:
        rows = db.execute("SELECT key, CAST(value AS BLOB), revision, time FROM records WHERE bucket = 'engine'")
        try:
            self._check_state({key: Record(*rest) for key, *rest in rows})
        except DamagedError:
            raise sqlite3.DatabaseError("the engine's state in it cannot be read") from None

    def _copy_file(self, memory: sqlite3.Connection) -> Exception | None:
        """Returns the damage that it met. If the file cannot be read at all, `memory` stays a new, empty bus."""
        for db in self._ways_to_read():
            try:
                check_format(db, self._path)
                self._check_engine(db)
                _copy(db, memory, _TAIL_BYTES)
                break
            except NewerFormatError as error:
                raise ConfigError(str(error)) from None
            except sqlite3.Error as error:
                if is_damage(error):
                    return error
        return None

    def _ways_to_read(self) -> Iterator[sqlite3.Connection]:
        if self._db:
            yield self._db
        self._disconnect()
        # Neither of these needs room for a shared-memory file. The second would overlook a write-ahead log.
        with suppress(OSError, sqlite3.Error):
            wal = Path(f"{self._path}-wal")
            mode = "mode=rw" if wal.exists() and wal.stat().st_size else "mode=ro&immutable=1"
            self._db = sqlite3.connect(f"{self._path.absolute().as_uri()}?{mode}", timeout=3, uri=True)
            self._db.execute("PRAGMA locking_mode = EXCLUSIVE")
            yield self._db

    def _salvage(self, memory: sqlite3.Connection) -> None:
        """Keep the records, if the engine's state in them is whole. The log is new, so the engine asks the agent again.

        New revisions end the term of a running engine, whose place in the log means nothing now. The ended faults do
        not depend on the state, and are kept even without it.
        """
        for which in ("WHERE bucket = 'faults'", ""):
            with suppress(sqlite3.Error), memory:
                query = f"SELECT bucket, key, value, revision + 1, time FROM records {which}"
                rows = self._db.execute(query) if self._db else ()
                memory.executemany("REPLACE INTO records VALUES (?, ?, ?, ?, ?)", rows)
                self._check_engine(memory)

    def _set_aside(self, damage: Exception) -> None:
        kept = set_aside(self._path)
        self._disconnect()
        if kept:
            self._tell(StorageDamaged, error=why(damage), kept_as=str(kept))
        else:
            self._tell(StorageDamaged, error="it was deleted")

    def _fall_back(self, problem: Exception) -> None:
        """The lock needs no room on the disk. It tells other processes that the file is out of date."""
        with suppress(OSError):
            if self._lock is None:
                self._lock = os.open(self._path.parent, os.O_RDONLY)
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if StorageFailed not in self._told:
            self._tell(StorageFailed, error="the disk is full" if is_full(self._path.parent) else why(problem))

    def _write_back(self) -> Exception | None:
        """Returns why it could not. `storage.recovered` is stored with the rest, so that a crash cannot part them."""
        if not (memory := self._memory):
            return None
        try:
            if not self._path.exists() and is_full(self._path.parent):
                raise OSError("the disk is full")
            try:
                self._store(memory)
            except sqlite3.Error as error:
                if not is_damage(error):
                    raise
                self._set_aside(error)
                self._store(memory)
        except NewerFormatError as error:
            raise ConfigError(str(error)) from None
        except (sqlite3.Error, OSError) as error:
            self._disconnect()
            return error
        if StorageFailed in self._told:
            log.info("the bus is saved to its file again", path=str(self._path))
        self._memory, self._told = None, set()
        self._unlock()
        memory.close()
        return None

    def _store(self, memory: sqlite3.Connection) -> None:
        db, (identity,) = self._file(create=True), memory.execute("SELECT value FROM identity").fetchone()
        create_tables(db, identity)
        if db.execute("SELECT value FROM identity").fetchone() != (identity,):
            raise sqlite3.DatabaseError("it could not be read")
        # After damage too: the end of an earlier failure may have gone, unread, with the old log.
        _copy(memory, db, then=lambda: self._publish(db, StorageRecovered) if self._told else None)

    def _tell(self, kind: type[EventData], **fields: str) -> None:
        assert self._memory
        self._told.add(kind)
        with self._memory as memory:
            log.error(self._publish(memory, kind, **fields).summary(), type=kind.type)

    def _publish(self, db: sqlite3.Connection, kind: type[EventData], **fields: str) -> EventData:
        common = {"node": self._agent.node, "labels": self._agent.labels, "path": str(self._path)}
        event = Event.of(data := kind.model_validate(common | fields), time.time())
        insert(db, subject_for(kind.channel, event.node, event.type), event.model_dump_json().encode(), event.id)
        return data

    def _unlock(self) -> None:
        if self._lock is not None:
            os.close(self._lock)
        self._lock = None


def _is_lost(error: Exception) -> bool:
    return is_damage(error) or isinstance(error, FileNotFoundError)


def _copy(
    source: sqlite3.Connection,
    target: sqlite3.Connection,
    tail_bytes: float = float("inf"),
    then: Callable[[], object] = lambda: None,
) -> None:
    """In one transaction. Positions, revisions and the identity stay, so a running engine notices nothing."""
    with target, closing(source.execute("SELECT * FROM log ORDER BY position DESC")) as newest_first:
        target.executemany("REPLACE INTO identity VALUES (?, ?)", source.execute("SELECT * FROM identity"))
        target.executemany("REPLACE INTO records VALUES (?, ?, ?, ?, ?)", source.execute("SELECT * FROM records"))
        for row in newest_first:
            if (tail_bytes := tail_bytes - len(row[2])) < 0:
                break
            target.execute("INSERT OR IGNORE INTO log VALUES (?, ?, ?, ?, ?, ?)", row)
        target.execute("DELETE FROM sqlite_sequence")
        target.executemany("INSERT INTO sqlite_sequence VALUES (?, ?)", source.execute("SELECT * FROM sqlite_sequence"))
        then()
