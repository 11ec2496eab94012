"""Keeps the self-test's process out of the GPUs' owners, so that it is never reported or waited for as a job."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from gpu_watchdog.model.snapshot import Snapshot
from gpu_watchdog.probes.sysfs import read_text


class OwnProcesses:
    def __init__(self) -> None:
        self._pids: set[int] = set()
        self._expected = False

    @contextmanager
    def expected(self) -> Iterator[None]:
        """A child of the agent that is seen on a GPU meanwhile stays hidden for as long as the driver lists it."""
        self._expected = True
        try:
            yield
        finally:
            self._expected = False

    def hide(self, snapshot: Snapshot) -> Snapshot:
        if not self._expected and not self._pids:
            return snapshot
        listed = {owner.pid for each in snapshot.gpus for owner in each.owners or ()}
        self._pids = {pid for pid in listed | self._pids if self._is_ours(pid, listed)}
        gpus = [
            each.model_copy(
                update={"owners": each.owners and [one for one in each.owners if one.pid not in self._pids]}
            )
            for each in snapshot.gpus
        ]
        return snapshot.model_copy(update={"gpus": gpus})

    def _is_ours(self, pid: int, listed: set[int]) -> bool:
        if pid in self._pids and pid in listed:
            return True
        is_child = f"\nPPid:\t{os.getpid()}\n" in (read_text(Path(f"/proc/{pid}/status")) or "")
        return is_child and (self._expected or pid in self._pids)
