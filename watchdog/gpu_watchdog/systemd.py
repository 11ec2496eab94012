"""Tells systemd, if it is there, that a daemon is ready, alive or stopping; and answers a liveness probe."""

import os
import socket
import time
from collections.abc import Iterable

from gpu_watchdog.logs import log

_STUCK_SECONDS = 60.0
"""As `WatchdogSec` in the units."""


class Supervisor:
    """Pings systemd's watchdog only when every part has made progress, so that one stuck part causes a restart."""

    def __init__(self, parts: Iterable[str]) -> None:
        # Taken out of the environment, so that no child can notify for the service.
        address = os.environ.pop("NOTIFY_SOCKET", "")
        self._address = "\0" + address[1:] if address.startswith("@") else address
        self._pause = int(os.environ.pop("WATCHDOG_USEC", 4_000_000)) / 4e6
        self._parts = frozenset(parts)
        self._awaited = set(self._parts)
        self._next_ping = time.monotonic()

    def is_alive(self) -> bool:
        """It may be called from any thread."""
        return time.monotonic() < self._next_ping + _STUCK_SECONDS

    def progress(self, part: str) -> None:
        self._awaited.discard(part)
        if not self._awaited and time.monotonic() >= self._next_ping:
            self._awaited = set(self._parts)
            self._next_ping = time.monotonic() + self._pause
            self.notify("WATCHDOG=1")

    def notify(self, state: str) -> None:
        if not self._address:
            return
        try:
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
                channel.sendto(state.encode(), socket.MSG_DONTWAIT, self._address)
        except OSError as error:
            log.warning("cannot reach systemd", error=str(error))
