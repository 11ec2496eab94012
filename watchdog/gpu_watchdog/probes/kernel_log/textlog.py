"""Reads a text log such as /var/log/kern.log, through rotation and truncation."""

import contextlib
import os
import zlib
from pathlib import Path

from gpu_watchdog.probes.kernel_log.prefixes import MAX_LINE, message_of
from gpu_watchdog.probes.kernel_log.source import Cursor, FileWatch

_CHUNK = 32 * 1024
_CHECKED_BYTES = 256
_BANNER = "Linux version "
MAX_LOOK_BACK = 64 * 1024 * 1024


class TextLog:
    """Starts at the end of the file, or at `cursor`, but never before the start of this boot."""

    def __init__(self, path: Path, boot_id: str, cursor: Cursor | None) -> None:
        self._path, self._name = path, str(path)
        self._boot_id = boot_id
        self._watch: FileWatch | None = None
        self._read_at: object = None
        self._descriptor = os.open(path, os.O_RDONLY)
        try:
            self._inode = os.fstat(self._descriptor).st_ino
            self._resume(cursor)
        except OSError:
            self.close()
            raise

    def read(self) -> list[str] | None:
        self._read_at = self._stamp()
        if self._checksum != self._checksum_before(self._position):
            self._seek(0)  # It was truncated, and may have grown again since.
        # Asked first, so that the old file is read to its end after the writer has left it.
        rotated = self._rotated()
        chunk = os.pread(self._descriptor, _CHUNK, self._position)
        *lines, partial = chunk.split(b"\n")
        if not lines and len(chunk) < _CHUNK and not rotated:
            return None
        if not chunk:
            self._switch_to(self._path)
            self._seek(0)
            return []
        # The rest of an over-long line is dropped: it could be made to look like a line of its own.
        inside_line = self._position > 0 and os.pread(self._descriptor, 1, self._position - 1) != b"\n"
        self._seek(self._position + len(chunk) - (len(partial) if lines else 0))
        return [line[:MAX_LINE].decode(errors="replace") for line in (lines or [partial])[inside_line:]]

    def cursor(self) -> Cursor:
        return Cursor(boot_id=self._boot_id, position=self._position, inode=self._inode, checksum=self._checksum)

    async def wait(self) -> None:
        self._watch = self._watch or FileWatch(self._path)
        await self._watch.wait(lambda: self._stamp() != self._read_at)

    def close(self) -> None:
        os.close(self._descriptor)
        if self._watch:
            self._watch.close()

    def rewind_to_boot(self) -> None:
        """Go to the kernel's last banner. A file that has none was begun during this boot."""
        size = os.fstat(self._descriptor).st_size
        self._seek(self._last_banner(0) or max(size - MAX_LOOK_BACK, 0))

    def _stamp(self) -> object:
        """It changes with the file. While that has lost its name, it is unlike every other stamp."""
        with contextlib.suppress(OSError):
            if (named := os.stat(self._name)).st_ino == self._inode:  # noqa: PTH116 - a Path costs more than the call
                return named.st_size, named.st_ctime_ns
        return object()

    def _resume(self, cursor: Cursor | None) -> None:
        if cursor is None or cursor.inode is None:
            start = max(os.fstat(self._descriptor).st_size - _CHUNK, 0)
            self._seek(start + os.pread(self._descriptor, _CHUNK, start).rfind(b"\n") + 1)
            return
        rebooted = cursor.boot_id != self._boot_id
        if not self._holds(cursor) and not rebooted:
            self._find_rotated(cursor)
        start = cursor.position if self._holds(cursor) else 0
        # A fault of the last boot would be blamed on a node that the reboot has fixed.
        self._seek((self._last_banner(start) if rebooted else None) or start)

    def _holds(self, cursor: Cursor) -> bool:
        return self._inode == cursor.inode and self._checksum_before(cursor.position) == cursor.checksum

    def _find_rotated(self, cursor: Cursor) -> None:
        """Open the file under its new name, if it was rotated while nobody followed it."""
        with contextlib.suppress(OSError), os.scandir(self._path.parent) as entries:
            for entry in entries:
                if entry.name.startswith(self._path.stem) and entry.inode() == cursor.inode:
                    self._switch_to(Path(entry.path))
        if not self._holds(cursor):
            self._switch_to(self._path)

    def _rotated(self) -> bool:
        """The writer stays with the old file for a while, so an empty new one does not count yet."""
        try:
            named = self._path.stat()
        except FileNotFoundError:
            if os.fstat(self._descriptor).st_nlink == 0 and self._position >= os.fstat(self._descriptor).st_size:
                raise
            return False
        return named.st_size > 0 and not os.path.samestat(named, os.fstat(self._descriptor))

    def _last_banner(self, start: int) -> int | None:
        """The offset of the line after it."""
        found = None
        position = max(start, os.fstat(self._descriptor).st_size - MAX_LOOK_BACK)
        with os.fdopen(self._descriptor, "rb", closefd=False) as file:
            file.seek(position)
            banner = _BANNER.encode()
            while line := file.readline(_CHUNK):
                position += len(line)
                if banner in line and message_of(line.decode(errors="replace")).startswith(_BANNER):
                    found = position
        return found

    def _switch_to(self, path: Path) -> None:
        old, self._descriptor = self._descriptor, os.open(path, os.O_RDONLY)
        os.close(old)
        self._inode = os.fstat(self._descriptor).st_ino

    def _seek(self, position: int) -> None:
        self._position = position
        self._checksum = self._checksum_before(position)

    def _checksum_before(self, position: int) -> int:
        length = min(position, _CHECKED_BYTES)
        return zlib.crc32(os.pread(self._descriptor, length, position - length))
