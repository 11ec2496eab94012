"""A machine with jobs and faults that remedies may cure, and an agent that takes tasks as in agent/tasks/."""

from dataclasses import dataclass
from functools import cache
from types import SimpleNamespace

from gpu_watchdog.agent.requests import Responder
from gpu_watchdog.agent.store import AgentState, Begun
from gpu_watchdog.agent.tasks.idle import LONGEST_WAIT
from gpu_watchdog.config.agent import AgentSettings
from gpu_watchdog.model.events.checks import CheckCompleted
from gpu_watchdog.model.events.lifecycle import AgentRestated
from gpu_watchdog.model.events.remedies import TaskCompleted
from gpu_watchdog.model.records import Task
from gpu_watchdog.model.snapshot import Owner
from gpu_watchdog.signals.resets import note_reset
from simulation.machine import Machine

RESET, REBOOT, CYCLE, NOTHING = range(4)
"""What it takes to cure a fault."""
EVERYTHING = ("reset_gpu", "reboot", "run *")
_TASKS = dict.fromkeys(("check", "idle", "reset_gpu", "reboot", "selftest"))


@dataclass
class Job:
    owner: Owner
    began: float
    stays: int
    """For so many requests to leave."""


@dataclass
class Defect:
    """What is behind a fault. After too small a remedy it shows again, or only a self-test finds it."""

    needs: int
    returns_after: float | None
    returns_at: float | None = None


@cache
def _settings(name, allowed):
    remedies = {"reset_gpu": {}, "reboot": {"argv": ["true"]}}
    remedies = {step: remedies[step] for step in allowed if step in remedies}
    remedies["run"] = [] if "run *" not in allowed else None if "reboot" in allowed else ["cycle"]
    remedies = {key: value for key, value in remedies.items() if value is not None}
    return AgentSettings(node=name, checks={"nic": {"argv": ["true"]}}, remedies=remedies)


class MendableMachine(Machine):
    def __init__(self, name, fleet, diskless, allowed):
        super().__init__(name, fleet.new_id, diskless)
        self._fleet, self.allowed, self.allowed_at = fleet, allowed, {}
        """`allowed_at` has what the agent allowed as it made each event."""
        self.jobs, self.defects, self.cuda, self.is_off = {}, {}, "works", False
        self.agent, self._told = AgentState(), (None, 0)
        self._task = None
        """The request that is being carried out, its task, and for a reset whether it works."""

    def settings(self):
        return _settings(self.name, self.allowed)

    def gpus_of(self, uuids):
        return [gpu for gpu, card in enumerate(self.cards) if not uuids or f"GPU-{card}" in uuids]

    def set_job(self, gpu, job):
        self.jobs = {each: its for each, its in (self.jobs | {gpu: job}).items() if its}
        self._polls_due = max(self._polls_due, 1)

    def fail(self, kind, gpu):
        is_new = not self.has(kind, gpu)
        super().fail(kind, gpu)
        if kind == "ecc" and is_new and self.has(kind, gpu):
            # If no poll saw the count at 0, it is the same error to anyone who looks.
            self.faults[-1].excused = any(each.excused and (each.kind, each.gpu) == (kind, gpu) for each in self.polled)
        elif kind == "lost":
            self.set_job(gpu, None)

    def reload_driver(self):
        self._treat(RESET, [gpu for gpu in range(2) if not self.has("lost", gpu)], self._fleet.now)
        super().reload_driver()

    def reboot(self, now, clean, strength=REBOOT):
        super().reboot(now, clean)
        self._treat(strength, range(2), now)
        self.jobs, self.agent.begun = {}, None

    def swap_card(self, gpu):
        super().swap_card(gpu)
        self.cure("remap", gpu=gpu)
        self._fleet.promises.repaired(self)
        self.defects = {key: each for key, each in self.defects.items() if key[1] != gpu}

    def _treat(self, strength, gpus, now):
        for gpu in gpus:
            self.errors[gpu] = 0
            self.cure("ecc", gpu=gpu)
        for (kind, gpu), defect in list(self.defects.items()):
            if gpu not in gpus or (strength == RESET and kind in ("lost", "xid")):
                continue
            if defect.needs <= strength:
                del self.defects[kind, gpu]
            elif defect.returns_after == 0 and kind in ("lost", "remap"):
                continue
            else:
                defect.returns_at = None if defect.returns_after is None else now + defect.returns_after
            self.cure(kind, gpu=gpu)

    def lose_state(self):
        super().lose_state()
        self.agent = AgentState()

    def start(self, now):
        self.is_off = False
        super().start(now)
        self.agent.node = self.state
        self._responder = Responder(self.name, None, SimpleNamespace(state=self.agent), None, _TASKS)
        if begun := self.agent.begun:
            self._task = begun.request, Task(kind=begun.kind, name=begun.kind), None

    def stop(self, now, clean):
        if clean and self._task and self._task[1].kind == "reset_gpu":
            self._end_reset()
        self._task = None
        super().stop(now, clean)

    def poll(self, now, once=False):
        for (kind, gpu), defect in self.defects.items():
            if defect.returns_at is not None and defect.returns_at <= now and not self.is_off:
                defect.returns_at = None
                self.fail(kind, gpu)
        # It lets go of the driver for a reset.
        if not (self._task and self._task[1].kind == "reset_gpu"):
            super().poll(now, once)

    def finish_task(self, now):
        """A reset and a self-test take a round, need no bus, and wait for the end of a pause."""
        if not self._task or (self.paused and self._task[1].kind != "reboot"):
            return
        (request, task, _), begun = self._task, self.agent.begun
        if task.kind == "reset_gpu":
            self._end_reset()
        self._task, self._polls_due = None, 4
        self.poll(now)
        if task.kind == "selftest":
            status = self._selftest(self.gpus_of(task.gpus))
            self._fleet.promises.tested(self, self.gpus_of(task.gpus), status)
            self._answer(now, request, task, status)
        else:
            self.agent.begun = None
            self._answer(now, request, task, "passed" if begun.passed else "failed", output=begun.output)

    def answer(self, now, requests):
        if requests.restate and self._responder._is_new(requests.restate):
            self.agent.answered.append(requests.restate)
            self._record(now, AgentRestated(node=self.name))
        for request, task in requests.all_tasks().items():
            if not self._task and self._responder._is_due(request, task):
                getattr(self, f"_{task.kind}_task")(now, request, task)

    def _check_task(self, now, request, task):
        if not self.paused:
            self.agent.answered.append(request)
            result = {"passed": not self.faults, "status": "critical" if self.faults else "ok"}
            self._record(now, CheckCompleted(node=self.name, name="diag", request=request, **result))

    def _selftest_task(self, now, request, task):
        self._task = request, task, None

    def _selftest(self, gpus):
        if self.cuda == "absent":
            return "skipped"
        idle = [gpu for gpu in gpus if gpu not in self.jobs and not self.has("lost", gpu)]
        if self.cuda == "broken" or not idle:
            return "unknown"
        hidden = [gpu for (_, gpu), defect in self.defects.items() if defect.returns_after is None]
        return "failed" if any(gpu in hidden or self.has("ecc", gpu) for gpu in idle) else "passed"

    def _obstacle(self, task):
        jobs = [f"pid {self.jobs[gpu].owner.pid}" for gpu in self.gpus_of(task.gpus) if gpu in self.jobs]
        return "a person has paused the agent" if self.paused else ", ".join(jobs)

    def _idle_task(self, now, request, task):
        obstacle, gpus = self._obstacle(task), self.gpus_of(task.gpus)
        if obstacle and self._told[0] == (task.name, gpus, obstacle) and now < self._told[1] + LONGEST_WAIT:
            return
        self._told = (task.name, gpus, obstacle), now
        owners = [job.owner for gpu, job in self.jobs.items() if gpu in gpus]
        elsewhere = [job.owner for gpu, job in self.jobs.items() if gpu not in gpus]
        status = "failed" if obstacle else "passed"
        self._answer(now, request, task, status, output=obstacle, owners=owners, elsewhere=elsewhere)

    def _begins(self, now, request, task):
        known = {slot.gpu.uuid for slot in self.state.slots.values()}
        if task.kind not in self.allowed or now + self.skew >= task.expires:
            refusal = "it is not allowed, or has expired"
        else:
            refusal = self._obstacle(task) if known.issuperset(task.gpus) else "there is no such GPU"
        if refusal:
            self._answer(now, request, task, "refused", output=refusal)
            return False
        self.agent.begun = Begun(request=request, kind=task.kind, gpus=task.gpus)
        self.agent.remedies.append(request)
        return True

    def _reset_gpu_task(self, now, request, task):
        if self._begins(now, request, task):
            gpus = self.gpus_of(task.gpus)
            works = self._fleet.reset_works(self) and gpus and not any(self.has("lost", gpu) for gpu in gpus)
            self._task = request, task, bool(works)
            self._fleet.promises.carried_out(self, request, "reset_gpu", gpus, works)
            if works:
                self._treat(RESET, gpus, now)

    def _end_reset(self):
        works, begun = self._task[2], self.agent.begun
        if works is not None:
            begun.passed, begun.output = works, "" if works else "nvidia-smi failed"
        for slot in self.state.slots.values():
            if works and slot.gpu.uuid in begun.gpus:
                note_reset(slot)

    def _reboot_task(self, now, request, task):
        if self._begins(now, request, task):
            self._task, begun = (request, task, None), self.agent.begun
            begun.passed = self._fleet.reboot_on_request(self, request)
            begun.output = "" if begun.passed else "status 1"

    def _answer(self, now, request, task, status, **fields):
        self.agent.answered.append(request)
        self._fleet.promises.reached.add(f"the agent's {task.kind}: {status}")
        self._record(now, TaskCompleted(node=self.name, task=task.kind, request=request, status=status, **fields))

    def _reading(self, gpu):
        reading = super()._reading(gpu)
        if not reading.lost:
            reading.gpu = reading.gpu.model_copy(update={"index": gpu})
            reading.owners = [self.jobs[gpu].owner] if gpu in self.jobs else []
            reading.repairs_pending = {"row_remap": self.has("remap", gpu)}
        return reading

    def _post(self, events):
        super()._post(events)
        self.allowed_at |= {event.id: self.allowed for event in events}
