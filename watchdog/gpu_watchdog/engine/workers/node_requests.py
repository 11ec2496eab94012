"""The one channel from the engine to a node: its record in `requests`, which the agent reads at each heartbeat."""

import asyncio
import uuid
from collections.abc import Iterable, Mapping
from itertools import islice

from gpu_watchdog.bus.port import Bus
from gpu_watchdog.concurrent_calls import gather_all
from gpu_watchdog.engine.core.actions import ON_NODE
from gpu_watchdog.engine.worker_channel import WorkerChannel
from gpu_watchdog.model.events.conditions import fault_key
from gpu_watchdog.model.records import Excuse, Requests, Task
from gpu_watchdog.model.remedies import EXPIRES_AFTER, SELFTEST
from gpu_watchdog.model.state import NodeState, State, Step
from gpu_watchdog.model.subjects import escape, unescape
from gpu_watchdog.store.records import decode

# For each round, so that a whole fleet does not answer at once.
_RESYNCS = 10_000
_WRITES_AT_ONCE = 32
_NOTHING = Requests()
_OVERRIDDEN = "someone put the node back in service"


def requests_of(node: NodeState | None) -> Requests:
    if node is None or not (node.steps or node.ladder or node.excused or node.matches):
        return _NOTHING
    overridden = {
        fault_key(each.event): Excuse(reason=_OVERRIDDEN, boot=node.boot) for each in node.matches if each.overridden
    }
    tasks = {step.request: task for step in node.under_way(*ON_NODE).values() if (task := _task(node, step))}
    return Requests.of(tasks, node.excused | overridden)


def _task(node: NodeState, step: Step) -> Task | None:
    task, ladder = Task(kind=step.action, name=step.target or ""), node.ladder
    if ladder and step is ladder.step:
        attempt = ladder.attempts[-1]
        task.gpus = [gpu.uuid for gpu in attempt.gpus if gpu.uuid]
        if ladder.stage == "act":
            task.sender, task.expires = ladder.sender, (attempt.acted or 0) + EXPIRES_AFTER
            return None if node.cordon is None or node.cordon.in_doubt else task
    elif task.name == SELFTEST and step.match and step.match.card:
        task.gpus = [step.match.card]
    return task


class NodeRequests:
    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._wanted: dict[str, Requests] = {}
        self._resyncs: dict[str, str] = {}
        """The request last sent to each node that has yet to list its conditions, in the order of their turns."""
        self._unsent: dict[str, None] = {}
        self._work = asyncio.Event()

    def sync_nodes(self, state: State, nodes: Iterable[str]) -> None:
        """Send these nodes their steps, and withdraw those that have ended."""
        for name in nodes:
            wanted, before = requests_of(state.nodes.get(name)), self._wanted.pop(name, _NOTHING)
            if wanted is not before and wanted != before:
                self._send(name)
            if wanted is not _NOTHING:
                self._wanted[name] = wanted

    def resync(self, names: Mapping[str, None]) -> None:
        """Ask these nodes for their open conditions, anew in each round, since an answer can be lost too."""
        self._resyncs = {name: request for name, request in self._resyncs.items() if name in names}
        turns = [*(name for name in names if name not in self._resyncs), *self._resyncs]
        request = uuid.uuid4().hex
        for name in turns[:_RESYNCS]:
            self._resyncs.pop(name, None)
            self._resyncs[name] = request
            self._send(name)

    async def run(self, channel: WorkerChannel) -> None:
        # An earlier leader may have stopped before it could withdraw these.
        for key, record in (await self._bus.records("requests")).items():
            if (left := decode(record, Requests)) and (left.excused or left.all_tasks()):
                self._send(unescape(key))
        while True:
            await self._work.wait()
            self._work.clear()
            names, self._unsent = iter(self._unsent), {}
            while some := list(islice(names, _WRITES_AT_ONCE)):
                await channel.world()
                await gather_all(map(self._write, some))

    async def _write(self, name: str) -> None:
        record = self._wanted.get(name, _NOTHING).model_copy(update={"restate": self._resyncs.get(name)})
        await self._bus.put("requests", escape(name), record.model_dump_json().encode())

    def _send(self, name: str) -> None:
        self._unsent[name] = None
        self._work.set()
