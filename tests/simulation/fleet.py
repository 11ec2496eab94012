"""One seeded history: a quarter of an hour of mishaps, a quiet time with the faults still there, and one after repairs.

To run many:  PYTHONPATH=tests python -m simulation.fleet FIRST LAST
"""

import itertools
import random
import sys
from copy import deepcopy

from gpu_watchdog.bus.port import Record
from gpu_watchdog.model.events.base import Event
from gpu_watchdog.model.events.catalog import CATALOG
from gpu_watchdog.model.subjects import escape
from simulation.engine import Engine, rules, settings, short
from simulation.machine import BEAT, Machine
from simulation.promises import Promises
from simulation.scheduler import Scheduler

_MISHAPS = {
    "fault": 20,
    "cure": 8,
    "reboot": 8,
    "power_save": 4,
    "reload_driver": 3,
    "swap_card": 2,
    "restart_agent": 4,
    "lose_state": 2,
    "pause": 2,
    "cut_off": 3,
    "wrong_clock": 2,
    "rename": 2,
    "twin": 2,
    "replace": 3,
    "recreate": 1,
    "join": 1,
    "leave": 2,
    "cordon": 2,
    "uncordon": 8,
    "release": 2,
    "hold": 1,
    "reload_rules": 2,
    "lose_messages": 4,
    "engine_crash": 3,
    "engine_away": 2,
    "wipe": 1,
    "dry_run": 1,
}


class Fleet:
    size, mishaps = 4, _MISHAPS

    def __init__(self, seed, tell=lambda *words: None):
        self.chance, self.tell, self.now = random.Random(seed), tell, 1_800_000_000.0
        self._ids, self._revisions, self._ticks = itertools.count(), itertools.count(1), 0
        self.share, self.calm = self.chance.choice((25, 50, 100)), False
        self.scheduler, self.promises = self._parts(seed)
        self.machines, self.twins, self.log, self.heartbeats = [], [], [], {}
        self._later, self._lossy_until = [], 0
        self.engine = Engine(self)
        self.engine.start()
        for _ in range(self.size):
            self.join()

    def _parts(self, seed):
        return Scheduler(self.new_id, like_kubernetes=seed % 3 != 0), Promises(self)

    def _machine(self, name, diskless=False):
        return Machine(name, self.new_id, diskless)

    def settings(self, dry_run):
        return settings(self.share, dry_run)

    def rules(self, edition):
        return rules(edition)

    def publish(self):
        """The engine has stored its state. Here agents read their requests straight from that."""

    def run_command(self, name, step):
        """Returns its error."""
        error = None if self.fate() == "done" else "status 1"
        self.promises.ran(name, step, error)
        return error

    def new_id(self):
        return f"id{next(self._ids)}"

    def owner(self, name):
        return self.scheduler.nodes[name].owner if name in self.scheduler.nodes else None

    def fate(self):
        return "done" if self.calm else self.chance.choice(["done"] * 9 + ["slow", "refused", "unanswered"])

    def run(self):
        # Autoscaled nodes that come and go, and must not widen the budget.
        passing = [self.join() for _ in range(self.chance.choice((0, 0, 6)))]
        self.wait(2)
        for machine in passing:
            self._power_off(machine, clean=True)
            self.scheduler.nodes.pop(machine.name if self.chance.random() < 0.5 else None, None)
        # Some seeds have only a few kinds of mishap, so that those meet often.
        kinds = {kind: each for kind, each in self.mishaps.items() if kind == "fault" or self.chance.random() < 0.6}
        for _ in range(30):
            for kind in self.chance.choices(list(kinds), list(kinds.values()), k=self.chance.choice((0, 1, 1, 2))):
                machine = self._victim()
                self.tell(kind, machine.name, "(twin)" * (machine in self.twins))
                getattr(self, kind)(machine)
            self.wait(self.chance.choice((1, 1, 1, 1, 8)))
        self._calm_down()
        self.promises.faults_are_accounted_for()
        self._repair()
        self.promises.nothing_is_left()

    def _victim(self):
        return self.chance.choice(self.machines + self.twins)

    def wait(self, ticks):
        for _ in range(ticks):
            self.now, self._ticks = self.now + BEAT, self._ticks + 1
            due, self._later = (
                [each for each in self._later if each[0] <= self._ticks],
                [each for each in self._later if each[0] > self._ticks],
            )
            for _, work in due:
                work()
            for machine in self.chance.sample(everyone := self.machines + self.twins, len(everyone)):
                self._turn_of(machine)
            self.promises.time_passed()
            if self.engine.core:
                for event, time, faults in self.log:
                    self.tell("  read", event.node, event.type, event.slot or "", event.sender, event.agentseq)
                    self.promises.reading(event)
                    self.engine.step(event, time)
                    self.promises.read(event, faults)
                self.log = []
                self.engine.round(reconcile=self._ticks % 3 == 0)

    def _turn_of(self, machine):
        machine.poll(self.now)
        if machine.reachable:
            self._flush(machine)
            if self.engine.core and machine.answer(self.now, self.engine.requests(machine.name)):
                self.promises.checked(machine)
            self._flush(machine)

    def _flush(self, machine):
        for event, faults in machine.outbox:
            if self._ticks > self._lossy_until or self.chance.random() < 0.5:
                self.log.append((event, self.now, faults))
        machine.outbox = []
        self.heartbeats[escape(machine.name)] = Record(machine.heartbeat(), next(self._revisions), self.now)
        self.promises.heard(machine)

    def _after(self, ticks, work):
        self._later.append((self._ticks + self.chance.choice(ticks), work))

    def _command(self, kind, name, **fields):
        command = CATALOG[kind](node=name, by="operator", **fields)
        self.log.append((Event.of(command, self.now, self.new_id()), self.now, []))

    def _stop(self, machine, clean):
        was_reachable = machine.reachable
        machine.stop(self.now, clean)
        self.promises.stopped(machine)
        if was_reachable and clean:
            self._flush(machine)

    def _start_soon(self, machine):
        def start():
            if not machine.running and machine in self.machines + self.twins:
                machine.paused = False
                machine.start(self.now)

        self._after((1, 1, 3, 9), start)

    def _power_off(self, machine, clean):
        self._stop(machine, clean)
        (self.twins if machine in self.twins else self.machines).remove(machine)

    def _calm_down(self):
        self.tell("calm")
        self.wait(10)
        self.calm, self._lossy_until = True, 0
        if self.engine.dry_run:
            self.dry_run(None)
        for machine in self.machines + self.twins:
            machine.cut_off = False
            if machine.paused:
                self.pause(machine)
        self.wait(45)

    def _repair(self):
        self.tell("repair")
        for twin in list(self.twins):
            self._power_off(twin, clean=self.chance.random() < 0.5)
        for machine in self.machines:
            if machine.faults:
                machine.cure("lost", "hot", "check", "remap")
                self.reboot(machine)
        self._release_the_rest()
        self.wait(85)

    def _release_the_rest(self):
        for name in self.promises.wait_for_a_person():
            self._command("release.requested", name)

    # The mishaps.

    def fault(self, machine):
        machine.fail(self.chance.choice(("lost", "lost", "ecc", "xid", "hot", "check")), self.chance.randrange(2))

    def cure(self, machine):
        machine.cure(self.chance.choice(("lost", "hot", "check")))

    def reboot(self, machine):
        self._stop(machine, clean=self.chance.random() < 0.7)
        machine.reboot(self.now, clean=False)
        self._start_soon(machine)
        if not self.calm and self.chance.random() < 0.4:
            # As `scontrol reboot` does, before or after the agent is back.
            self._after((1, 3, 9), lambda: self.uncordon(machine))

    def power_save(self, machine):
        if machine.running and (node := self.scheduler.power_down(short(machine.name))):
            self._stop(machine, clean=True)
            machine.reboot(self.now, clean=False)
            self._after((1, 3, 9), lambda: setattr(node, "presence", "up"))
            self._start_soon(machine)

    def reload_driver(self, machine):
        machine.reload_driver()

    def swap_card(self, machine):
        self.reboot(machine)
        machine.swap_card(self.chance.randrange(2))
        if machine.cards_at_start.isdisjoint(machine.cards):
            self.promises.seems_replaced(machine)

    def restart_agent(self, machine):
        self._stop(machine, clean=self.chance.random() < 0.5)
        self._start_soon(machine)

    def lose_state(self, machine):
        self.restart_agent(machine)
        machine.lose_state()

    def pause(self, machine):
        if machine.running:
            machine.pause(self.now)

    def cut_off(self, machine):
        machine.cut_off = True
        self._after((2, 9), lambda: setattr(machine, "cut_off", False))

    def wrong_clock(self, machine):
        machine.skew = self.chance.choice((-30, -86_400, 30, 3600))

    def rename(self, machine):
        # Events that wait keep the old name, which an agent may no longer publish under.
        if not machine.outbox and not machine.cut_off:
            self.restart_agent(machine)
            machine.name = short(machine.name) if "." in machine.name else f"{machine.name}.example.org"

    def twin(self, machine):
        if not self.twins:
            self.twins.append(twin := self._machine(machine.name))
            if self.chance.random() < 0.5 and machine.state:
                twin.state = deepcopy(machine.state)
            twin.start(self.now)
            if not machine.reachable:
                self.promises.seems_replaced(machine)

    def replace(self, machine):
        if machine in self.machines:
            self._power_off(machine, clean=self.chance.random() < 0.5)
            self.machines.append(new := self._machine(machine.name))
            if self.chance.random() < 0.7:
                self.recreate(machine)
            self._start_soon(new)

    def recreate(self, machine):
        name = short(machine.name)
        self.promises.deleted(name)
        self.scheduler.nodes.pop(name, None)
        self._after((1, 2, 9), lambda: name in self.scheduler.nodes or self.scheduler.create(name))

    def join(self, _=None):
        self.machines.append(machine := self._machine(f"n{next(self._ids)}", self.chance.random() < 0.2))
        self.scheduler.create(machine.name)
        machine.start(self.now)
        return machine

    def leave(self, machine):
        if len(self.machines) > 2 and machine in self.machines and not self.twins:
            self._power_off(machine, clean=self.chance.random() < 0.7)
            self._after((1, 9, 10), lambda: self.scheduler.nodes.pop(short(machine.name), None))

    def cordon(self, machine):
        self.scheduler.take_out(short(machine.name))

    def uncordon(self, machine):
        self.scheduler.uncordon(short(machine.name))

    def release(self, machine):
        self._command("release.requested", machine.name)

    def hold(self, machine):
        self._command("hold.requested", machine.name)

    def reload_rules(self, _):
        self.engine.edition = self.chance.randrange(3)
        if self.engine.core:
            self.engine.core.use_rules(self.rules(self.engine.edition))

    def lose_messages(self, _):
        self._lossy_until = self._ticks + self.chance.choice((1, 4))

    def engine_crash(self, _):
        if self.engine.core:
            self.engine.start()

    def engine_away(self, _, expires=None):
        def come_back():
            if self.chance.random() < 0.5 if expires is None else expires:
                self.log = []
            self.engine.start()

        if self.engine.core:
            self.engine.core = None
            self._after((2, 9), come_back)

    def wipe(self, _):
        self.engine_away(None, expires=True)
        self.engine.stored, self.heartbeats, self.log = {}, {}, []
        self.promises.wiped()

    def dry_run(self, _):
        self.engine.dry_run = not self.engine.dry_run
        self.engine_crash(None)


if __name__ == "__main__":
    from simulation.seeds import main

    sys.exit(main(*map(int, sys.argv[1:])))
