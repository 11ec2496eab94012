"""Runs the self-test's steps in child processes, each with a deadline.

Each GPU has a child of its own that sees no other, so a hang, a crash or a sticky error names that GPU alone. One more
child then makes the peer copies among those that passed.
"""

import asyncio
import json
import os
import re
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from itertools import permutations
from pathlib import Path
from subprocess import DEVNULL, PIPE
from typing import Any

from gpu_watchdog.model.snapshot import Snapshot
from gpu_watchdog.model.text import format_duration
from gpu_watchdog.probes.driver_files import child_argv
from gpu_watchdog.probes.pci import scan
from gpu_watchdog.probes.selftest import Result, Status
from gpu_watchdog.probes.selftest.verdict import Finding, Measured, choose, compare, conclude
from gpu_watchdog.probes.sysfs import read_text
from gpu_watchdog.process import child_environment, in_background

_STEPS = {"start": "starting CUDA", "host": "host copies", "memory": "the memory test", "peer": "peer copies"}
_TO_EXIT = 5.0
_WIDTH_EVERY = 2.0
# NVML's list of processes may be some polls old, and so still have a child that has just ended.
_POLLS_TO_CLEAR = 7


class Child:
    def __init__(self, process: asyncio.subprocess.Process, gpus: Sequence[Measured]) -> None:
        self.process, self.gpus = process, gpus
        self.failure: str | None = None
        """After one, the process is of no more use."""

    async def ask(self, step: str, gpus: Sequence[Measured], seconds: float) -> dict[str, Any]:
        assert self.process.stdin and self.process.stdout
        self.process.stdin.write(json.dumps([step, *(each.reading.slot for each in gpus)]).encode() + b"\n")
        try:
            async with asyncio.timeout(seconds):
                # A library may print lines of its own.
                async for line in self.process.stdout:
                    if line.startswith((b'{"value"', b'{"failure"')):
                        return dict(json.loads(line))
                detail = f"the process ended with status {await self.process.wait()}"
        except TimeoutError:
            detail = f"no answer in {format_duration(seconds)}"
            self.kill()
        return {"failure": "error", "detail": detail}

    def kill(self) -> None:
        with suppress(ProcessLookupError):
            self.process.kill()


class Supervisor:
    def __init__(
        self,
        read: Callable[[], Awaitable[Snapshot]],
        host_root: Path,
        names: Collection[str],
        lock: Path | None,
        timeout: float,
    ) -> None:
        self._read, self._host_root, self._names, self._timeout = read, host_root, names, timeout
        self._argv = child_argv("selftest.child", host_root, lock)
        self._deadline = time.monotonic() + timeout
        self._snapshot = Snapshot()
        self._findings: list[Finding] = []
        self._gpus: list[Measured] = []

    async def run(self, expected_width: int | None, widest: Mapping[str, int]) -> Result:
        try:
            idle, self._findings = choose(await self._poll(), self._names, bool(self._names))
            self._gpus = [Measured(each, widest=widest.get(each.slot, 0)) for each in idle]
            await self._test_each()
            if len(passed := [each for each in self._gpus if each.tested_bytes]) > 1:
                await self._test_peers(passed)
            if self._gpus and any(each.status == "unknown" for each in self._findings):
                # CUDA has no error of its own for a GPU that falls off the bus.
                _, after = await self._choose_again(self._gpus)
                self._findings += [each for each in after if each.status == "critical"]
        except TimeoutError:
            self._findings.append(Finding("unknown", f"the test did not finish in {format_duration(self._timeout)}"))
        except OSError as error:
            self._findings.append(Finding("unknown", f"the test could not run: {error}"))
        return conclude([*self._findings, *compare(self._gpus, self._snapshot.gpus, expected_width)], self._gpus)

    async def _test_each(self) -> None:
        async with self._children([[gpu] for gpu in self._gpus]) as children:
            await self._start(children)
            idle = await self._still_idle([child.gpus[0] for child in children if not child.failure])
            children = [child for child in children if child.gpus[0] in idle]
            # One at a time, since GPUs share links to the host.
            for child in children:
                if rates := await self._step(child, "host", child.gpus):
                    child.gpus[0].to_gpu, child.gpus[0].from_gpu = rates
            await asyncio.gather(*(self._test_memory(child) for child in children if not child.failure))

    async def _start(self, children: Sequence[Child]) -> None:
        seconds = self._seconds("start")
        answers = await asyncio.gather(*(child.ask("start", child.gpus, seconds) for child in children))
        for child, answer in zip(children, answers, strict=True):
            # If CUDA finds no GPU at all, the cause may be our own rights or container.
            if answer.get("failure") == "absent" and any("value" in each for each in answers):
                answer = {"failure": "hardware", "detail": "the driver lists this GPU, but CUDA does not"}
            self._record(child, "start", child.gpus if len(child.gpus) == 1 else (), answer)

    async def _still_idle(self, gpus: Sequence[Measured], polls: int = 1) -> list[Measured]:
        """Starting CUDA takes seconds, so this looks for jobs again just before the first context."""
        if not gpus:
            return []
        idle, findings = await self._choose_again(gpus)
        if findings and polls > 1:
            await asyncio.sleep(0.1)
            return await self._still_idle(gpus, polls - 1)
        self._findings += findings
        return idle

    async def _choose_again(self, gpus: Sequence[Measured]) -> tuple[list[Measured], list[Finding]]:
        idle, findings = choose(await self._poll(), [each.reading.slot for each in gpus], bool(self._names))
        return [gpu for gpu in gpus if any(each.slot == gpu.reading.slot for each in idle)], findings

    async def _test_memory(self, child: Child) -> None:
        [gpu] = child.gpus
        watcher = asyncio.create_task(self._watch_width(gpu))
        try:
            gpu.tested_bytes = await self._step(child, "memory", [gpu])
        finally:
            watcher.cancel()
        if gpu.tested_bytes:
            await self._read_width(gpu)
        else:
            gpu.width = None

    async def _watch_width(self, gpu: Measured) -> None:
        while True:
            await asyncio.sleep(_WIDTH_EVERY)
            await self._read_width(gpu)

    async def _read_width(self, gpu: Measured) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(_WIDTH_EVERY):
                for device in await in_background(lambda: scan(self._host_root)) or ():
                    if device.pci == gpu.reading.slot and (device.width or 0) > (gpu.width or 0):
                        gpu.width, gpu.max_width = device.width, device.max_width

    async def _test_peers(self, gpus: list[Measured]) -> None:
        if len(gpus := await self._still_idle(gpus, _POLLS_TO_CLEAR)) < 2:
            return
        async with self._children([gpus]) as [child]:
            await self._start([child])
            for source, target in permutations(await self._still_idle(gpus), 2):
                if not child.failure and (rate := await self._step(child, "peer", [source, target])):
                    source.to_peers[target.reading.slot] = rate

    async def _poll(self) -> Snapshot:
        if (left := self._deadline - time.monotonic()) <= 0:
            raise TimeoutError
        async with asyncio.timeout(left):
            self._snapshot = await self._read()
        return self._snapshot

    def _seconds(self, step: str) -> float:
        """One GPU that hangs early leaves time for the others."""
        left = max(self._deadline - time.monotonic(), 0)
        return left if step == "memory" else min(left, self._timeout / 2)

    async def _step(self, child: Child, step: str, gpus: Sequence[Measured]) -> Any:
        answer = await child.ask(step, gpus, self._seconds(step))
        self._record(child, step, gpus, answer)
        return answer.get("value")

    def _record(self, child: Child, step: str, gpus: Sequence[Measured], answer: dict[str, Any]) -> None:
        child.failure = answer.get("failure")
        if child.failure == "no_library":
            self._findings.append(Finding("skipped", answer["detail"]))
        elif child.failure:
            status: Status = "critical" if child.failure == "hardware" else "unknown"
            what = f"failed {_STEPS[step]}" if status == "critical" else f"could not finish {_STEPS[step]}"
            self._findings.append(Finding(status, f"{what}: {answer['detail']}", tuple(g.reading.gpu for g in gpus)))

    @asynccontextmanager
    async def _children(self, groups: Sequence[Sequence[Measured]]) -> AsyncIterator[list[Child]]:
        """A child for each group, which sees only those GPUs. One that is stuck in the driver is not waited for."""
        children: list[Child] = []
        try:
            for gpus in groups:
                children.append(await self._spawn(gpus))
            yield children
            for child in children:
                assert child.process.stdin
                child.process.stdin.close()
            with suppress(TimeoutError):
                async with asyncio.timeout(_TO_EXIT):
                    for child in children:
                        await child.process.wait()
        finally:
            for child in children:
                child.kill()

    async def _spawn(self, gpus: Sequence[Measured]) -> Child:
        env = child_environment({"CUDA_VISIBLE_DEVICES": ",".join(each.reading.gpu.uuid or "" for each in gpus)})
        process = await asyncio.create_subprocess_exec(
            *self._argv, stdin=PIPE, stdout=PIPE, stderr=DEVNULL, env=env, start_new_session=True
        )
        # Pinned memory on another NUMA node would make a healthy GPU look slow.
        near = read_text(self._host_root / "sys/bus/pci/devices" / gpus[0].reading.slot / "local_cpulist") or ""
        cpus = {cpu for low, high in re.findall(r"(\d+)-?(\d*)", near) for cpu in range(int(low), int(high or low) + 1)}
        with suppress(OSError):
            os.sched_setaffinity(process.pid, cpus & os.sched_getaffinity(0))
        return Child(process, gpus)
