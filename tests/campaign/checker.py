"""Compares what was injected with what was decided and done. It reads a `Record`, and none of the product's code."""

import json
import math
import re
from collections import Counter, defaultdict
from datetime import datetime
from itertools import pairwise
from typing import NamedTuple

from campaign.record import JUMP, STEPS

_LEVELS = {
    "device.lost": ("lost", True),
    "device.recovered": ("lost", False),
    "temperature.crossed": ("hot", True),
    "temperature.recovered": ("hot", False),
    "repair.pending": ("worn", True),
    "repair.completed": ("worn", False),
}
_LASTING = ("lost", "hot", "worn")
_RULES = (*_LASTING, "xid")
_WIPES = ("stream", "bus")
_END_OF_RUNG = ("remediation.completed", "remediation.failed", "remediation.exhausted", "node.retired", "node.replaced")
_NOTICED = 2  # The seconds by which a machine or the watch may be late in seeing a change.
_LONGEST_CALL = 30  # To the scheduler, through stalls that follow one another.
_LONGEST_GATHER = 24  # With the stage's `group_interval` of 1 s.


class Violation(NamedTuple):
    kind: str
    detail: str

    @property
    def may_pass(self):
        """Whether more time could mend it."""
        return self.kind in ("lost", "unsettled")


def check(record):
    checks = (_events, _order, _decisions, _notifications, _cordons, _cures, _jobs, _remedies, _rest, _processes)
    return [Violation(*found) for each in checks for found in each(record)]


def untested(record, mends):
    """What the watchdog never did in this run, so that the checks of it could not fail."""
    done = {"cordon": any(flip.unschedulable and actor == "watchdog" for flip, actor, *_ in holders(record))}
    done["remedy"] = record.acts or not mends
    return [name for name, was_done in done.items() if not was_done]


def distinct(record, *types):
    """The first copy of each event. The stream may hold a second, if it was resent after the duplicate window."""
    first = {}
    for stored in record.stream:
        first.setdefault(stored.event["id"], stored)
    return [stored for stored in first.values() if not types or stored.event["type"] in types]


def _true_time(stored):
    stamp = datetime.fromisoformat(stored.event["time"]).timestamp()
    return stamp - round((stamp - stored.time) / JUMP) * JUMP


def _series(record):
    series = defaultdict(list)
    for change in record.changes:
        series[change.node, change.series].append(change)
    return series


def _reports(record):
    """Each event about a GPU, with the change that it tells of, or None."""
    series = _series(record)
    for stored in distinct(record, "xid.logged", *_LEVELS):
        kind, data = stored.event["type"], stored.event["data"]
        if kind == "xid.logged":
            yield stored, next((each for each in series[data["node"], "xid"] if each.code == data["code"]), None)
        elif data.get("level") != "warning":
            name, faulty = _LEVELS[kind]
            when = _true_time(stored)
            earlier = [each for each in series[data["node"], name] if each.time <= when and each.faulty == faulty]
            yield stored, earlier[-1] if earlier else None


def unreported(record):
    """The changes that have no event. In a record with no violation, destroyed storage accounts for each."""
    told = {id(change) for _, change in _reports(record)}
    return [change for change in record.changes if id(change) not in told]


def _destroyed(record, change, later, kinds):
    """Storage takes with it only what was still on its way: nothing after it had arrived. `later` are arrivals."""
    return any(
        loss.what in kinds
        and loss.node in (None, change.node)
        and change.time < loss.end
        and not any(time < loss.start for time in later)
        for loss in record.losses
    )


def _forgotten(record, node, kinds, since, until):
    return any(
        loss.what in kinds and loss.node in (None, node) and since < loss.end and loss.start < until
        for loss in record.losses
    )


def _events(record):
    """Each change gives one event, and each fault one incident."""
    events, incidents = defaultdict(list), defaultdict(list)
    for stored, change in _reports(record):
        if change:
            events[id(change)].append(stored)
        else:
            yield "invented", f"nothing was injected for {_name(stored)}"
    for stored in distinct(record, "incident.opened"):
        incidents[stored.event["data"]["cause"], stored.event["data"]["rule"]].append(stored)

    def opened(change):
        return [each for stored in events[id(change)] for each in incidents[stored.event["id"], change.series]]

    places, spans = _incident_spans(record)

    def joined(change, report):
        """A relapse during a probation belongs to the incident that is still open."""
        others = spans[change.node, change.series].values() if change.series != "xid" else ()
        return any(start < places[report.event["id"]] < end for start, end in others)

    for changes in _series(record).values():
        for number, change in enumerate(changes, 1):
            found, later = events[id(change)], changes[number:]
            for first, second in pairwise(found):
                if not _forgotten(record, change.node, ["agent"], change.time, second.time):
                    yield "repeated", f"{change} gave both {_name(first)} and {_name(second)}"
            if not found:
                arrivals = [stored.time for each in later for stored in events[id(each)]]
                if not _destroyed(record, change, arrivals, ["agent", *_WIPES]):
                    yield "lost", f"no event for {change}"
            elif change.faulty and not opened(change) and not joined(change, found[0]):
                arrivals = [stored.time for each in later for stored in opened(each)]
                if not _destroyed(record, change, arrivals, _WIPES):
                    yield "lost", f"no incident for {_name(found[0])}"


def _incident_spans(record):
    """For each node and rule, the places on the stream of each incident's cause and of its end."""
    places = {stored.event["id"]: place for place, stored in enumerate(distinct(record))}
    spans = defaultdict(dict)
    for stored in distinct(record, "incident.opened", "incident.resolved"):
        data = stored.event["data"]
        end = places[stored.event["id"]] if stored.event["type"] == "incident.resolved" else len(places)
        spans[data["node"], data["rule"]][data["incident"]] = places.get(data["cause"], 0), end
    return places, spans


def _order(record):
    stamps, injected, told = {}, {}, set()
    for stored in distinct(record):
        # The embedded bus tells of its own trouble at once, past the agent's outbox.
        if stored.event["source"].startswith("/nodes/") and not stored.event["type"].startswith("storage."):
            node, when = stored.event["data"]["node"], _true_time(stored)
            if when < stamps.get(node, 0) - 0.002:
                yield "order", f"{_name(stored)} is stored after a later event of its node"
            stamps[node] = when
    for stored, change in _reports(record):
        if change and id(change) not in told:
            told.add(id(change))
            if change.time < injected.get((change.node, change.series), 0):
                yield "order", f"{_name(stored)} is stored after the event for a later change"
            injected[change.node, change.series] = change.time


def _decisions(record):
    """No decision is taken twice."""
    earlier = {}
    keys = {
        "incident.opened": lambda data: (data["node"], data["rule"], data["cause"], str(data.get("gpu"))),
        "incident.resolved": lambda data: data["incident"],
        "notification.sent": lambda data: data["status"] != "updated" and (data["incident"], data["status"]),
    }
    for stored in distinct(record, *keys):
        kind, data = stored.event["type"], stored.event["data"]
        if key := keys[kind](data):
            first = earlier.setdefault((kind, key), stored)
            if first is not stored and not _forgotten(record, data["node"], ["bus"], first.time, stored.time):
                yield "repeated", f"{_name(stored)} repeats {_name(first)}"
    latest = {}
    for stored in distinct(record, "node.cordoned", "node.released"):
        node = stored.event["data"]["node"]
        before, latest[node] = latest.get(node), stored
        same = before and before.event["type"] == stored.event["type"]
        if same and not _forgotten(record, node, _WIPES, before.time, stored.time):
            yield "repeated", f"{_name(stored)} follows {_name(before)}"


def _notifications(record):
    sendings = distinct(record, "notification.sent")
    told = {each.event["data"]["incident"] for each in sendings if each.event["data"]["status"] == "opened"}
    opened = [each for each in distinct(record, "incident.opened") if each.event["data"]["rule"] in _RULES]
    for number, stored in enumerate(opened, 1):
        if stored.event["data"]["incident"] not in told:
            # Past the wait for alike faults, messages go in order: none that came after it beat the wipe.
            behind = {each.event["data"]["incident"] for each in opened[number:]}
            later = [each.time for each in sendings if each.event["data"]["incident"] in behind]
            later = [time for time in later if time > stored.time + _LONGEST_GATHER]
            wipes = [loss for loss in record.losses if loss.what != "agent" and stored.time < loss.end]
            if not any(all(time >= loss.start for time in later) for loss in wipes):
                yield "lost", f"nobody was told of {_name(stored)}"
    # The notifications of one message are recorded in one step.
    messages = {each.event["time"] for each in sendings if not each.event["data"].get("folded")}
    if len(record.slack) < len(messages):
        yield "lost", f"the engine says it sent {len(messages)} messages, but Slack has {len(record.slack)}"
    if (repeats := repeated_messages(record)) >= max(record.terms, 1):
        yield "repeated", f"{repeats} Slack messages came again, but only {record.terms - 1} terms ended"


def repeated_messages(record):
    """A leader that ends between sending a message and recording it leaves that one message to be sent again."""
    named, repeats = set(), 0
    for text in record.slack:
        marks = set(re.findall(r"mark-\d+", re.sub("Symptoms: .*", "", text)))
        repeats += bool(marks & named)
        named |= marks
    return max(repeats - _reread(record), 0)


def _reread(record):
    """How many Xids an agent that lost its place in the log reported again. `_events` judges those."""
    codes = Counter(stored.event["data"]["code"] for stored in distinct(record, "xid.logged"))
    return sum(count - 1 for count in codes.values())


def holders(record):
    """Each flip, who made it, who had the node out before, and who has which node out after."""
    held = {}
    for flip in record.flips:
        actor, before = "admin" if flip.version in record.admin_writes else "watchdog", held.pop(flip.node, None)
        if flip.unschedulable:
            held[flip.node] = actor
        yield flip, actor, before, dict(held)


def _cordons(record):
    cordons = Counter()
    for flip, actor, before, held in holders(record):
        if actor == "admin":
            continue
        if before == "admin":
            yield "foreign", f"the administrator's cordon was lifted: {flip}"
        if flip.unschedulable:
            if len(ours := sorted(node for node in held if held[node] == "watchdog")) > record.budget:
                yield "budget", f"{ours} are out at {flip}"
            cordons[flip.node] += 1
            faults = [each for each in record.changes if each.node == flip.node and each.series != "xid"]
            # A cordon that went with its Node, or crossed the administrator's write, is made again.
            again = sum(node == flip.node for node, _ in (*record.deletions, *record.races))
            again += _lapsed_overrides(record, flip)
            if cordons[flip.node] > again + sum(each.faulty and each.time < flip.time for each in faults):
                yield "repeated", f"more cordons than faults at {flip}"


def _lapsed_overrides(record, flip):
    """An override is lost with the engine's state, and gives way to a reboot or a reset."""
    has_acted = any(act.node == flip.node and act.time < flip.time for act in record.acts)
    return sum(
        ender == "admin" and end < flip.time and (has_acted or _forgotten(record, None, ["bus"], start, flip.time))
        for start, end, ender in _times_out(record, flip.node)
    )


def _times_out(record, node):
    """When the watchdog's cordon came on the node, when it went, and who took it off."""
    spans = []
    for flip, actor, before, _ in holders(record):
        if flip.node == node and flip.unschedulable and actor == "watchdog":
            spans.append((flip.time, math.inf, None))
        elif flip.node == node and before == "watchdog":
            spans[-1] = spans[-1][0], flip.time, actor
    return spans


def _cures(record):
    """While a fault lasts, its incident is not resolved, and the watchdog does not put its node back."""
    series, stream = _series(record), {stored.event["id"]: stored for stored in distinct(record)}
    ends = {stored.event["data"]["incident"]: stored for stored in distinct(record, "incident.resolved")}
    for opened in distinct(record, "incident.opened"):
        node, rule, cause, incident = (opened.event["data"][key] for key in ("node", "rule", "cause", "incident"))
        if rule not in _LASTING or cause not in stream:
            continue
        changes = series[node, rule]
        began = max(
            (each.time for each in changes if each.faulty and each.time <= _true_time(stream[cause])), default=0
        )
        cured = min((each.time for each in changes if not each.faulty and each.time > began), default=math.inf)
        # A deleted node whose agent is out of reach retires, with its incidents.
        cured = min([cured, *(time for name, time in record.deletions if name == node and time > began)])
        if incident in ends and ends[incident].time < cured:
            yield "early", f"{_name(ends[incident])} ends the fault `{rule}`, which was still there"
        is_overruled = any(name == node and time > began for name, time in record.overrulings)
        for start, end, ender in _times_out(record, node):
            # A release that was decided before the incident may be held up on its way.
            is_known = opened.time < max(start, end - _LONGEST_CALL)
            if ender == "watchdog" and is_known and end < cured and not is_overruled:
                yield "early", f"{node} was put back at {end}, with the fault of {_name(opened)}"


def _overlaps(job, start, end):
    return start < job.end + _NOTICED and job.start < end + _NOTICED


def _jobs(record):
    """A job is ended only under the watchdog's cordon, for a fault that asks for a drain."""
    for job in (job for job in record.jobs if job.end):
        faults = [each for each in record.changes if each.node == job.node and each.series in ("hot", "worn")]
        is_drained = any(_overlaps(job, start, end) for start, end, _ in _times_out(record, job.node))
        if not (job.lost_its_node or (is_drained and any(each.time < job.end for each in faults))):
            yield "unsafe", f"{job} was ended for no reason"


def _remedies(record):
    """A step meets no job, comes under the watchdog's cordon, and comes once for each fault."""
    faults, done = _series(record), {}
    for act in record.acts:
        _, ended, ender = [(0, 0, None), *(each for each in _times_out(record, act.node) if each[0] < act.time)][-1]
        # A request stays on the bus until the engine has read of the administrator's uncordon.
        is_overruled = ended < act.time and ender == "admin"
        if not is_overruled and ended < act.time:
            yield "unsafe", f"{act} came to a node that the watchdog did not have out"
        if act.had_job and not (is_overruled and act.step == STEPS[2]):
            yield "unsafe", f"{act} met a job"
        fault = [0, *(each.time for each in faults[act.node, "worn"] if each.faulty and each.time < act.time)][-1]
        first = done.setdefault((act.node, act.step, fault), act)
        if first is not act and not _forgotten(record, act.node, ["bus"], first.time, act.time):
            yield "repeated", f"{act} repeats {first}"
    on_rung = {}
    for stored in distinct(record, "remediation.started", *_END_OF_RUNG):
        on_rung.pop(node := stored.event["data"]["node"], None)
        if stored.event["type"] == "remediation.started":
            on_rung[node] = stored.time
            known = [
                name for name, since in on_rung.items() if not _forgotten(record, None, _WIPES, since, stored.time)
            ]
            if len(known) > record.at_once:
                yield "budget", f"{known} are being mended at {_name(stored)}"


def _rest(record):
    """With the failures over, the incidents are the faults, and the cordons as many of them as the budget allows."""
    if record.rest is None:
        yield "unsettled", "the engine's state cannot be read"
        return
    faults = {key: changes[-1] for key, changes in _series(record).items() if key[1] != "xid" and changes[-1].faulty}
    for node, rule in sorted(faults.keys() - record.rest.incidents):
        yield "unsettled", f"{node} has the fault `{rule}` and no incident"
    for node, rule in sorted(record.rest.incidents - faults.keys()):
        if rule != "budget-exhausted":
            yield "unsettled", f"{node} has an incident `{rule}` and no fault"
    wanted = {node for node, rule in record.rest.incidents & faults.keys()}
    out = set([{}, *(held for *_, held in holders(record))][-1])
    # A person's uncordon overrides the cordon for the faults of that time. Their incidents stay open.
    binding = {
        change.node
        for change in faults.values()
        if not any(node == change.node and change.time < time for node, time in record.overrulings)
    }
    if not out <= wanted or (binding - out and len(out) < record.budget):
        yield "unsettled", f"{sorted(out)} are out, for incidents on {sorted(wanted)}"
    if out != record.rest.out:
        yield "unsettled", f"the scheduler has {sorted(record.rest.out)} out, and was seen to have {sorted(out)}"
    for node, series in sorted(key for key in faults if key[0] in out):
        if series == "hot" and any(job.node == node and not job.end for job in record.jobs):
            yield "unsettled", f"{node} is not drained"
        if series == "worn" and node not in record.rest.given_up:
            yield "unsettled", f"{node} is neither mended nor left to a person"
    for work in record.rest.unfinished:
        yield "unsettled", work


def _processes(record):
    yield from (("crash", crash) for crash in record.crashes)
    yield from (("leak", f"{name} logged a secret") for name in sorted(set(record.leaks)))
    for stored in distinct(record):
        if any(secret in json.dumps(stored.event) for secret in record.secrets):
            yield "leak", f"{_name(stored)} has a secret"


def _name(stored):
    event = stored.event
    return f"{event['type']} {event['id'][:8]} of {event['data']['node']} at {event['time']}"
