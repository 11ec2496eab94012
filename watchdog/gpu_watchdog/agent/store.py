"""`agent.db`: the agent's state and its outbox, written in one transaction.

The state in memory is authoritative, so a full disk only delays the write and stops nothing.
"""

import errno
import fcntl
import os
import re
import sqlite3
from contextlib import closing, suppress
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field, ValidationError

from gpu_watchdog.agent.log_merger import LogState
from gpu_watchdog.agent.outbox import Outbox
from gpu_watchdog.config.problems import ConfigError
from gpu_watchdog.logs import log
from gpu_watchdog.probes.kernel_log.source import Cursor
from gpu_watchdog.signals.state import DiffState
from gpu_watchdog.sqlite_files import is_damage, is_full, set_aside

FORMAT = 1
_SCHEMA = f"""
BEGIN;
CREATE TABLE IF NOT EXISTS state (one INTEGER PRIMARY KEY, value TEXT NOT NULL, dropped INTEGER NOT NULL);
CREATE TABLE IF NOT EXISTS outbox (number INTEGER PRIMARY KEY, payload BLOB NOT NULL);
PRAGMA user_version = {FORMAT};
COMMIT;
"""
# The time of the last poll changes at every poll, and is not worth a write each time.
_POLL_TIME, _POLL_TIME_SLACK = re.compile(r'"looked_at":[^,]*'), 600


class Begun(BaseModel):
    """A remedy of this boot that has yet to be answered. Until it ends, it holds the answer for a crash."""

    request: str
    kind: Literal["reset_gpu", "reboot"]
    gpus: list[str] = []
    passed: bool = False
    output: str = "the agent stopped before it had finished, and does not repeat a step"


class AgentState(BaseModel):
    node: DiffState = Field(default_factory=DiffState)
    cursor: Cursor | None = None
    log: LogState = LogState()
    answered: list[str] = []
    """The ids of the engine's latest requests."""
    remedies: list[str] = []
    """The ids of the latest remedies that were begun, which no number of other requests pushes out."""
    begun: Begun | None = None
    persistence_off: list[str] = []
    """The GPUs whose persistence mode the agent has turned off in this boot, and must turn on again."""


class Store:
    def __init__(self, state_dir: Path) -> None:
        self._path = state_dir / "agent.db"
        self._lock = _lock(state_dir)
        self._db: sqlite3.Connection | None = None
        self._saved: object = None
        self._saved_time = 0.0
        self.touched = False
        """Set this after a change to `state` that may wait for the next poll."""
        self._ready = self._failing = False
        self.state, self.outbox = AgentState(), Outbox({})
        try:
            try:
                self._load(self._connect())
            except (sqlite3.Error, OSError, ValidationError) as error:
                if isinstance(error, ValidationError) or is_damage(error):
                    self._set_aside(error)
                elif is_full(state_dir):
                    self._load_read_only()
                else:
                    raise
        except (sqlite3.Error, OSError, ConfigError) as error:
            self.close()
            raise ConfigError(f"{self._path}: cannot be used: {error}") from None

    @property
    def is_due(self) -> bool:
        """Whether a poll that has changed nothing but its time must `save` all the same."""
        return self.touched or self._failing or self._poll_time() != self._saved_time

    def save(self) -> bool:
        """Write what has changed, and return whether it is on disk. After a failure, the next call writes it all."""
        self.touched, self._saved_time = False, self._poll_time()
        text = self.state.model_dump_json()
        current = _POLL_TIME.sub("", text, 1), self._saved_time, self.outbox.dropped
        if current == self._saved and not self.outbox.unsaved:
            return True
        try:
            self._write(text if current != self._saved else None)
        except (sqlite3.Error, OSError, ConfigError) as error:
            if not self._ready:
                self._disconnect()
            if not self._failing:
                log.error("cannot save; events are held in memory", path=str(self._path), error=str(error))
            self._failing = True
            return False
        if self._failing:
            log.info("saving works again", path=str(self._path))
        self._saved, self._failing = current, False
        self.outbox.unsaved.clear()
        return True

    def close(self) -> None:
        self._disconnect()
        if self._lock is not None:
            os.close(self._lock)

    def _poll_time(self) -> float:
        return (self.state.node.looked_at or 0) // _POLL_TIME_SLACK

    def _disconnect(self) -> None:
        if self._db:
            self._db.close()
        self._db = None

    def _write(self, state: str | None) -> None:
        if self._lock is None:
            self._lock = _lock(self._path.parent)
        with self._db or self._connect() as db:
            if not self._ready:
                db.execute("PRAGMA journal_mode = WAL")
                db.executescript(_SCHEMA)
                self._ready = True
            if state:
                db.execute("REPLACE INTO state VALUES (1, ?, ?)", (state, self.outbox.dropped))
            for number, payload in self.outbox.unsaved.items():
                if payload:
                    db.execute("REPLACE INTO outbox VALUES (?, ?)", (number, payload))
                else:
                    db.execute("DELETE FROM outbox WHERE number = ?", (number,))

    def _connect(self) -> sqlite3.Connection:
        # SQLite would open a file that it may not write as read-only, with no error.
        self._path.open("ab").close()
        self._db = db = sqlite3.connect(self._path)
        # Exclusive, so that the log needs no shared memory file. Full, because a GPU fault may take the machine down.
        db.executescript("PRAGMA locking_mode = EXCLUSIVE; PRAGMA synchronous = FULL; PRAGMA cache_size = 64")
        return db

    def _load_read_only(self) -> None:
        """For a disk with no room even for an empty file. There is no write-ahead log then, or it would have opened."""
        self._disconnect()
        uri = f"{self._path.absolute().as_uri()}?mode=ro&immutable=1"
        with suppress(sqlite3.Error, ValidationError), closing(sqlite3.connect(uri, uri=True)) as db:
            self._load(db)

    def _load(self, db: sqlite3.Connection) -> None:
        found = db.execute("PRAGMA user_version").fetchone()[0]
        if found > FORMAT:
            raise ConfigError(f"it has format {found}, from a newer gpu-watchdog; upgrade, or move the file away")
        row = db.execute("SELECT value, dropped FROM state").fetchone() if found else None
        waiting = db.execute("SELECT number, payload FROM outbox ORDER BY number") if found else ()
        state = AgentState.model_validate_json(row[0]) if row else AgentState()
        self.state, self.outbox = state, Outbox(dict(waiting), row[1] if row else 0)

    def _set_aside(self, error: Exception) -> None:
        kept = set_aside(self._path)
        self._disconnect()
        log.warning("the stored state is damaged; starting afresh", kept_as=str(kept), error=str(error)[:200])


def _lock(state_dir: Path) -> int | None:
    """None if the disk has no room for the lock file, which no other agent can then hold."""
    try:
        state_dir.mkdir(parents=True, exist_ok=True)
        lock = os.open(state_dir / "agent.lock", os.O_RDWR | os.O_CREAT, 0o600)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            return None
        raise ConfigError(f"{state_dir}: cannot be written: {error.strerror}; choose another state_dir") from None
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(lock)
        raise ConfigError(f"{state_dir}: another agent is using this state_dir; stop it, or choose another") from None
    return lock
