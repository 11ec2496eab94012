"""A seeded history with remediation on: under Kubernetes, under Slurm, or with no scheduler."""

from functools import cache

from gpu_watchdog.config.engine import EngineSettings
from gpu_watchdog.engine.core import messages
from gpu_watchdog.engine.workers.node_requests import requests_of
from gpu_watchdog.model.records import Requests
from gpu_watchdog.model.snapshot import Owner
from simulation.cluster import Cluster
from simulation.engine import rules, short
from simulation.fleet import Fleet
from simulation.ladder_promises import LadderPromises
from simulation.mendable_machine import CYCLE, EVERYTHING, NOTHING, REBOOT, RESET, Defect, Job, MendableMachine

_RULES = """rules:
- name: lost%(edition)s
  event: device.lost
  severity: critical
  actions: [cordon, notify]
  remedy: reboot
  until: {for: %(for)ds}
- name: ecc
  event: ecc.errors
  actions: [cordon, notify]
  remedy: reset_gpu
  until: {event: [node.rebooted, device.reset], for: 20s, check: diag}
- {name: remap, event: repair.pending, actions: [cordon, notify], remedy: reset_gpu}
- {name: xid, event: xid.logged, actions: [drain, notify], remedy: reboot, until: {event: node.rebooted}}
- name: hot
  event: temperature.crossed
  when: level == "critical"
  for: %(for)ds
  actions: [cordon, notify]
  remedy: none
- {name: check%(edition)s, event: check.failed, actions: [cordon, notify]}
"""
_NOTHING = Requests()
_NEED_A_SCHEDULER = ("cordon", "uncordon", "power_save", "recreate", "rename")
_MORE_MISHAPS = {"reboot": 3, "cure": 3, "uncordon": 4, "remediate": 3, "silence": 2, "forget": 1}
_MORE_MISHAPS |= {"reconfigure": 1, "break_cuda": 1, "crash_midway": 6, "lose_lease": 2, "hold": 2}
_ALLOWED = [EVERYTHING] * 8 + [(), ("reset_gpu",), ("reboot",), ("reset_gpu", "run *")]


@cache
def _settings(kind, share, dry_run, at_once, max_per_day):
    limits = {"at_once": at_once, "max_per_day": max_per_day, "drain_timeout": "5m", "reboot_timeout": "4m"}
    return EngineSettings.model_validate(
        {
            "max_cordoned": f"{share}%",
            "dry_run": dry_run,
            "scheduler": kind and {"kind": kind, "node_names": {"short": True}},
            "commands": {"cycle": {"argv": ["true"]}},
            "receivers": {"pager": {"kind": "pagerduty", "routing_key": "k" * 32, "min_severity": "info"}},
            "remediation": {"steps": ["reset_gpu", "reboot", {"run": "cycle"}], **limits},
        }
    )


def owner_of(pid):
    return Owner(pid=pid, pod_uid=str(pid), slurm_job=str(pid))


class MendingFleet(Fleet):
    def _parts(self, seed):
        self.kind = ("kubernetes", "slurm", "kubernetes", "slurm", None)[seed // 2 % 5]
        self.at_once, self.max_per_day = self.chance.choice((1, 1, 2)), self.chance.choice((2, 4, 6))
        # On a small fleet, mishaps meet each stage of a rung more often.
        self.size, self._has_jobs = self.chance.choice((1, 2, 4)), True
        self.requests = {}
        """As on the bus, where they stay while no engine runs."""
        mishaps = Fleet.mishaps | _MORE_MISHAPS | {"fault": 3 * self.size + 2}
        self.mishaps = {kind: each for kind, each in mishaps.items() if self.kind or kind not in _NEED_A_SCHEDULER}
        return Cluster(self, like_kubernetes=self.kind == "kubernetes"), LadderPromises(self)

    def _machine(self, name, diskless=False):
        machine = MendableMachine(name, self, diskless, self.chance.choice(_ALLOWED))
        machine.cuda = self.chance.choice(["works"] * 5 + ["absent"])
        return machine

    def machine_of(self, name):
        """The one that the scheduler's jobs and the operator's command reach."""
        return next((each for each in self.machines if short(each.name) == short(name)), None)

    def settings(self, dry_run):
        return _settings(self.kind, self.share, dry_run, self.at_once, self.max_per_day)

    def rules(self, edition):
        return rules(edition, _RULES)

    def run(self):
        if self.size < 4:
            self._after((1, 2, 4), lambda: self.fault(self.machines[0]))
        super().run()

    def _victim(self):
        """Mostly a node that is on a rung."""
        busy = [each for each in self.machines if self.promises.is_on_a_rung(each.name)]
        return self.chance.choice(busy) if busy and self.chance.random() < 0.6 else super()._victim()

    def publish(self):
        engine = self.engine
        self.requests = {name: requests_of(node) for name, node in engine.state.nodes.items()}
        for name, requests in self.requests.items():
            self.promises.published(name, requests)
        if engine.core.world.queues["pager"]:
            planned = messages.plan(engine.core.world, "pager")
            outcomes = [each for message in planned.messages for each in message.outcomes()]
            self.promises.paged([each for message in planned.messages for each in message.batch])
            for outcome in (*outcomes, *planned.folded.outcomes(folded=True), *planned.left_out.outcomes(refused=True)):
                engine.step(outcome)

    def _turn_of(self, machine):
        self._schedule_jobs(machine)
        machine.poll(self.now)
        machine.finish_task(self.now)
        if machine.reachable:
            requests = self.requests.get(machine.name, _NOTHING)
            if restate := self.engine.resyncs.get(machine.name):
                requests = requests.model_copy(update={"restate": restate})
            machine.answer(self.now, requests)
            self._flush(machine)

    def _schedule_jobs(self, machine):
        if machine.is_off or machine not in self.machines or not self._has_jobs:
            return
        gpu, dice = self.chance.randrange(2), self.chance.random()
        if gpu in machine.jobs:
            if dice < (0.01 if self.kind else 0.2):
                machine.set_job(gpu, None)
        elif dice < (0.5 if self.kind else 0.1) and self.owner(short(machine.name)) in ("free", "lifted"):
            owner = owner_of(next(self._ids))
            if not machine.has("lost", gpu):
                machine.set_job(gpu, Job(owner, self.now, self.chance.choice((0, 0, 0, 1, 1, 3, 3, 1000))))

    # What the steps do.

    def luck(self, *odds):
        """One of these. The first is the usual one."""
        return self.chance.choice(odds)

    def reset_works(self, machine):
        node = self.scheduler.nodes.get(short(machine.name))
        has_clients = self.kind == "kubernetes" and node and not node.clients_stopped
        return not has_clients and self.luck(*[True] * 7, False)

    def _go_down(self, machine, clean, strength):
        self._stop(machine, clean)
        machine.reboot(self.now, clean=False, strength=strength)
        machine.is_off, boot = True, machine.boot

        def come_up():
            self.scheduler.rebooting.discard(short(machine.name))
            if not machine.running and machine.boot == boot and machine in self.machines + self.twins:
                machine.start(self.now)

        if self.luck(*[True] * 6, False):
            self._after((self.luck(3, 1, 9),), come_up)
        else:
            self.promises.reached.add("a node does not come back")
            self._after((24,), lambda: self.scheduler.rebooting.discard(short(machine.name)))

    def reboot_on_request(self, machine, request):
        works, boot = self.luck(*[True] * 9, False), machine.boot
        self.promises.carried_out(machine, request, "reboot", [], works)

        def shut_down():
            if machine.boot == boot and machine in self.machines + self.twins:
                self._go_down(machine, self.luck(True, True, False), REBOOT)
            else:
                self.scheduler.rebooting.discard(short(machine.name))

        if works:
            self._after((self.luck(2, 1),), shut_down)
        return works

    def reboot_through_slurm(self, name):
        self.promises.sent(name, request := self.new_id(), "reboot")
        if not (machine := self.machine_of(name)) or machine.is_off:
            return True
        if works := self.reboot_on_request(machine, request):
            self.scheduler.rebooting.add(name)
        return works

    def run_command(self, name, step):
        self.promises.sent(name, step.id, "run cycle")
        effect, machine = self.luck(*["cycle"] * 6, "replace", "nothing", "error"), self.machine_of(name)
        self.tell("    run", name, effect)
        if machine:
            self.promises.carried_out(machine, step.id, "run cycle", [], effect != "error")
            if effect == "cycle":
                self._go_down(machine, False, CYCLE)
            elif effect == "replace":
                self.replace(machine)
        return "status 1" if effect == "error" else None

    # The quiet times.

    def _calm_down(self):
        super()._calm_down()
        self._let_ladders_end()
        self.promises.ladders_have_ended()
        self.tell("a person switches machines on")
        while off := [each for each in self.machines + self.twins if not each.running]:
            for machine in off:
                machine.start(self.now)
            self.wait(20)
            self._let_ladders_end()
        self.promises.ladders_have_ended()

    def _let_ladders_end(self):
        """Far longer than any deadline, but only until the fleet has been at rest for a while."""
        at_rest = 0
        for _ in range(1500):
            at_rest = at_rest + 1 if self.promises.is_at_rest() else 0
            if at_rest > 20:
                return
            self.wait(1)

    def _repair(self):
        for machine in self.machines:
            machine.defects, machine.jobs = {}, {}
        self._has_jobs = False
        super()._repair()
        if self.promises.wait_for_a_person() or not self.promises.is_at_rest():
            self._let_ladders_end()
            self._release_the_rest()
            self.wait(10)

    def _release_the_rest(self):
        """Twice, since the end of a hold keeps the faults that came during it."""
        super()._release_the_rest()
        self.wait(1)
        super()._release_the_rest()

    # The mishaps.

    def fault(self, machine):
        kind = self.chance.choice(("ecc", "ecc", "ecc", "remap", "remap", "lost", "lost", "xid", "xid", "hot", "check"))
        gpu, needs = self.chance.randrange(2), self.chance.choice((RESET, RESET, REBOOT, CYCLE, NOTHING))
        machine.fail(kind, gpu)
        if kind not in ("hot", "check") and machine.has(kind, gpu):
            machine.defects.setdefault((kind, gpu), Defect(needs, self.chance.choice((0, 0, 30, 80, None))))

    def remediate(self, machine):
        step, gpus = self.chance.choice((None, None, "reset_gpu", "reboot", "run cycle")), []
        if step == "reset_gpu" and (gpu := machine._reading(self.chance.randrange(2)).gpu).uuid:
            gpus = [gpu]
        self._command("remediation.requested", machine.name, step=step, gpus=gpus)

    def silence(self, machine):
        expires = self.now + self.chance.choice((30, 120, 450))
        self._command("silence.added", machine.name, silence=self.new_id(), expires=expires)

    def forget(self, machine):
        self._command("forget.requested", machine.name)

    def reconfigure(self, machine):
        self.restart_agent(machine)
        machine.allowed = self.chance.choice(_ALLOWED[7:])

    def break_cuda(self, machine):
        machine.cuda = "broken"
        self._after((9, 60), lambda: setattr(machine, "cuda", "works"))

    def crash_midway(self, _):
        self.engine.crash_at = self.engine.points + self.chance.randint(1, 12)

    def lose_lease(self, _):
        """The same process leads again later, and still has the outcomes that it could not store."""
        engine, outcomes = self.engine, self.engine.in_flight

        def come_back():
            engine.start()
            engine.in_flight |= outcomes if engine.stored else {}

        if engine.core:
            engine.core = None
            self._after((1, 2, 9), come_back)

    def wipe(self, _):
        super().wipe(None)
        self.requests = {}
