"""A process that can be killed, frozen, started again, refused its disk and given a wrong clock."""

import asyncio
import json
import os
import resource
import sys
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from signal import SIGKILL

from campaign.proxy import Link
from support.parts import missing

# The window is not a setting, and an engine puts its own back on the stream at each term.
_COMMAND = """import sys
from gpu_watchdog.bus import port
from gpu_watchdog.cli.main import main
port.DUPLICATE_WINDOW = float(sys.argv.pop(1))
main()"""


class Process:
    def __init__(self, name, folder, argv, record, env=None):
        self.name, self.folder = name, folder
        self._argv, self._env, self._record = argv, os.environ | (env or {}), record
        self._process = self._reading = None
        self._killed = False
        self.code = {}
        """The variables that make it run another release's code from its next start."""
        self.busy = defaultdict(asyncio.Lock)
        """By family of failure. Two of one family take turns."""

    @property
    def pid(self):
        return self._process.pid

    async def start(self):
        self._killed = False
        # The log comes through a pipe, so that a full disk does not hide what the process says of it.
        pipes = {"stdin": asyncio.subprocess.DEVNULL, "stdout": asyncio.subprocess.PIPE}
        self._process = await asyncio.create_subprocess_exec(
            *self._argv,
            env=self._env | self.code,
            cwd=self.folder,
            stderr=asyncio.subprocess.STDOUT,
            limit=2**22,
            **pipes,
        )
        self._reading = asyncio.create_task(self._read(self._process))

    def signal(self, number):
        with suppress(ProcessLookupError):
            self._process.send_signal(number)

    async def kill(self, number=SIGKILL):
        if self._process:
            self._killed = True
            self.signal(number)
            await self._reading
            Clock.forget(self.pid)

    def limit_files(self, size):
        """With 0 every write to a file fails, as on a full disk."""
        # A child that was started meanwhile has inherited the limit.
        for pid in [self.pid] if size == 0 else self._family():
            with suppress(ProcessLookupError):
                resource.prlimit(pid, resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

    def usage(self):
        """Resident megabytes that no file backs, and open descriptors. Both include the children."""
        megabytes = descriptors = 0
        for pid in self._family():
            with suppress(OSError, IndexError):
                megabytes += int(Path(f"/proc/{pid}/status").read_text().split("RssAnon:")[1].split()[0]) / 1024
                descriptors += len(list(Path(f"/proc/{pid}/fd").iterdir()))
        return megabytes, descriptors

    def _family(self):
        lists = Path(f"/proc/{self.pid}/task").glob("*/children")
        with suppress(OSError):
            return [self.pid, *(int(pid) for path in lists for pid in path.read_text().split())]
        return [self.pid]

    async def _read(self, process):
        with (self.folder / "log").open("ab", buffering=0) as log:
            async for line in process.stdout:
                log.write(line)
                self._record.terms += b'"leading"' in line
                if any(secret.encode() in line for secret in self._record.secrets):
                    self._record.leaks.append(self.name)
                if b"Traceback" in line:
                    self._record.crashes.append(f"{self.name} logged a traceback")
        status = await process.wait()
        if not self._killed:
            self._record.crashes.append(f"{self.name} ended by itself, with status {status}")


class Daemon(Process):
    def __init__(self, name, folder, record, command, window, env=None):
        self.link, self.clock = Link(), Clock(folder)
        argv = [sys.executable, "-c", _COMMAND, str(window), command, "--config", "config.yaml"]
        super().__init__(name, folder, argv, record, self.clock.env | (env or {}))

    def configure(self, **sections):
        (self.folder / "config.yaml").write_text(json.dumps({"state_dir": str(self.folder / "state")} | sections))


class Clock:
    """The wall clock of the processes that run with `env`, by libfaketime. The machine's own is never touched."""

    LAG = 2
    """A process sees a change within so many seconds: the library's cache counts whole ones."""

    def __init__(self, folder):
        self._file = folder / "clock"
        library = next(Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1"), None)
        self.env = {
            "LD_PRELOAD": str(library or missing("libfaketime is not installed")),
            "FAKETIME_TIMESTAMP_FILE": str(self._file),
            "FAKETIME_CACHE_DURATION": "1",
            "FAKETIME_DONT_FAKE_MONOTONIC": "1",
            "NO_FAKE_STAT": "1",
        }
        self.set(0)

    def set(self, offset):
        (draft := self._file.with_suffix(".new")).write_text(f"{offset:+}\n")
        draft.replace(self._file)

    @staticmethod
    def forget(pid):
        """A process that is killed leaves libfaketime's shared memory behind."""
        for name in (f"faketime_shm_{pid}", f"sem.faketime_sem_{pid}"):
            Path("/dev/shm", name).unlink(missing_ok=True)
