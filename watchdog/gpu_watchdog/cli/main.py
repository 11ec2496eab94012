"""The entry point. It keeps Python's garbage collector out of a command's start and end, a fifth of a short run."""

import atexit
import gc


def main() -> None:
    gc.disable()
    atexit.register(gc.freeze)
    from gpu_watchdog.cli.app import run

    run()
