"""A machine with two GPUs, and its agent: the real diff, with an outbox that is a list."""

from dataclasses import dataclass
from functools import cache

from gpu_watchdog.agent.diff import NodeDiff
from gpu_watchdog.agent.tasks.check import CheckResult, diff_check
from gpu_watchdog.config.agent import AgentSettings
from gpu_watchdog.model.events.base import sender_of
from gpu_watchdog.model.events.checks import CheckCompleted
from gpu_watchdog.model.events.lifecycle import AgentPaused, AgentRestated, AgentResumed, AgentStarted, AgentStopped
from gpu_watchdog.model.events.logged import XidLogged
from gpu_watchdog.model.records import Heartbeat
from gpu_watchdog.model.snapshot import GpuReading, Snapshot
from gpu_watchdog.signals.state import DiffState

BEAT = 10
EVENT_OF = {"lost": "device.lost", "ecc": "ecc.errors", "xid": "xid.logged", "hot": "temperature.crossed"}
EVENT_OF |= {"check": "check.failed", "remap": "repair.pending"}


@dataclass(eq=False)
class Fault:
    kind: str
    gpu: int
    logged: bool = False
    seen: bool = False
    """The engine has read of it."""
    excused: bool = False
    """A person has released the node, or the engine could not know that the machine was still there."""

    @property
    def slot(self):
        return None if self.kind == "check" else f"0000:0{self.gpu}:00.0"


@cache
def _settings(name):
    return AgentSettings(node=name, checks={"nic": {"argv": ["true"]}})


class Machine:
    def __init__(self, name, new_id, diskless=False):
        self.name, self._new_id, self.diskless = name, new_id, diskless
        self.cards = [new_id(), new_id()]
        self.boot, self.binding, self.errors, self.skew = new_id(), 1, [0, 0], 0
        self.faults, self.polled = [], []
        self.cards_at_start = set(self.cards)
        self.state = self.diff = None
        self.outbox, self.answered = [], set()
        self.paused = self.cut_off = False
        self._polls_due = self._check_in = 0

    @property
    def running(self):
        return self.diff is not None

    @property
    def reachable(self):
        return self.running and not self.cut_off

    def settings(self):
        return _settings(self.name)

    def has(self, kind, gpu=None):
        return any(fault.kind == kind and gpu in (None, fault.gpu) for fault in self.faults)

    def fail(self, kind, gpu):
        if not self.has(kind, None if kind == "check" else gpu) and not self.has("lost", gpu):
            # If no poll saw it gone, it is the same fault to anyone who looks.
            excused = any(each.excused and (each.kind, each.gpu) == (kind, gpu) for each in self.polled)
            self.faults.append(Fault(kind, gpu, excused=excused and kind not in ("ecc", "xid")))
            self.errors[gpu] += kind == "ecc"
            self._polls_due = 4

    def cure(self, *kinds, gpu=None):
        self.faults = [each for each in self.faults if each.kind not in kinds or gpu not in (None, each.gpu)]
        self._polls_due = 4

    def reload_driver(self):
        self.binding += 1
        for gpu in range(2):
            if not self.has("lost", gpu):
                self.errors[gpu] = 0
                self.cure("ecc", gpu=gpu)

    def reboot(self, now, clean):
        self.stop(now, clean)
        self.boot, self.errors, self.paused = self._new_id(), [0, 0], False
        self.cure("ecc", "xid")
        if self.diskless:
            self.lose_state()

    def swap_card(self, gpu):
        """Only while it is off."""
        self.cards[gpu] = self._new_id()
        self.cure("lost", "hot", gpu=gpu)

    def lose_state(self):
        self.state, self.diff, self.outbox, self.answered = None, None, [], set()
        for fault in self.faults:
            fault.logged = False

    def start(self, now):
        self.state = self.state or DiffState(agent_id=self._new_id())
        self.cards_at_start = {card for gpu, card in enumerate(self.cards) if not self.has("lost", gpu)}
        self.diff = NodeDiff(self.settings(), self.state)
        self._post(self.diff.boot(self.boot, now + self.skew))
        # The check is slower than the first poll.
        self._polls_due, self._check_in = 4, 2
        self.poll(now, once=True)
        self._record(now, AgentStarted(node=self.name))

    def stop(self, now, clean):
        if self.running and clean:
            self._record(now, AgentStopped(node=self.name))
        self.diff = None

    def pause(self, now):
        self.paused = not self.paused
        if self.paused:
            self.diff.stop_watching()
            self._record(now, AgentPaused(node=self.name, until=now + 3600))
        else:
            self._polls_due = 4
            self.poll(now, once=True)
            self._record(now, AgentResumed(node=self.name))

    def poll(self, now, once=False):
        if not self.running or self.paused:
            return
        self.polled = list(self.faults)
        if self._polls_due:
            snapshot = Snapshot(gpus=[self._reading(gpu) for gpu in range(2)])
            for _ in range(1 if once else self._polls_due):
                self._post(self.diff.poll(snapshot, now + self.skew))
                self._polls_due -= 1
            for fault in self.faults:
                if fault.kind == "xid" and not fault.logged:
                    fault.logged = True
                    self._record(now, XidLogged(node=self.name, gpu=snapshot.gpus[fault.gpu].gpu, code=79))
        self._check_in -= 1
        if self._check_in < 0:
            self.diff.checked.add("nic")
            result = CheckResult("critical" if self.has("check") else "ok", "")
            self._record(now, *diff_check(self.name, {}, "nic", result, self.state.conditions))

    def heartbeat(self):
        sender, sequence = sender_of(self.state.agent_id, self.state.boot_id), self.state.sequence
        watching = self.running and not self.paused
        return Heartbeat(interval=BEAT, watching=watching, sender=sender, agentseq=sequence).model_dump_json().encode()

    def answer(self, now, requests):
        """Returns whether a check ran."""
        if requests.restate and requests.restate not in self.answered:
            self.answered.add(requests.restate)
            self._record(now, AgentRestated(node=self.name))
        asked = [] if self.paused else [request for request in requests.checks if request not in self.answered]
        for request in asked:
            self.answered.add(request)
            self._record(now, CheckCompleted(node=self.name, name="diag", request=request, passed=not self.faults))
        return bool(asked)

    def _reading(self, gpu):
        about = {"uuid": f"GPU-{self.cards[gpu]}", "pci": f"0000:0{gpu}:00.0", "vendor": "nvidia", "sku": "H100"}
        if self.has("lost", gpu):
            return GpuReading.model_validate({"gpu": {"pci": about["pci"], "vendor": "nvidia"}, "lost": "fell_off_bus"})
        core = {"celsius": 95 if self.has("hot", gpu) else 40, "maximum": 87, "slowdown": 89}
        readings = {"temperatures": {"core": core}, "ecc": {"uncorrected": self.errors[gpu]}}
        return GpuReading.model_validate({"gpu": about, "driver_binding": self.binding, **readings})

    def _record(self, now, *changes):
        self._post(self.diff.record(changes, now + self.skew))

    def _post(self, events):
        """Each goes with the faults that it tells of."""
        for event in events:
            # That of a reboot lists what was open before it.
            listed = (event.type != "node.rebooted" and event.data.get("conditions")) or ()
            told = [(each["type"], each["data"].get("gpu", {}).get("pci")) for each in listed]
            told.append((event.type, event.slot))
            self.outbox.append((event, [each for each in self.faults if (EVENT_OF[each.kind], each.slot) in told]))
