"""Turns a receiver's queued notices into what people are told: one message for a fault, and one for an outbreak.

A notice only says that something has changed. The fault as it is now is compared with what the receiver last heard, so
a backlog or a flapping GPU gives no more messages than a steady fault.
"""

import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cached_property
from typing import Literal, get_args

from gpu_watchdog.engine.core import notices, remedy_text
from gpu_watchdog.engine.core.fault_text import Summary, step_for_outbreak
from gpu_watchdog.engine.core.world import World, told_key
from gpu_watchdog.model.actions import Notification, Outbreak
from gpu_watchdog.model.events.base import SEVERITIES, Need
from gpu_watchdog.model.events.decisions import BudgetExhausted
from gpu_watchdog.model.faults import MANY, Fault, Symptom, is_outbreak, kind_of, scope_of, strongest, waves
from gpu_watchdog.model.state import Notice, Told
from gpu_watchdog.model.subjects import FLEET

How = Literal["post", "reply", "edit", "none"]
"""A new message; one in the fault's thread; a change to the first message; or nothing."""

_URGENT, _USUAL, _CATCH_UP = 1 / 6, 1 / 2, 4
"""The pause after which faults that are alike are told together, in units of `group_interval`."""
_LONGEST_GATHER = 6
"""Times that pause."""
_SAMPLE = 100
"""An outbreak's example, next step and jobs are from so many of its worst faults."""


@dataclass
class Update:
    notices: list[str]
    notification: Notification
    how: How
    thread: str | None = None
    told: dict[str, Told | None] = field(default_factory=dict)
    """What the receiver knows once it has this."""

    @property
    def checksum(self) -> int:
        """Of what an edit could change. `ends` counts down, and is left out."""
        one = self.notification
        shown = (one.message, one.symptoms, one.action, one.next_step, one.owners, one.outbreak, one.flapping)
        return zlib.crc32(repr((one.severity, *shown)).encode(errors="replace"))

    def sent(self, thread: str | None, together: int) -> dict[str, Told | None]:
        """`told`, with the message that it went in. Only one that is about nothing else can be edited."""
        changes: dict[str, object] = {}
        if self.how == "post":
            changes = {"thread": thread, "text": self.checksum if together == 1 else None}
        elif self.how == "edit":
            changes = {"text": self.checksum}
        return {key: each and each.model_copy(update=changes) for key, each in self.told.items()}


def by_incident(world: World, receiver: str, keys: Sequence[str]) -> Iterator[Update]:
    for key in keys:
        notification = notices.worded(world, key)
        memo = world.state.memos.get(notices.thread_key(receiver, notification.incident))
        thread = (memo and memo.value) or None
        yield Update([key], notification, "reply" if thread else "post", thread)


def by_fault(world: World, receiver: str, keys: Sequence[str]) -> list[Update]:
    """Leaves out the notices that are to wait for more nodes that fail alike. Updates may share a notice."""
    faults = world.state.faults
    queued: defaultdict[str, list[str]] = defaultdict(list)
    for key in keys:
        queued[world.state.notices[key].notification.fault or ""].append(key)
    updates, gathering = list(_loose(world, receiver, queued.pop("", []))), False
    current = waves(faults[key] for key in queued)
    former: defaultdict[str, list[str]] = defaultdict(list)
    for wave, changed in current.items():
        reader = _Reader(world, receiver, wave, changed)
        waiting = [world.state.notices[key] for fault in changed for key in queued[fault.id]]
        pause = world.settings.receivers[receiver].group_interval * (share := reader.pause(waiting))
        times = [notice.notification.time.timestamp() for notice in waiting]
        if pause and world.now < min(max(times) + pause, min(times) + _LONGEST_GATHER * pause):
            gathering |= share < _CATCH_UP
            continue
        updates += reader.updates(changed, queued)
        for fault in changed:
            for left in fault.waves[:-1]:
                former[left] += queued[fault.id]
    for wave in [wave for wave in former if wave not in current]:
        updates += _Reader(world, receiver, wave, []).ending(former[wave])
    # Many nodes that fail use up the budget, which is part of the same news.
    return [each for each in updates if not (gathering and each.notification.event_type == BudgetExhausted.type)]


def _loose(world: World, receiver: str, keys: list[str]) -> Iterator[Update]:
    """Of incidents that have no fault of their own. One that came and went is left with its end."""
    by_id = defaultdict(list)
    for update in by_incident(world, receiver, keys):
        by_id[update.notification.incident].append(update)
    for own in by_id.values():
        if (own[0].notification.status, own[-1].notification.status) == ("opened", "resolved"):
            missed = own[-1].notification.model_copy(update={"missed": True})
            yield Update([key for each in own for key in each.notices], missed, "post")
        else:
            yield from own


def reminders(world: World, receiver: str) -> list[Notification]:
    """All that is open, and that the receiver has heard of."""
    if not notices.takes_faults(world, receiver):
        return notices.reminders(world, receiver)
    found = [each for each in notices.reminders(world, receiver) if each.fault is None]
    for wave, faults in waves(world.state.faults.values()).items():
        for update in _Reader(world, receiver, wave, faults).updates(faults, defaultdict(list)):
            if update.notification.status == "updated" and not update.notification.one_off:
                found.append(update.notification.model_copy(update={"status": "opened"}))
    return found


class _Reader:
    """One wave of faults as one receiver knows it: only the symptoms whose rules notify that receiver."""

    def __init__(self, world: World, receiver: str, wave: str, changed: list[Fault]) -> None:
        self._world, self._receiver, self._wave = world, receiver, wave
        self._members = world.waves[wave].values() if wave in world.waves else changed
        self._told = world.state.told.get(told_key(wave, receiver)) if wave in world.waves else None

    @cached_property
    def _faults(self) -> list[Fault]:
        return [fault for fault in self._members if self._symptoms(fault)]

    def _symptoms(self, fault: Fault) -> list[Symptom]:
        known = [symptom for symptom in fault.symptoms if self._receiver in symptom.notified]
        if fault.wave in (None, self._wave):
            return known
        # It has found another cause, and is told of by itself. Only what it shares with the others still counts here.
        return [symptom for symptom in known if symptom.kind == kind_of(self._wave)] or known

    def _told_of(self, fault: Fault) -> Told | None:
        return self._world.state.told.get(told_key(fault.id, self._receiver))

    def pause(self, waiting: list[Notice]) -> float:
        """The first fault goes at once, and those like it soon after. That an outbreak has spread can wait longer."""
        if (told := self._told) is None:
            if len(self._members) < 2 or not any(map(self._told_of, self._members)):
                return 0
            is_urgent = any(each.about_cordon or each.notification.severity == "critical" for each in waiting)
            return _URGENT if is_urgent else _USUAL
        lasting = [each.notification for each in waiting if each.notification.status != "resolved"]
        is_worse = any(SEVERITIES.index(each.severity) > SEVERITIES.index(told.severity) for each in lasting)
        return _USUAL if is_worse or not lasting else _CATCH_UP

    def updates(self, changed: list[Fault], queued: dict[str, list[str]]) -> Iterator[Update]:
        lasting = list(filter(self._lasts, self._faults))
        if not (self._told or is_outbreak(fault for fault in lasting if fault.wave == self._wave)):
            yield from (self._of_fault(fault, queued[fault.id]) for fault in changed)
            return
        # One that had a message of its own, or a page, gets its own end.
        ended = (fault for fault in changed if self._told_of(fault) and not self._lasts(fault))
        yield from (self._of_fault(fault, queued[fault.id]) for fault in ended)
        yield self._of_outbreak(lasting or changed, [key for fault in changed for key in queued[fault.id]])

    def ending(self, keys: list[str]) -> Iterator[Update]:
        """For an outbreak whose last faults have all found another cause."""
        if self._told and self._faults and not any(map(self._lasts, self._faults)):
            yield self._of_outbreak(self._faults, keys)

    def _lasts(self, fault: Fault) -> bool:
        return any(not (each.is_over or each.one_off) for each in self._symptoms(fault))

    def _summary(self, fault: Fault) -> Summary:
        return Summary(self._world.state, fault, self._symptoms(fault))

    def _of_fault(self, fault: Fault, keys: list[str]) -> Update:
        summary, told = self._summary(fault), self._told_of(fault)
        notification = self._notification(fault, summary, keys, told)
        now = Told(severity=summary.severity, need=summary.step.need if summary.step else told.need if told else "none")
        now.one_off, now.service = notification.one_off, self._service(fault, summary)
        if told and summary.takes_node_out and not now.service:
            # It waited for the budget, and its fault has gone for the moment.
            now.service = told.service
        now.remedy = _remedy(summary, told)
        is_news = not told or now.one_off or any(getattr(now, name) != getattr(told, name) for name in _GIST)
        return self._update(fault.id, keys, notification, told, now, is_news)

    def _service(self, fault: Fault, summary: Summary) -> str | None:
        """The action, without the steps on the way to it."""
        if summary.service not in ("cordoning", "cordoned", "releasing"):
            return summary.service
        cordon, drains = self._world.state.nodes[fault.node].cordon, any(each.policy.drain for each in summary.matches)
        return "cordoned again" if cordon and cordon.restored else "drained" if drains else "cordoned"

    def _notification(self, fault: Fault, summary: Summary, keys: list[str], told: Told | None) -> Notification:
        world, cause = self._world, summary.cause
        one_off = all(each.one_off for each in self._symptoms(fault))
        over = summary.is_over and not one_off
        ended = [each for key in keys if (each := world.state.notices[key].notification).status == "resolved"]
        ends = summary.ends(world.now)
        was_out = any(each.takes_node_out for each in self._symptoms(fault))
        action = notices.action_on(world, fault.node, not summary.takes_node_out) if was_out else None
        if fault.attempts and not summary.takes_node_out:
            action = " ".join(filter(None, (action, remedy_text.tried(fault.attempts))))
        return Notification(
            id=world.state.notices[keys[-1]].notification.id if keys else fault.id,
            status="resolved" if over else "updated" if told else "opened",
            one_off=one_off,
            missed=over and not told,
            flapping=bool(fault.quiet) and not over,
            fault=fault.id,
            message=summary.message,
            node=fault.node,
            labels=fault.labels,
            severity=summary.severity,
            opened=datetime.fromtimestamp(summary.opened, UTC),
            time=ended[-1].time if over and ended else datetime.fromtimestamp(world.now, UTC),
            action=action,
            needs_person=summary.needs_person,
            ends=ended[-1].ends if over and ended else f"It ends {ends}." if ends else None,
            next_step=None if over else summary.next_step,
            owners=[] if over else summary.owners,
            symptoms=[] if over else summary.symptoms,
            **{name: getattr(cause, name) for name in _FROM_CAUSE},
        )

    def _of_outbreak(self, faults: list[Fault], keys: list[str]) -> Update:
        world, told = self._world, self._told
        pairs = [(fault, self._summary(fault)) for fault in faults]
        sample = sorted(pairs, key=lambda pair: (-SEVERITIES.index(pair[1].severity), pair[1].opened))[:_SAMPLE]
        notification = self._notification(*sample[0], keys, told)
        by_action = defaultdict(list)
        for fault, summary in pairs if notification.status != "resolved" else ():
            action = notices.action_on(world, fault.node, False, in_brief=True) if summary.takes_node_out else None
            by_action[f"{summary.severity.capitalize()}: {action or 'The node is not cordoned.'}"].append(fault.node)
        count = len({node for nodes in by_action.values() for node in nodes})
        steps = [summary.step for _, summary in sample if summary.step]
        need = strongest(steps).need if steps else told.need if told else "none"
        now = Told(
            severity=notification.severity,
            need=need,
            needing=sum(any(each.need == need and not each.ended for each in fault.symptoms) for fault in faults),
            nodes=count,
            most=max(count, told.most if told else 0),
            latest=max(_onset(self._symptoms(fault)) for fault in faults),
            in_service=sum(summary.takes_jobs for _, summary in pairs),
            given_up=sum(summary.needs_person for _, summary in pairs),
            began=told.began if told else min(summary.opened for _, summary in pairs),
        )
        is_news = not told or _has_changed(told, now)
        scope = scope_of(faults, (node.labels for name, node in world.state.nodes.items() if name != FLEET))
        outbreak = Outbreak(kind=kind_of(self._wave), scope=scope, nodes=by_action, over=now.most - count)
        whole = {
            "fault": self._wave,
            "outbreak": outbreak,
            "opened": datetime.fromtimestamp(now.began, UTC),
            "next_step": step_for_outbreak(strongest(steps).next_step) if steps else notification.next_step,
            "owners": [owner for _, summary in sample for owner in summary.owners],
            "flapping": False,
            "needs_person": False,
        }
        return self._update(self._wave, keys, notification.model_copy(update=whole), told, now, is_news)

    def _update(
        self, subject: str, keys: list[str], notification: Notification, told: Told | None, now: Told, is_news: bool
    ) -> Update:
        key, over = told_key(subject, self._receiver), notification.status == "resolved"
        if told is None or (not over and SEVERITIES.index(now.severity) > SEVERITIES.index(told.severity)):
            # In a thread, few would see that it has become worse.
            notification.status = "resolved" if over else "opened"
            return Update(keys, notification, "post", told={key: None if over else now})
        now.thread, now.text = told.thread, told.text
        update = Update(keys, notification, "reply", told.thread, {key: None if over else now})
        if not (over or is_news):
            can_edit = self._world.settings.receivers[self._receiver].can_edit and told.thread
            update.how = "edit" if can_edit and told.text not in (None, update.checksum) else "none"
        return update


_GIST = ("severity", "need", "service", "one_off", "remedy")
_FROM_CAUSE = ("incident", "rule", "gpu", "component", "event_type", "blame")


def _remedy(summary: Summary, told: Told | None) -> str | None:
    """Each rung is news when it begins and when it has worked, and so is giving up. The waits between them are not."""
    if (ladder := summary.ladder) is None:
        return None
    if ladder.stage == "waiting":
        return told.remedy if told else "waiting"
    return f"{remedy_text.word(ladder)} {len(ladder.attempts)} {ladder.attempts[-1].step if ladder.attempts else ''}"


def _onset(symptoms: list[Symptom]) -> float:
    return min(each.opened for each in [each for each in symptoms if each.is_failure] or symptoms)


def _has_changed(told: Told, now: Told) -> bool:
    """Each way in which an outbreak gets worse is news. Nodes that recover are not, until few are left."""
    needs = get_args(Need)
    if now.severity != told.severity or needs.index(now.need) > needs.index(told.need):
        return True
    is_worse = now.nodes > told.nodes or now.latest > told.latest or now.in_service > told.in_service
    is_worse |= now.given_up > told.given_up
    is_worse |= now.need == told.need and now.needing > told.needing
    # As at the end of a network outage.
    is_first_out = told.in_service == told.nodes and now.in_service < now.nodes
    return is_worse or is_first_out or now.nodes < MANY <= told.nodes
