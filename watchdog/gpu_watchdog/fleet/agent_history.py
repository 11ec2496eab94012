"""What this machine's agent has learnt of its components, for a command that polls once.

A port that is down, slow or gone looks like one that was never used, unless it is known what the port has been.
"""

import shutil
import sqlite3
import tempfile
from contextlib import closing, suppress
from pathlib import Path

from pydantic import ValidationError

from gpu_watchdog.agent.store import FORMAT, AgentState
from gpu_watchdog.signals.state import DiffState

_ATTEMPTS = 3


def read_history(state_dir: Path) -> DiffState:
    """A state with no open condition, so that a poll raises all that it finds. Empty if none can be read."""
    for _ in range(_ATTEMPTS):
        with suppress(OSError, sqlite3.Error, ValidationError):
            if stored := _read_copy(state_dir / "agent.db"):
                for part in (part for topic in stored.node.topics.values() for part in topic.parts.values()):
                    part.counters, part.doubts = {}, {}
                return DiffState(topics=stored.node.topics)
    return DiffState()


def _read_copy(path: Path) -> AgentState | None:
    """A running agent has the file locked, and a reader that ignored the lock could delete its write-ahead log."""
    written = path.stat().st_mtime_ns
    with tempfile.TemporaryDirectory() as folder:
        copy = shutil.copyfile(path, Path(folder, path.name))
        with suppress(FileNotFoundError):
            shutil.copyfile(f"{path}-wal", f"{copy}-wal")
        if path.stat().st_mtime_ns != written:
            return None
        with closing(sqlite3.connect(copy)) as db:
            db.executescript("PRAGMA locking_mode = EXCLUSIVE; PRAGMA synchronous = OFF")
            is_known = db.execute("PRAGMA user_version").fetchone()[0] <= FORMAT
            row = db.execute("SELECT value FROM state").fetchone() if is_known else None
    return AgentState.model_validate_json(row[0]) if row else None
