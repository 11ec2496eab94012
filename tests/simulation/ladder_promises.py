"""Holds the ladder against what is really so on the machines and in the scheduler."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from gpu_watchdog.engine.core.inputs import Done
from gpu_watchdog.model.events.catalog import typed
from gpu_watchdog.model.remedies import allows
from simulation.engine import short
from simulation.machine import BEAT
from simulation.promises import Promises, require

_OF_A_RUNG = ("evict", "stop_clients", "scheduler_reboot")
# From the agent's word that the GPUs are idle until the step is sent. A node in service may get a job meanwhile.
_JOB_UNSEEN_FOR = 30


@dataclass
class Outage:
    """One node's time with open incidents, since the latest `remediate`."""

    by_hand: bool = False
    done: set = field(default_factory=set)
    exhausted: bool = False


class LadderPromises(Promises):
    def __init__(self, fleet):
        super().__init__(fleet)
        self.reached, self.carried = set(), []
        self._pages, self._last_ours, self._resetting, self._allowed, self._sent = {}, {}, {}, {}, {}
        self._forget_all()

    def _forget_all(self):
        self._outages, self._incidents, self._steps = defaultdict(Outage), defaultdict(set), Counter()
        self._holds, self._silences, self._not_ours, self._on_a_rung, self._untested = set(), {}, set(), set(), {}

    def wiped(self):
        super().wiped()
        self._forget_all()

    def is_on_a_rung(self, name):
        return short(name) in self._on_a_rung

    def _hand_over(self, name):
        """It is a person's doing if the node is now returned with no test."""
        for machine in self._machines(name):
            self.repaired(machine)

    def repaired(self, machine):
        self._untested.pop(machine, None)

    def reading(self, event):
        super().reading(event)
        name = short(event.node)
        if event.type == "hold.requested":
            self._holds.add(name)
        elif event.type in ("release.requested", "forget.requested"):
            self._holds.discard(name)
            self._hand_over(name)
        elif event.type == "silence.added":
            self._silences[name] = max(self._silences.get(name, 0), typed(event).expires.timestamp())
        elif event.type == "remediation.requested" and name not in self._holds | self._on_a_rung:
            self._outages[name] = Outage(by_hand=True)
        for machine in self._machines(name):
            self._allowed[name] = machine.allowed_at.get(event.id, self._allowed.get(name))

    def given(self, given):
        if isinstance(given, Done) and given.owner:
            (self._not_ours.discard if given.owner == "ours" else self._not_ours.add)(short(given.task.node))

    def time_passed(self):
        super().time_passed()
        self.reached |= {
            f"{each.stage}, with {self._fleet.kind or 'no scheduler'}" for each in self._ladders().values()
        }
        for name, node in self._fleet.scheduler.nodes.items():
            if node.owner == "ours":
                self._last_ours[name] = self._fleet.now
            elif self._fleet.kind:
                self._hand_over(name)

    def decided(self, event):
        super().decided(event)
        name, data = short(event.node), event.data
        if event.type == "incident.opened" and data["rule"] != "operator hold":
            self._incidents[name].add(data["incident"])
        elif event.type == "incident.resolved":
            self._incidents[name].discard(data["incident"])
            if not self._incidents[name]:
                self._outages.pop(name, None)
        elif event.type == "node.retired":
            # A silence is for a name, and follows no rename once the node's record is gone.
            self._silences.pop(name, None)
        elif event.type == "node.replaced":
            self._outages.pop(name, None)
            self._hand_over(name)
        elif event.type == "node.released" and not (self._fleet.kind or self._fleet.engine.dry_run):
            self._returned(name)
        elif event.type.startswith("remediation."):
            self._climbed(name, event.type.partition(".")[2], data)

    def _climbed(self, name, verb, data):
        self._fleet.tell("     ", *(data.get(key) or "" for key in ("step", "error", "detail")))
        verb = "called off" if data.get("called_off") else "shown in a dry run" if data.get("dry_run") else verb
        self.reached.add(verb if verb in ("exhausted", "stopped", "shown in a dry run") else f"{verb}: {data['step']}")
        if verb == "started":
            self._on_a_rung.add(name)
            self._resetting[name] = None
            require(len(self._on_a_rung) <= self._fleet.at_once, "too many nodes at once", self._on_a_rung)
        else:
            self._on_a_rung.discard(name)
        if verb == "completed":
            self._outages[name].by_hand = False
            # Otherwise another machine has its place.
            if "self-test" in data["detail"] or not data["detail"]:
                self._returned(name, "was called mended")
        elif verb == "failed" and data["error"].startswith(("the fault is still there", "it was not verified")):
            # As with no remediation, the rule's own evidence then returns it.
            self._hand_over(name)
        elif verb == "exhausted":
            require(not self._outages[name].exhausted, "a ladder was exhausted twice", name)
            self._outages[name].exhausted, self._outages[name].by_hand = True, False

    def _require_ours(self, name, what):
        """As far as the engine can know: by the commands that it has read, and the scheduler's answers."""
        fleet = self._fleet
        require(not fleet.engine.dry_run, "a dry run started something", what, name)
        require(name not in self._holds, "a step on a held node", what, name)
        require(self._silences.get(name, 0) <= fleet.now, "a step on a silenced node", what, name)
        require(name not in self._not_ours, "a step on a node in service", what, name)
        require(name in self._on_a_rung, "a step outside a rung", what, name)

    def published(self, name, requests):
        for request, task in requests.tasks.items():
            if task.kind == "idle" and (machine := self._fleet.machine_of(name)):
                self._resetting[short(name)] = (task.gpus and machine.gpus_of(task.gpus)) or None
            elif task.kind in ("reset_gpu", "reboot"):
                self._require_ours(short(name), task.kind)
                if request not in self._sent:
                    self.sent(name, request, task.kind, task.gpus)

    def sent(self, name, request, step, uuids=()):
        """What changed in the last round may be unknown to the engine: the answer to a call can take one."""
        fleet, name = self._fleet, short(name)
        fleet.tell("    send", step, name)
        self._require_ours(name, step)
        self._sent[request] = self._outages[name]
        lately, machine = fleet.now - BEAT, fleet.machine_of(name)
        require(not fleet.kind or self._last_ours.get(name, 0) >= lately, "a step on a node in service", step, name)
        if machine and not self._had_twin(name):
            require(allows(self._allowed[name] or (), step), "a step that the node does not allow", step, name)
            jobs = [job for gpu, job in machine.jobs.items() if gpu in machine.gpus_of(uuids)]
            require(
                all(job.began >= fleet.now - _JOB_UNSEEN_FOR for job in jobs), "a step on a GPU with a job", step, name
            )
        require(self._outages[name].by_hand or self._steps[name] < fleet.max_per_day, "too many steps in a day", name)

    def carried_out(self, machine, request, step, gpus, works):
        self._fleet.tell("    carried out", step, machine.name, gpus, "" if works else "and it fails")
        done, steps = self._sent[request].done, {(step, machine.cards[gpu]) for gpu in gpus} or {(step, machine)}
        require(done.isdisjoint(steps), "a step was carried out twice", step, machine.name)
        done |= steps
        self.carried.append(step)
        self._steps[short(machine.name)] += 1
        if works and self.is_on_a_rung(machine.name):
            self._untested[machine] = set(gpus or range(2))

    def tested(self, machine, gpus, status):
        if status in ("passed", "skipped") and self._untested.get(machine, set()) <= set(gpus):
            self._untested.pop(machine, None)

    def _returned(self, name, what="was returned"):
        untested = [each for each in self._machines(name) if each in self._untested]
        require(not untested or self._had_twin(name), f"a node {what} before it was verified", name)

    def called(self, task, before):
        super().called(task, before)
        name, owner = short(task.node), self._fleet.owner(short(task.node))
        if owner == "ours":
            self._last_ours[name] = self._fleet.now
        if task.kind in _OF_A_RUNG:
            self._require_ours(name, task.kind)
        elif (task.kind, before, owner) == ("release", "ours", "free"):
            self._returned(name)

    def evicted(self, name, gpu):
        self._fleet.tell("    evict", name, gpu)
        self.reached.add("a job is evicted")
        gpus = self._resetting.get(name) if self._fleet.engine.task.kind == "evict" else None
        require(gpus is None or gpu in gpus, "a reset drained a job of another GPU", name, gpu)

    def paged(self, batch):
        for notification in batch:
            self._fleet.tell("    page", notification.status, *notification.nodes, notification.message)
            nodes = {short(each) for each in notification.nodes}
            self._pages[notification.subject] = set() if notification.status == "resolved" else nodes

    def _ladders(self):
        return {name: node.ladder for name, node in self._fleet.engine.state.nodes.items() if node.ladder}

    def is_at_rest(self):
        """Each ladder is left to a person, or has waited for so long that one is paged."""
        defects = [each for machine in self._fleet.machines if machine.running for each in machine.defects.values()]
        ladders = (each for each in self._ladders().values() if each.stage != "exhausted")
        return not any(each.returns_at for each in defects) and all(e.overdue and not e.is_busy for e in ladders)

    def ladders_have_ended(self):
        fleet = self._fleet
        require(self.is_at_rest() and not self._on_a_rung, "a ladder never ends", self._ladders(), self._on_a_rung)
        self._nothing_is_set_aside()
        ladders = {short(name): ladder for name, ladder in self._ladders().items()}
        for name, ladder in ladders.items():
            require(ladder.stage == "exhausted" or self._has_to_wait(name), "a ladder never ends", name, ladder)
        paged = set().union(*self._pages.values())
        for machine in fleet.machines:
            lasting = [each for each in machine.faults if each.seen and not each.excused]
            if lasting or short(machine.name) in ladders:
                require(short(machine.name) in paged, "a lasting fault pages nobody", machine.name, lasting)

    def _has_to_wait(self, name):
        is_ours = self._fleet.owner(name) == "ours" or not self._fleet.kind
        is_heard = any(each.reachable for each in self._machines(name))
        return not (is_ours and is_heard) or name in self._held or self._had_twin(name)

    def _nothing_is_set_aside(self):
        stopped = [name for name, node in self._fleet.scheduler.nodes.items() if node.clients_stopped]
        require(not stopped, "something is left set aside", stopped)

    def wait_for_a_person(self):
        exhausted = {short(name) for name, ladder in self._ladders().items() if ladder.stage == "exhausted"}
        return sorted({*super().wait_for_a_person(), *exhausted})

    def nothing_is_left(self):
        super().nothing_is_left()
        self._nothing_is_set_aside()
        left = [name for name in self._ladders() if self._machines(name)]
        require(not left, "a ladder never ends", left)
