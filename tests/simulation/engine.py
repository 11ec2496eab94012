"""The real step, with the engine's own watches on heartbeats and on the scheduler's list, over a bus in memory."""

import tempfile
from functools import cache
from pathlib import Path

from gpu_watchdog.config.engine import EngineSettings
from gpu_watchdog.engine.core.inputs import Done, Failed, Heartbeats, Ran, Surveyed, Tick
from gpu_watchdog.engine.core.scheduler_calls import is_suspect, next_task, without_record
from gpu_watchdog.engine.core.step import Core
from gpu_watchdog.engine.core.world import SURVEYED
from gpu_watchdog.engine.workers.liveness import HeartbeatWatch, is_watching
from gpu_watchdog.engine.workers.node_requests import requests_of
from gpu_watchdog.engine.workers.roster import RosterWatch
from gpu_watchdog.engine.workers.scheduler import SchedulerWorker
from gpu_watchdog.model.actions import ActionError, UnknownNodeError
from gpu_watchdog.model.records import Heartbeat
from gpu_watchdog.model.state import State
from gpu_watchdog.model.subjects import escape
from gpu_watchdog.rules.loading import load_rules
from gpu_watchdog.store.records import decode

_RULES = """rules:
- {name: lost%(edition)s, event: device.lost, severity: critical, actions: [cordon], until: {for: %(for)ds}}
- name: ecc
  event: ecc.errors
  actions: [drain, {run: a}, {run: b}]
  until: {event: [node.rebooted, device.reset], for: 20s, check: diag}
- {name: xid, event: xid.logged, actions: [cordon], until: {event: node.rebooted}}
- name: hot
  event: temperature.crossed
  when: level == "critical" && celsius > %(for)d
  for: %(for)ds
  actions: [cordon]
- {name: check%(edition)s, event: check.failed, actions: [cordon]}
"""


@cache
def rules(edition, text=_RULES):
    """Each edition renames rules, and edits `when` and `for`."""
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder) / "rules.yaml").write_text(text % {"edition": edition, "for": 60 - 20 * edition})
        return load_rules([path])


@cache
def settings(share, dry_run):
    scheduler, commands = {"kind": "slurm", "node_names": {"short": True}}, {name: {"argv": ["true"]} for name in "ab"}
    return EngineSettings.model_validate(
        {"max_cordoned": f"{share}%", "dry_run": dry_run, "scheduler": scheduler, "commands": commands}
    )


class _CrashError(Exception):
    pass


class Engine:
    def __init__(self, fleet):
        self.fleet, self.edition, self.dry_run = fleet, 0, False
        self.stored, self.core = {}, None
        self.resyncs, self.task = {}, None
        self.points, self.crash_at = 0, None
        """How many points it has passed at which a crash differs from one at the last, and at which it crashes."""

    def start(self):
        """From what the step marked as changed, which is all that a real engine would have stored."""
        self.state = State()
        for (name, key), value in self.stored.items():
            table = self.state.tables[name]
            table.put(key, table.model.model_validate_json(value))
        self.state.mark_stored()
        self.settings = self.fleet.settings(self.dry_run)
        self.core = Core(self.state, self.settings, self.fleet.rules(self.edition), self.fleet.new_id())
        self.started, self.resyncs, self._at_end, self.in_flight, self._ran = self.fleet.now, {}, {}, {}, set()
        self._beats, self._roster = HeartbeatWatch(60), RosterWatch()
        self.core.world.budget.awaits_roster = not self.core.world.pretends
        self._worker = SchedulerWorker(self.fleet.scheduler, self.core.world.names, self, None)
        for name, node in self.state.nodes.items():
            self.in_flight |= {(name, key): Ran(name, key, "interrupted") for key in node.under_way("run")}

    def step(self, given, now=None):
        self.fleet.promises.given(given)
        decisions = self.core.step(given, self.fleet.now if now is None else now)
        self.state.unpublished.clear()
        self.state.unpublished.changed.clear()
        for decision in decisions:
            self.fleet.promises.decided(decision)

    def commit(self):
        for name, table in self.state.tables.items():
            for key in table.changed:
                if key in table:
                    self.stored[name, key] = table[key].model_dump_json(exclude_none=True)
                else:
                    self.stored.pop((name, key), None)
        self.state.mark_stored()

    def requests(self, name):
        return requests_of(self.state.nodes.get(name)).model_copy(update={"restate": self.resyncs.get(name)})

    def round(self, reconcile):
        try:
            self._decide()
            self._may_crash()
            self.fleet.publish()
            self._act(reconcile)
            self.fleet.publish()
            self._may_crash()
            self.commit()
        except _CrashError:
            self.start()

    def _may_crash(self):
        """Workers act only on what is stored. A crash before a commit is the same as one at the point before."""
        self.points += 1
        if self.points == self.crash_at:
            self.fleet.tell("    the engine crashes")
            self.commit()
            raise _CrashError

    def _decide(self):
        fleet, nodes = self.fleet, self.state.nodes
        self.step(Tick())
        in_flight, self.in_flight = self.in_flight, {}
        for outcome in in_flight.values():
            self.step(outcome)
        if not self.core.world.pretends:
            self.step(self._roster.changes(fleet.scheduler.listed(), self.core.world, fleet.now))
        self.step(self._beats.changes(fleet.heartbeats, nodes, fleet.now))
        self.resyncs = dict.fromkeys(self._beats.to_ask(nodes), fleet.new_id())
        served = [name for name, node in nodes.items() if node.served]
        self._at_end = {name: self._at_end[name] for name in served if name in self._at_end}
        self.step(Heartbeats(watching=[name for name in served if self._is_watching(name)]))
        self.step(Tick())

    def _act(self, reconcile):
        surveys = not self.core.world.pretends and (reconcile or SURVEYED not in self.state.memos)
        suspects = self._survey() if surveys else ()
        for name in list(self.state.nodes):
            self._work_on(name, name in suspects)
        if surveys:
            _at_once(self._worker._restart_forgotten_clients())

    async def world(self):
        """As the channel of the scheduler's worker."""
        return self.core.world

    def _call(self, task):
        self.task = task
        try:
            return _at_once(self._worker._attempt(task))
        except ActionError as error:
            return Failed(task, str(error), error.permanent, isinstance(error, UnknownNodeError))

    def _is_watching(self, name):
        record = self.fleet.heartbeats.get(escape(name))
        is_new = record and self._at_end.setdefault(name, record.revision) != record.revision
        return is_new and is_watching(self.state.nodes[name], decode(record, Heartbeat))

    def _survey(self):
        owners = {name: node.owner for name, node in self.fleet.scheduler.nodes.items()}
        ours = {name for name, owner in owners.items() if owner == "ours"}
        if SURVEYED not in self.state.memos or without_record(self.core.world, ours):
            self.step(Surveyed(ours))
            self.step(Tick())
        return {name for name, node in self.state.nodes.items() if is_suspect(node, owners.get(short(name), "free"))}

    def _work_on(self, name, inspect):
        fleet = self.fleet
        for _ in range(4):
            if not (task := next_task(self.core.world, name, inspect)):
                break
            inspect, fate = False, fleet.fate()
            before = fleet.owner(short(name))
            outcome = Failed(task, "refused", False) if fate == "refused" else self._call(task)
            fleet.promises.called(task, before)
            self._may_crash()
            if fate == "slow":
                self.in_flight[name] = outcome
                break
            self.step(Failed(task, "no answer", False) if fate == "unanswered" else outcome)
            self.step(Tick())
            self._may_crash()
            if not isinstance(outcome, Done) or fate != "done":
                break
        for key, step in self.state.nodes[name].under_way("run").items() if name in self.state.nodes else ():
            if step.id not in self._ran:
                self._ran.add(step.id)
                self.in_flight[name, key] = Ran(name, key, fleet.run_command(name, step))
                self._may_crash()


def _at_once(call):
    """The result of a coroutine that never waits."""
    try:
        call.send(None)
    except StopIteration as done:
        return done.value
    raise AssertionError("it waited")


def short(name):
    return name.partition(".")[0]
