"""The entry point. It keeps Python's garbage collector out of a command's start and end, a fifth of a short run."""

import atexit
import gc

_READ_ONCE = ("gpus", "status", "explain", "report")
"""They keep what they read until they end. On a large fleet, searching that for garbage takes as long as the work."""


def main() -> None:
    gc.disable()
    atexit.register(gc.freeze)
    from gpu_watchdog.cli.app import run

    run(on_loaded=_start_collector)


def _start_collector(command: str | None) -> None:
    if command not in _READ_ONCE:
        # What has been imported stays to the end, and need not be searched.
        gc.freeze()
        gc.enable()
