"""Runs work that may hang: a program, with no shell and a timeout, or a call in a daemon thread."""

import asyncio
import os
import signal
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from subprocess import PIPE
from typing import TypeVar

from gpu_watchdog.model.text import format_duration

T = TypeVar("T")


class ProcessError(Exception):
    """The program could not start, or ran past its deadline."""


class ProcessTimeoutError(ProcessError):
    pass


@dataclass(frozen=True)
class Finished:
    status: int
    stdout: str
    stderr: str


class _Collector(asyncio.SubprocessProtocol):
    def __init__(self, limit: int) -> None:
        self.output = {1: bytearray(), 2: bytearray()}
        self.exited = asyncio.Event()
        self.drained = asyncio.Event()
        self._limit = limit

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        self.output[fd] += data[: self._limit - len(self.output[fd])]

    def process_exited(self) -> None:
        self.exited.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self.drained.set()


def child_environment(added: Mapping[str, str] | None) -> dict[str, str]:
    """Our own environment less our settings, which may be secret, and with `added`."""
    inherited = {name: value for name, value in os.environ.items() if not name.upper().startswith("GPU_WATCHDOG_")}
    return inherited | dict(added or {})


async def run_process(
    argv: Sequence[str | os.PathLike[str]],
    *,
    timeout: float,
    stdin: bytes = b"",
    env: Mapping[str, str] | None = None,
    limit: int = 64 * 1024,
    started: Callable[[asyncio.Event], object] = lambda exited: None,
) -> Finished:
    """`env` is as for `child_environment`.

    On a time-out or cancellation the program's process group is killed but not waited for: a process stuck in a driver
    does not die. `started` is given an event that is set once it has.
    """
    try:
        transport, child = await asyncio.get_running_loop().subprocess_exec(
            lambda: _Collector(limit), *argv, stdin=PIPE, env=child_environment(env), start_new_session=True
        )
    except (OSError, ValueError) as error:
        raise ProcessError(f"cannot start {argv[0]}: {getattr(error, 'strerror', error)}") from None
    try:
        started(child.exited)
        pipe = transport.get_pipe_transport(0)
        assert isinstance(pipe, asyncio.WriteTransport)
        pipe.write(stdin)
        pipe.close()
        async with asyncio.timeout(timeout):
            await child.exited.wait()
        # Something it left running in the background may hold the pipes open.
        with suppress(TimeoutError):
            # Not `wait_for`, which in Python 3.11 swallows a cancellation that comes just as the wait ends.
            async with asyncio.timeout(1):
                await child.drained.wait()
    except TimeoutError:
        raise ProcessTimeoutError(f"{argv[0]} timed out after {format_duration(timeout)}") from None
    finally:
        if not child.exited.is_set():
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(transport.get_pid(), signal.SIGKILL)
        with suppress(PermissionError):
            transport.close()
    stdout, stderr = (output.decode(errors="replace") for output in child.output.values())
    return Finished(transport.get_returncode() or 0, stdout, stderr)


def in_background(work: Callable[[], T]) -> "asyncio.Future[T]":
    """For reads that may never return. Unlike an executor's, this thread does not keep the process from ending."""
    result: Future[T] = Future()
    result.set_running_or_notify_cancel()

    def run() -> None:
        try:
            result.set_result(work())
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return asyncio.wrap_future(result)
