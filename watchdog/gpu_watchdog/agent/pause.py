"""How `gpu-watchdog pause` and the agent coordinate, through files in `state_dir` and without the bus.

`pause.json` is a person's request, and `maintenance.json` the agent's own pause for the GPU Operator. Neither ends the
other. The agent and its children hold a shared lock on `driver.lock` while they may use the driver, so getting an
exclusive lock proves that they have all released it.
"""

import fcntl
import os
from contextlib import suppress
from pathlib import Path
from typing import Literal, TypeVar

from pydantic import AwareDatetime, BaseModel, ValidationError

from gpu_watchdog.logs import log
from gpu_watchdog.model.events.lifecycle import Work


class _Stored(BaseModel):
    format: Literal[1] = 1
    until: AwareDatetime

    def lasts(self, now: float) -> bool:
        return now < self.until.timestamp()


class Request(_Stored):
    boot_id: str | None = None


class Maintenance(_Stored):
    """It outlives a reboot, which a MIG change may need, and its deadline, so that stale labels pause only once."""

    reason: Work
    labels: list[str]
    """Those that announce it. None are left while the agent waits for the new driver."""


T = TypeVar("T", bound=_Stored)


class Pause:
    def __init__(self, state_dir: Path, boot_id: str | None) -> None:
        self.lock_path = state_dir / "driver.lock"
        self._path, self._maintenance_path = state_dir / "pause.json", state_dir / "maintenance.json"
        self._boot_id = boot_id
        self._held: int | None = None
        self._warned = False
        self.maintenance = self._read(self._maintenance_path, Maintenance)

    def ask(self, until: AwareDatetime) -> None:
        _write(self._path, Request(until=until, boot_id=self._boot_id))

    def end(self) -> None:
        self._path.unlink(missing_ok=True)

    def set_maintenance(self, maintenance: Maintenance | None) -> None:
        """For the agent. On a full disk it holds all the same, until the agent ends."""
        self.maintenance = maintenance
        with suppress(OSError):
            if maintenance:
                _write(self._maintenance_path, maintenance)
            else:
                self._maintenance_path.unlink()

    def requested(self, now: float) -> Request | None:
        """A person's pause in force. A reboot ends it too, since that is how maintenance usually finishes."""
        if not (request := self._read(self._path, Request)):
            return None
        rebooted = request.boot_id and self._boot_id and request.boot_id != self._boot_id
        return request if request.lasts(now) and not rebooted else None

    def in_force(self, now: float) -> Request | Maintenance | None:
        """Of two, the one that ends last."""
        pauses = (each for each in (self.requested(now), self.maintenance) if each and each.lasts(now))
        return max(pauses, key=lambda each: each.until, default=None)

    def until(self, now: float) -> AwareDatetime | None:
        return pause.until if (pause := self.in_force(now)) else None

    def _read(self, path: Path, model: type[T]) -> T | None:
        # This is called at every poll, and there is hardly ever a file.
        if not os.access(path, os.F_OK):
            return None
        try:
            return model.model_validate_json(path.read_bytes())
        except FileNotFoundError:
            return None
        except (OSError, ValidationError):
            if not self._warned:
                log.warning("ignoring a pause that is damaged or from a newer gpu-watchdog", path=str(path))
            self._warned = True
            return None

    def hold(self) -> None:
        """Call this before asking whether a pause is in force, so that none can start between that and the poll."""
        if self._held is None:
            # A full disk must not stop monitoring.
            with suppress(OSError):
                self._held = os.open(self.lock_path, os.O_RDONLY | os.O_CREAT, 0o600)
                fcntl.flock(self._held, fcntl.LOCK_SH)

    def release(self) -> None:
        if self._held is not None:
            os.close(self._held)
        self._held = None

    def driver_is_free(self) -> bool:
        try:
            with self.lock_path.open("rb") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except FileNotFoundError:
            return True
        except BlockingIOError:
            return False
        return True


def _write(path: Path, pause: _Stored) -> None:
    draft = path.with_suffix(f".{os.getpid()}")
    draft.write_text(pause.model_dump_json())
    # The agent and the commands may run as different users.
    draft.chmod(0o644)
    draft.replace(path)
