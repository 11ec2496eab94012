"""What the engine remembers. These models are a stored format: see store/migrations.py before you change one."""

from typing import Any, Literal, TypeVar

from pydantic import BaseModel, Field

from gpu_watchdog.model.actions import DrainScope, Notification
from gpu_watchdog.model.base import Model
from gpu_watchdog.model.events.base import Event, Need, Severity
from gpu_watchdog.model.events.catalog import cleared_by
from gpu_watchdog.model.faults import Fault, FaultRecord
from gpu_watchdog.model.labels import has_all
from gpu_watchdog.model.records import Excuse
from gpu_watchdog.model.remedies import Attempt, GpuWork, Remedy, Request

SILENT = "silent"
"""The key of the condition that `node.silent` and `node.unwatched` raise."""
DUPLICATED = "duplicated"
SET_ASIDE = "set aside "
"""With the name of a rule that is too slow, the key of a memo."""
HOLD = "operator hold"
"""Stands for the rule in the incident that `hold` opens. No rule's name has a space."""
BY_HAND = "operator remedy"
"""The same for `remediate`, on a node that has no fault."""
T = TypeVar("T", bound=BaseModel)


class Policy(Model, frozen=True):
    """What a rule asks for. A match keeps its own copy, so that renaming or removing the rule releases no node."""

    rule: str
    severity: Severity
    cordon: bool = False
    drain: DrainScope | None = None
    run: tuple[str, ...] = ()
    notify_all: bool = False
    notify: tuple[str, ...] = ()
    cooldown: float = 0
    wait: float = Field(0, description="The rule's `for`")
    at_least: int = 1
    within: float = 0
    manual: bool = False
    until: tuple[str, ...] = Field((), description="Events to wait for, besides the clearing of the condition")
    probation: float = 0
    check: str | None = None
    remedy: Remedy | None = None

    @property
    def takes_node_out(self) -> bool:
        return self.cordon or bool(self.run)

    @property
    def is_operators(self) -> bool:
        """It stands for a person's command, and for no fault."""
        return self.rule in (HOLD, BY_HAND)


Stage = Literal["waiting", "counted", "active", "probation", "served", "checking"]
"""Before its incident: waiting for `for`, or counted towards `count`. In it: active until the fault has gone, then on
probation for `until.for`, then served until the agent is known to be watching, then checking for `until.check`."""


class Origin(Model):
    """A point in one agent's events."""

    agent: str
    boot: str | None = None
    sequence: int = 0


class Sender(Origin):
    """An agent in one boot, at the latest event that the engine has read from it."""

    heard: float = 0
    missed: tuple[int, int] | None = Field(None, description="The first and last event that the engine has not read")
    unanswered: int = Field(0, description="How often another sender has restated since this one was last heard")


class Match(Model):
    """One rule's match on one condition or GPU of one node."""

    id: str
    policy: Policy
    group: str = Field(description="The key of the incident that it belongs to, or would")
    key: str
    event: Event
    message: str
    stage: Stage = "waiting"
    since: float | None = Field(None, description="When it entered the stage")
    due: float | None = None
    shown: float = Field(0, description="When the engine last read of its fault. 0 once its card has left")
    origin: Origin | None = Field(None, description="Where its fault last showed. Only what came later is evidence")
    card: str | None = Field(None, description="The UUID of the GPU on which it last showed, while that is there")
    overridden: bool = Field(False, description="Someone has put the node back in service in spite of it")
    check_failed: bool = False
    condition_open: bool = False
    awaits_event: bool = False
    evidence: str = Field("", description="Why the fault counts as gone")
    acts_at: float = Field(0, description="No action starts before this time")
    shared_at: float | None = Field(None, description="The time of its latest event, if other nodes may share that")
    outage: Literal["suspected", "confirmed"] | None = Field(
        None, description="Whether many nodes share its fault. Once that is confirmed, it does not take the node out"
    )
    covered: bool = Field(False, description="The scheduler has confirmed our cordon since this became active")

    @property
    def in_incident(self) -> bool:
        return self.stage not in ("waiting", "counted")

    @property
    def is_in_outage(self) -> bool:
        """Or suspected to be. After the outage, `outage` still keeps its probation from taking the node out."""
        return self.outage is not None and self.stage == "active"

    @property
    def keeps_node_out(self) -> bool:
        return self.in_incident and self.policy.takes_node_out and not (self.overridden or self.outage == "confirmed")

    @property
    def is_one_off(self) -> bool:
        """Nothing clears its event and its rule has no `until`, so its incident ends once it is notified."""
        policy = self.policy
        return not (cleared_by(self.event.type) or policy.manual or policy.until or policy.probation or policy.check)

    @property
    def is_own_incident(self) -> bool:
        """False if its rule's `per` lets other nodes share the incident."""
        return self.group.startswith(f"{self.policy.rule} {self.event.node!r} ")

    @property
    def is_served(self) -> bool:
        """It waits only for a sign of the agent. A failed check is run again only once the node is out."""
        return self.stage == "served" and not (self.overridden and self.check_failed)


class Incident(Model):
    """Open while any of its matches is. `first` is the one that opened it."""

    id: str
    opened: float
    first: Match
    fault: str | None = Field(None, description="None if its messages are its own, as when it spans nodes")
    told: list[str] | None = Field(None, description="The receivers notified; None while that is still to come")


Phase = Literal["waiting", "applying", "held", "releasing", "simulated", "reserved", "foreign", "failed", "orphaned"]
"""`waiting` for the budget; `simulated` by dry_run or for lack of a scheduler; `reserved` in the budget for a command
alone; `foreign` if someone else has the node out; `failed` if the scheduler does not know it."""


Action = Literal[
    "cordon", "release", "requeue", "drain", "run", "check",
    # Only the ladder takes these, and `run`.
    "idle", "evict", "stop_clients", "reset_gpu", "reboot", "scheduler_reboot", "selftest",
]  # fmt: skip


Outcome = Literal["done", "failed", "cancelled", "dry_run"]


class Step(Model):
    """One action on one node. It is stored before it starts, so that a crash neither loses nor repeats it."""

    id: str = ""
    action: Action
    target: str | None = Field(None, description="The drain's scope, the job, or the name of the command or check")
    match: Match | None = Field(None, description="What it is for; None if that is the node's cordon")
    incident: str | None = None
    deadline: float | None = Field(None, description="None once it has passed, and that has been reported")
    outcome: Outcome | None = Field(None, description="None while it is under way")
    waits_for: str | None = Field(None, description="The pods or jobs that a drain is waiting for")
    repeats: int = Field(0, description="How often a node has been asked again")

    @property
    def request(self) -> str:
        """A node answers each id once."""
        return f"{self.id}+{self.repeats}" if self.repeats else self.id


LadderStage = Literal["waiting", "drain", "act", "boot", "verify", "probation", "exhausted", "simulated"]
"""A rung goes from `drain` to `verify`; only a reboot or a command has `boot`. A dry run goes to `simulated`."""


class Ladder(Model):
    """The remediation of one node. It lasts until no incident takes the node out."""

    stage: LadderStage = "waiting"
    since: float = Field(description="When it entered the stage")
    due: float | None = Field(None, description="The deadline of a rung's stage")
    patience: float = Field(0, description="From this time, a wait between rungs is `overdue`")
    rule: str
    cause: str
    attempts: list[Attempt] = Field([], description="During a rung, that is the last")
    step: Step | None = None
    withdrawn: bool = Field(False, description="The step is not to be sent for now, and may have been carried out")
    delayed: bool = Field(False, description="The step has been kept from the node for a time")
    waits_for: str | None = Field(None, description="What holds the stage up. Once `exhausted`, why it gave up")
    hindered: bool = Field(False, description="It waits for more than its turn, as under a hold")
    called_off: str | None = Field(None, description="Why the latest rung was, until the next begins")
    request: Request | None = Field(None, description="Until a step is verified")
    faults: list[str] = []
    cordon: str | None = Field(None, description="The id of the cordon under which the rung began")
    sender: str | None = Field(None, description="The agent and boot that the step was sent to")
    work: GpuWork = GpuWork()
    to_do: list[Action] = Field([], description="What is left of the drain")
    empty: bool = Field(False, description="The whole node has been drained under this cordon")
    idle_at: float | None = Field(None, description="When the agent last said that no process is in the way")
    occupied: bool = Field(False, description="The agent's last word was that a process is in the way")
    may_yet_boot: bool = Field(False, description="A step has failed only for want of a new boot")
    treated: float = Field(0, description="When the latest step took effect")
    test_at: float | None = Field(None, description="When to ask for the self-test. None once it has passed")
    starting: bool = Field(False, description="After a boot, the driver or the fabric has yet to come up")
    unproven: bool = Field(False, description="The latest check did not pass, whatever the incidents say")
    kept_out: list[str] = Field([], description="The matches that were made `manual` as it gave up while `unproven`")
    overdue: bool = Field(False, description="It has waited for so long that a person is to be paged")

    @property
    def carried_out(self) -> list[Attempt]:
        return [each for each in self.attempts if each.acted is not None]

    @property
    def is_busy(self) -> bool:
        """It counts towards `at_once`."""
        return self.stage in ("drain", "act", "boot", "verify")

    @property
    def keeps_incidents(self) -> bool:
        """They must not end before the node is verified."""
        return self.stage in ("act", "boot", "verify") or self.unproven or self.request is not None or self.owes_test

    @property
    def owes_test(self) -> bool:
        """A step has been carried out, and the node has not been verified since."""
        done = self.carried_out
        return self.stage in ("waiting", "drain") and bool(done) and done[-1].outcome == "failed"

    @property
    def is_resetting(self) -> bool:
        return self.stage in ("drain", "act") and bool(self.attempts[-1].gpus)

    @property
    def is_rebooting(self) -> bool:
        return self.stage in ("act", "boot") and not self.attempts[-1].gpus


class Cordon(Model):
    id: str
    phase: Phase
    since: float
    labels: dict[str, str] = Field({}, description="As they were at the start, so that its budgets do not shift")
    severity: Severity = "info"
    rule: str = ""
    cause: str = ""
    reason: str = ""
    drill: bool = False
    by_hand: bool = Field(False, description="An operator holds the node, so it is outside the budget")
    again: bool = Field(False, description="It follows an override, with no new fault")
    restored: bool = Field(False, description="An uncordon was taken for a program's, and undone")
    taken_over: bool = Field(False, description="It was someone else's, or undone, when the scheduler was last asked")
    in_doubt: bool = Field(False, description="The scheduler must be asked again before the next command starts")
    announced: bool = Field(False, description="`node.cordoned` has been published")
    rebooted: bool = Field(False, description="The ladder has rebooted the node, or run a command that may have")
    drain: DrainScope | None = None
    error: str | None = None
    retry_at: float | None = None


Presence = Literal["up", "down", "off", "gone", "deleted", "unlisted"]
"""As in `Allocation`; or the scheduler has `deleted` the node; or it is `unlisted`, and always has been."""


class Maintenance(Model):
    """An agent's pause for the GPU Operator."""

    reason: str
    until: float


class NodeState(Model):
    labels: dict[str, str] = Field({}, description="The agent's and the scheduler's, merged")
    scheduler_labels: dict[str, str] | None = Field(None, description="None until they have been read")
    agent_labels: dict[str, str] | None = Field(None, description="None while they are all of `labels`")
    senders: dict[str, Sender] = Field({}, description="Those that may be running, oldest first; normally one")
    aliases: list[str] = Field([], description="Its earlier names, which a twin may still be using")
    cards: list[int] = Field([], description="Checksums of its GPUs' UUIDs, which tell the machine from any other")
    boot: str | None = None
    stopped: bool = Field(False, description="Its agent was stopped on purpose, or has yet to be heard")
    restarted: float | None = Field(None, description="When it rebooted or reloaded its driver, if that was lately")
    maintenance: Maintenance | None = None
    presence: Presence | None = None
    expected_until: float | None = Field(None, description="It was deleted while faulty, and may yet register again")
    scheduler_id: str | None = None
    recreated: bool = Field(False, description="`scheduler_id` has changed, and it may or may not be the same machine")
    seen: list[str] = Field([], description="Digests of the latest events' ids")
    unnumbered: bool = Field(False, description="Its agent's events have been read with no sequence numbers")
    conditions: dict[str, Event] = {}
    stated: bool = Field(False, description="False while its agent is to be asked for the open conditions")
    unsure_since: float | None = Field(None, description="Since when its agent's answers have left something open")
    ask_at: float | None = None
    over_limit: bool = Field(False, description="Some of its conditions were skipped")
    excused: dict[str, Excuse] = Field({}, description="Faults that it still shows, by `fault_key`")
    matches: list[Match] = []
    cordon: Cordon | None = None
    steps: dict[str, Step] = Field({}, description="By what each is for, such as `drain gpu`")
    remedies: list[str] | None = Field(None, description="The steps that its agent allows, once that has said")
    ladder: Ladder | None = None
    clients_stopped: bool = Field(False, description="The scheduler's `stop_clients` may be still to undo")
    cordons: list[float] = Field([], description="When it was taken out of service, or would have been: the last 20")
    ending: str = Field("", description="Why its latest incident ended")
    overridden: bool = Field(False, description="Its latest cordon was overridden, and no fault has come since")
    aftermath: str | None = Field(None, description="How its latest cordon ended, as a sentence")

    @property
    def own_labels(self) -> dict[str, str]:
        """As its agent gave them."""
        return self.labels if self.agent_labels is None else self.agent_labels

    @property
    def is_living(self) -> bool:
        """Whether it counts towards the size of the fleet."""
        return not self.is_away and self.presence in (None, "up", "down")

    @property
    def is_away(self) -> bool:
        """Its agent has stopped or fallen silent."""
        return self.stopped or SILENT in self.conditions

    @property
    def refused(self) -> str | None:
        """Why the bus refuses its events, if that is what makes it silent."""
        return self.conditions[SILENT].data.get("refused") if SILENT in self.conditions else None

    @property
    def is_missing(self) -> bool:
        """The scheduler does not have the node that its incidents are about."""
        return self.presence == "deleted" or self.recreated

    @property
    def is_overridden(self) -> bool:
        return any(match.overridden for match in self.matches)

    @property
    def may_be_silent(self) -> bool:
        """The scheduler explains why its agent is gone. But Slurm wakes no drained node to finish a probation."""
        if self.presence == "off":
            return not any(match.is_served for match in self.matches)
        return self.presence in ("gone", "deleted")

    @property
    def is_held(self) -> bool:
        return any(match.policy.rule == HOLD for match in self.matches)

    @property
    def outlast_release(self) -> list[Match]:
        """Those that came during a hold, of which the person who ends it may not know, and those of an outage."""
        rules = [match.policy.rule for match in self.matches]
        held = rules.index(HOLD) if HOLD in rules else None
        return [] if held is None else [each for n, each in enumerate(self.matches) if n > held or each.is_in_outage]

    @property
    def is_known_whole(self) -> bool:
        """False while a fault may be unknown to the engine, or the good news may be another machine's."""
        return len(self.senders) < 2 and not self.over_limit and not any(each.missed for each in self.senders.values())

    @property
    def served(self) -> list[Match]:
        """The matches that wait only for a sign of the agent."""
        return [] if self.ladder and self.ladder.keeps_incidents else [each for each in self.matches if each.is_served]

    def under_way(self, *actions: Action) -> dict[str, Step]:
        """With the ladder's step, whose key is its id."""
        rung = self.ladder.step if self.ladder and not self.ladder.withdrawn else None
        steps = self.steps | {rung.id: rung} if rung else self.steps
        return {key: step for key, step in steps.items() if step.outcome is None and step.action in actions}


class Silence(Model):
    node: str | None = None
    more_nodes: set[str] = set()
    labels: dict[str, str] = {}
    rule: str | None = None
    expires: float
    by: str
    reason: str

    def covers(self, node: str, labels: dict[str, str], rule: str) -> bool:
        named = self.node in (None, node) or node in self.more_nodes
        return named and rule != HOLD and self.rule in (None, rule) and has_all(labels, self.labels)


class Notice(Model):
    """A notification that one receiver has yet to get. One for owners has no `to` until they have been looked up."""

    receiver: str
    to: str | None = None
    about_cordon: bool = False
    notification: Notification


class Told(Model):
    """What a receiver last heard of one fault or outbreak."""

    severity: Severity
    need: Need = "none"
    service: str | None = Field(None, description="What had become of the node's cordon")
    one_off: bool = False
    remedy: str | None = Field(None, description="How far the ladder had come")
    nodes: int = Field(1, description="In an outbreak: how many had it")
    most: int = Field(1, description="In an outbreak: how many have had it at once")
    latest: float = Field(0, description="In an outbreak: when the last node joined it, or began to fail")
    needing: int = Field(0, description="In an outbreak: how many had the `need`")
    in_service: int = Field(0, description="In an outbreak: how many should have been out, and were not")
    given_up: int = Field(0, description="In an outbreak: how many the ladder had left to a person")
    began: float = 0
    thread: str | None = None
    text: int | None = Field(None, description="A checksum of the thread's first message, if that is about this alone")


class Deferred(Model):
    """A node's events that wait for its labels to be read from the scheduler."""

    events: list[Event] = []
    size: int = Field(0, description="Their length as JSON")


class Tally(Model):
    times: list[float] = []
    expires: float = 0


class Memo(Model):
    value: str = ""
    expires: float | None = None


class Table(dict[str, T]):
    """Notes which keys changed, so that only those are stored. Change it only through `put`, `edit` and `remove`."""

    def __init__(self, model: type[T]) -> None:
        self.model = model
        self.changed: dict[str, None] = {}

    def put(self, key: str, value: T) -> T:
        self[key] = value
        return self.edit(key)

    def edit(self, key: str) -> T:
        self.changed[key] = None
        return self[key]

    def remove(self, key: str) -> None:
        if self.pop(key, None) is not None:
            self.changed[key] = None


class State:
    def __init__(self) -> None:
        self.nodes = Table(NodeState)
        self.incidents = Table(Incident)
        self.faults = Table(Fault)
        self.unrecorded = Table(FaultRecord)
        self.told = Table(Told)
        self.tallies = Table(Tally)
        self.silences = Table(Silence)
        self.notices = Table(Notice)
        self.memos = Table(Memo)
        self.unpublished = Table(Event)
        self.deferred = Table(Deferred)

    @property
    def tables(self) -> dict[str, Table[Any]]:
        return vars(self)

    @property
    def changed(self) -> bool:
        return any(table.changed for table in self.tables.values())

    def mark_stored(self) -> None:
        for table in self.tables.values():
            table.changed.clear()

    def current_name(self, name: str) -> str:
        """The same, unless the node has been renamed."""
        renamed = () if name in self.nodes else (new for new, node in self.nodes.items() if name in node.aliases)
        return next(iter(renamed), name)

    def is_silenced(self, node: str, rule: str) -> bool:
        labels = self.nodes[node].labels if node in self.nodes else {}
        return any(silence.covers(node, labels, rule) for silence in self.silences.values())
