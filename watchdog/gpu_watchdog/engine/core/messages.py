"""Plans one round of a receiver's worker: which updates go in which message, and in what order."""

from collections.abc import Iterator
from dataclasses import dataclass

from gpu_watchdog.config.engine import OWNER
from gpu_watchdog.engine.core import notices, updates
from gpu_watchdog.engine.core.inputs import Delivered
from gpu_watchdog.engine.core.updates import Update
from gpu_watchdog.engine.core.world import World
from gpu_watchdog.model.actions import Notification
from gpu_watchdog.model.events.base import SEVERITIES

MAX_BATCH = 5000
MAX_THREADS = 3
# A pager takes one fault in a message, and a new one must not wait behind hundreds.
_MAX_MESSAGES = 10


@dataclass
class Message:
    updates: list[Update]
    thread: str | None = None

    @property
    def batch(self) -> list[Notification]:
        return [update.notification for update in self.updates]

    def outcomes(
        self, thread: str | None = None, *, folded: bool = False, refused: bool = False
    ) -> Iterator[Delivered]:
        """In parts, since each notice becomes an event."""
        told = {key: now for each in self.updates for key, now in each.sent(thread, len(self.updates)).items()}
        # What never arrived covers nothing that follows.
        told = {key: now for key, now in told.items() if not (refused and now)}
        actions = {key: each.notification.action for each in self.updates for key in each.notices}
        keys = list(actions)
        for start in range(0, len(keys) or bool(told), MAX_BATCH):
            yield Delivered(keys[start : start + MAX_BATCH], thread, actions, told, folded, refused)


@dataclass
class Round:
    messages: list[Message]
    folded: Message
    """They are no news, and at most edit an earlier message."""
    left_out: Message
    """The receiver cannot pass these on."""

    def __bool__(self) -> bool:
        return bool(self.messages or self.folded.updates or self.left_out.updates)


def due(world: World, receiver: str) -> dict[str | None, list[str]]:
    """The queued notices that may be sent, by address."""
    found: dict[str | None, list[str]] = {}
    by_fault = notices.takes_faults(world, receiver)
    for key in world.queues[receiver]:
        if notices.is_withheld(world.state, key):
            continue
        to = world.state.notices[key].to
        if (to is not None or receiver != OWNER) and not (by_fault and notices.is_early(world.state, key, world.now)):
            found.setdefault(to, []).append(key)
    return found


def plan(world: World, receiver: str, to: str | None = None) -> Round:
    settings, keys = world.settings.destinations[receiver], due(world, receiver).get(to, [])
    if notices.takes_faults(world, receiver):
        found = sorted(updates.by_fault(world, receiver, keys), key=_urgency)
    else:
        found = list(updates.by_incident(world, receiver, _open_first(world, keys)[:MAX_BATCH]))
    statuses = settings.left_out
    left_out = [each for each in found if each.notification.status in statuses]
    kept = [each for each in found if each.notification.status not in statuses]
    folded = [each for each in kept if each.how in ("edit", "none")]
    messages = _as_messages([each for each in kept if each.how in ("post", "reply")], settings.largest_batch)
    # A notice that several updates share stays queued until the last message, so that a failure loses none.
    taken: set[str] = set()
    for update in (*(each for message in reversed(messages) for each in message.updates), *folded, *left_out):
        update.notices = [key for key in update.notices if key not in taken]
        taken.update(update.notices)
    return Round(messages[:_MAX_MESSAGES], Message(folded), Message(left_out))


def _urgency(update: Update) -> tuple[bool, int]:
    return update.notification.status == "resolved", -SEVERITIES.index(update.notification.severity)


def _open_first(world: World, keys: list[str]) -> list[str]:
    """Of a backlog that takes several messages, nodes with an open incident go first. Each node's keep their order."""
    if len(keys) <= MAX_BATCH:
        return keys
    queued = {key: world.state.notices[key].notification for key in keys}
    still_open = {incident.id for incident in world.state.incidents.values()}
    urgent = {each.node for each in queued.values() if each.incident in still_open}
    return sorted(keys, key=lambda key: (queued[key].node not in urgent, queued[key].node))


def _as_messages(found: list[Update], largest: int) -> list[Message]:
    """One for each thread, unless that would be many. What came and went unseen is last, in one digest."""
    missed = [each for each in found if each.notification.missed]
    news = [each for each in found if not each.notification.missed]
    by_thread: dict[str | None, list[Update]] = {}
    for update in news:
        by_thread.setdefault(update.thread, []).append(update)
    if len(by_thread) > MAX_THREADS:
        by_thread = {None: news}
    parts = ((thread, own, start) for thread, own in by_thread.items() for start in range(0, len(own), largest))
    messages = [Message(own[start : start + largest], thread) for thread, own, start in parts]
    return [*messages, Message(missed)] if missed else messages
