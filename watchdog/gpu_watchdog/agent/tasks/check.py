"""Runs the operator's custom checks: each on its interval, and any of them when the engine asks."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Collection, Coroutine
from typing import Any, Literal, NamedTuple, TypeVar, get_args

from gpu_watchdog.agent.recorder import Recorder
from gpu_watchdog.config.agent import AgentSettings, CheckSettings
from gpu_watchdog.config.problems import unknown
from gpu_watchdog.model.events.base import EventData
from gpu_watchdog.model.events.checks import CheckChanged, CheckCompleted, CheckFailed, CheckPassed, Failure
from gpu_watchdog.model.text import one_line
from gpu_watchdog.process import ProcessError, run_process

T = TypeVar("T")

_READ_BYTES = 16 * 1024
MAX_OUTPUT = 500


Status = Literal["ok", "warning", "critical", "unknown"]


_STATUSES: dict[str, dict[int, Status]] = {
    "nagios": {0: "ok", 1: "warning", 2: "critical"},
    "node-problem-detector": {0: "ok", 1: "critical"},
}
_FAILURES: tuple[Failure, ...] = get_args(Failure)


class CheckResult(NamedTuple):
    status: Status
    output: str


async def run_check(check: CheckSettings) -> CheckResult:
    """Returns soon after `check.timeout` at the latest. A check that cannot run or finish is `unknown`."""
    try:
        finished = await run_process(check.argv, timeout=check.timeout, limit=_READ_BYTES)
    except ProcessError as error:
        return CheckResult("unknown", one_line(str(error), MAX_OUTPUT))
    status = _STATUSES[check.exit_codes].get(finished.status, "unknown")
    output = " ".join((finished.stdout.strip() or finished.stderr).split())
    if not output and status != "ok":
        output = f"ended by signal {-finished.status}" if finished.status < 0 else f"exit status {finished.status}"
    return CheckResult(status, one_line(output, MAX_OUTPUT))


class Checks:
    def __init__(self, settings: AgentSettings, recorder: Recorder) -> None:
        """No check starts before `allow`."""
        self._settings, self._recorder, self._allowed = settings, recorder, asyncio.Event()
        self._running: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._runs: set[asyncio.Task[Any]] = set()
        self.scheduled = [name for name, check in settings.checks.items() if not check.on_request]

    def retire(self) -> None:
        conditions = self._recorder.state.node.conditions
        self._recorder.record(retire_checks(self._settings.node, self._settings.labels, self.scheduled, conditions))

    def allow(self) -> None:
        self._allowed.set()

    async def interrupt(self) -> None:
        """End the checks that are running, since they may hold the driver. They start again after `allow`."""
        self._allowed.clear()
        if running := [run for run in self._runs if run.cancel()]:
            await asyncio.wait(running, timeout=5)

    async def repeat(self, name: str) -> None:
        while True:
            self._recorder.record(self._changes(name, await self._run(name)))
            await asyncio.sleep(self._settings.checks[name].interval)

    async def perform(self, request: str, name: str) -> list[EventData]:
        if name in self._settings.checks:
            result = await self._run(name)
        else:
            result = CheckResult("unknown", one_line(unknown("check", name, self._settings.checks, " in agent.checks")))
        node, passed = self._settings.node, result.status == "ok"
        completed = CheckCompleted(
            node=node,
            name=one_line(name, 253),
            request=request,
            passed=passed,
            status=result.status,
            output=result.output,
        )
        return [*(self._changes(name, result) if name in self.scheduled else ()), completed]

    async def interruptible(self, start: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """Run something that may hold the driver, and start it again after each `interrupt`."""
        while True:
            await self._allowed.wait()
            # In a group, so that `interrupt` can end the run without ending its caller.
            async with asyncio.TaskGroup() as group:
                self._runs.add(run := group.create_task(start()))
                run.add_done_callback(self._runs.discard)
            if not run.cancelled():
                return run.result()

    async def _run(self, name: str) -> CheckResult:
        async with self._running[name]:
            return await self.interruptible(lambda: run_check(self._settings.checks[name]))

    def _changes(self, name: str, result: CheckResult) -> list[EventData]:
        settings, conditions = self._settings, self._recorder.state.node.conditions
        if result.status != "unknown":
            self._recorder.diff.checked.add(name)
        return diff_check(settings.node, settings.labels, name, result, conditions)


def diff_check(
    node: str, labels: dict[str, str], name: str, result: CheckResult, open_conditions: Collection[str]
) -> list[EventData]:
    """The events for one run. A new status is raised before the old is cleared, so the node never looks healthy."""
    common: dict[str, Any] = {"node": node, "labels": labels, "name": name}
    status, output = result
    events: list[EventData] = []
    if status != "ok" and _key(name, status) not in open_conditions:
        events.append(CheckFailed(**common, condition=_key(name, status), status=status, output=output))
    if status == "unknown":
        return events  # A broken check is no evidence that an earlier failure is over.
    for previous in _FAILURES:
        if previous != status and (key := _key(name, previous)) in open_conditions:
            if status == "ok":
                events.append(CheckPassed(**common, condition=key, previous=previous, output=output))
            else:
                events.append(CheckChanged(**common, condition=key, previous=previous, status=status))
    return events


def retire_checks(
    node: str, labels: dict[str, str], configured: Collection[str], open_conditions: Collection[str]
) -> list[EventData]:
    """At start: clear the conditions of checks that are no longer configured, since nothing else ever would."""
    events: list[EventData] = []
    for key in open_conditions:
        name = key.removeprefix("check/").rpartition("/")[0]
        for previous in _FAILURES:
            if key == _key(name, previous) and name not in configured:
                about: dict[str, Any] = {"node": node, "labels": labels, "name": name}
                events.append(CheckChanged(**about, condition=key, previous=previous, status="removed"))
    return events


def _key(name: str, status: Failure) -> str:
    return f"check/{name}/{status}"
