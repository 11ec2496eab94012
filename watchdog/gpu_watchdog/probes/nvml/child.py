"""The process that calls the driver, so that a call which never returns costs the agent nothing but this process.

Its standard input is a socket. For each byte that it reads there it writes back one snapshot as a line of JSON; an
empty line means that it is at work. When the socket closes, it releases the driver and ends.

A reading without `gpu` holds only the fields that differ from the reading in the same place of the last snapshot.
Beside the snapshot's fields, `library` is the file that was loaded, and `upgraded` asks for a new process, because
that file has been replaced. The arguments are `host_root`, and the files to hold locked.
"""

import json
import os
import signal
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import pynvml

from gpu_watchdog.probes.driver_files import hold_locks
from gpu_watchdog.probes.nvml.library import Library
from gpu_watchdog.probes.nvml.reader import Reader, problem
from gpu_watchdog.probes.nvml.topics import Fields


def serve(host_root: Path) -> None:
    with ExitStack() as stack:

        def reply(line: str = "") -> None:
            unsent = f"{line}\n".encode()
            while unsent:
                unsent = unsent[os.write(0, unsent) :]

        reply()
        library, reader = Library(host_root), None
        last: dict[int, Fields] = {}
        while os.read(0, 1):
            try:
                if reader is None:
                    reader = Reader(library, reply)
                    stack.callback(reader.close)
                snapshot = reader.read()
            except pynvml.NVMLError as error:
                snapshot = {"driver": problem(error)}
            except OSError as error:
                reason = "not_loaded" if isinstance(error, FileNotFoundError) else "failed"
                snapshot = {"driver": {"reason": reason, "detail": str(error)[:400]}}
            except Exception as error:
                snapshot = {"driver": {"reason": "failed", "detail": repr(error)[:200]}}
            before, last = last, dict(enumerate(snapshot.get("gpus", ())))
            gpus = [_changed_fields(before.get(place), now) for place, now in last.items()]
            reply(json.dumps(snapshot | {"gpus": gpus, "library": library.path}))


def _changed_fields(before: Fields | None, now: Fields) -> Fields:
    if before is now:
        return {}
    if before is None or before.keys() != now.keys() or before["gpu"] != now["gpu"]:
        return now
    return {name: value for name, value in now.items() if value != before[name]}


def main() -> None:
    # systemd signals the whole service at once. The agent ends this process, after it has stopped asking.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    hold_locks()
    with suppress(ConnectionError):
        serve(Path(sys.argv[1]))


if __name__ == "__main__":
    main()
