"""Renders notifications as text, once for all receivers. The result is plain text, for each receiver to escape.

A message is made to fit by shortening long texts and lists. The counts are never cut.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from gpu_watchdog.model.actions import Notification, Outbreak
from gpu_watchdog.model.events.base import SEVERITIES
from gpu_watchdog.model.snapshot import Owner
from gpu_watchdog.model.subjects import FLEET
from gpu_watchdog.model.text import fold, format_duration, listing, one_line, plural, stamp

_WIDTHS = (1000, 700, 500, 350, 250, 170, 120, 80, 50, 30)
_IN_FULL = 4
_STATUSES = ("opened", "updated", "resolved")
_WORST_FIRST = ("critical", "warning", "info", "resolved")
_SEE_STATUS = "For all that is open, run: gpu-watchdog status"
_FLAPS = "It keeps coming back, so it counts as over only once it has stayed away for longer."

_REQUEUED = (
    "The hardware failed, not your code. "
    "These jobs are requeued, and will start again by themselves: do not submit them again."
)
_VERDICTS = {
    "hardware": "The hardware failed, not your code. Results since then may be wrong: "
    "restart from your last good checkpoint, on another node.",
    "application": "This points to your code, not the hardware. "
    "Look for a bad memory access or a failed kernel in the job's output; compute-sanitizer can find it.",
    "network": "The network failed, not your code. A job that spans nodes may hang or fail; if so, restart it. "
    "Its results so far are not affected.",
    "slowness": "This can slow your job, but does not affect its results.",
    "unknown": "It is not known whether the hardware or your code failed. "
    "Check the job's output, and tell the cluster's operators if it happens again.",
}


@dataclass(frozen=True)
class Message:
    title: str
    paragraphs: list[str]

    @property
    def body(self) -> str:
        return "\n\n".join(self.paragraphs)


def word(
    batch: Sequence[Notification], *, for_owner: bool = False, fits: Callable[[Message], bool] = lambda _: True
) -> Message:
    """The fullest wording that `fits`, or failing that the shortest."""
    for width in _WIDTHS:
        if fits(message := _Writer(width, for_owner).message(batch)):
            break
    return message


def worst(batch: Sequence[Notification]) -> str:
    """The highest severity of what is still wrong, or `resolved`."""
    ended = {each.incident for each in batch if each.status == "resolved"}
    severities = (each.severity for each in batch if each.incident not in ended)
    return max(severities, key=SEVERITIES.index, default="resolved")


@dataclass(frozen=True)
class _Writer:
    width: int
    """The most characters that one text from outside may take. Lists take a multiple of it."""
    for_owner: bool

    def message(self, batch: Sequence[Notification]) -> Message:
        """What is open comes first. What came and went before anyone heard of it is only counted."""
        batch = _without_missed_openings(batch)
        news, missed = [each for each in batch if not each.missed], [each for each in batch if each.missed]
        if len(batch) == 1:
            return Message(self._title(batch[0]), self._in_full(batch[0]))
        if not news:
            return Message(f"Already over: {len(missed):,}{_on_nodes(missed)}", [self._digest(missed)])
        news.sort(key=lambda each: (_WORST_FIRST.index(worst([each])), not each.outbreak))
        message = Message(self._title(news[0]), self._in_full(news[0])) if len(news) == 1 else self._several(news)
        return Message(message.title, [*message.paragraphs, self._digest(missed)]) if missed else message

    def _several(self, batch: list[Notification]) -> Message:
        counts = Counter[str](each.status for each in batch)
        statuses = ", ".join(f"{counts[status]:,} {status}" for status in _STATUSES if counts[status])
        lead = "Your jobs" if self.for_owner else worst(batch).capitalize()
        title = self._title(batch[0]) if batch[0].outbreak else f"{lead}: {statuses}{_on_nodes(batch)}"
        is_few = len(batch) <= _IN_FULL and self.width > _WIDTHS[-1]
        in_full = batch if is_few else [each for each in batch if each.outbreak][:_IN_FULL]
        paragraphs = ["\n".join([self._title(each), *self._in_full(each)]) for each in in_full]
        paragraphs[:1] = [text.removeprefix(f"{title}\n") for text in paragraphs[:1]]
        rest = [each for each in batch if not any(each is other for other in in_full)]
        return Message(title, paragraphs + (self._counted(rest) if rest else []))

    def _counted(self, batch: list[Notification]) -> list[str]:
        groups = _grouped(batch, lambda each: (each.status, each.rule, each.blame if self.for_owner else ""))
        groups.sort(key=lambda group: _WORST_FIRST.index(worst(group)))
        shown = groups[: min(self.width // 25, 8)]
        paragraphs = [self._group(group) for group in shown]
        if left := len(batch) - sum(map(len, shown)):
            paragraphs.append(f"And {left:,} more, counted above.")
        if len(groups) > 1:
            paragraphs.insert(0, self._totals(batch))
        return paragraphs if self.for_owner else [*paragraphs, _SEE_STATUS]

    def _digest(self, missed: list[Notification]) -> str:
        lines = [f"These came and went before a message could be sent, from {stamp(min(e.opened for e in missed))}:"]
        groups = _grouped(missed, lambda each: each.rule)
        lines += [f"{self._cut(same[0].rule)} ({len(same):,}): {self._nodes(same, 8)}" for same in groups[:_IN_FULL]]
        others = sum(map(len, groups[_IN_FULL:]))
        return "\n".join([*lines, f"And {others:,} more."] if others else lines)

    def _title(self, one: Notification) -> str:
        place = self._cut(_node(one)) + (f" GPU {one.gpu.index}" if one.gpu and one.gpu.index is not None else "")
        place += f" {self._cut(one.component.label())}" if one.component else ""
        if self.for_owner:
            over = one.status == "resolved"
            return f"The problem on {place} is over" if over else f"A problem on {place} affects your work"
        lead = {"opened": one.severity.capitalize(), "updated": "Update", "resolved": "Resolved"}[one.status]
        lead = "Needs a person" if one.needs_person else lead
        if outbreak := one.outbreak:
            place = self._cut(outbreak.scope) if outbreak.nodes else plural(outbreak.over, "node")
        return f"{'Already over' if one.missed else lead}: {self._cut(one.rule)} on {place}"

    def _in_full(self, one: Notification) -> list[str]:
        over = one.status == "resolved"
        what = self._what(one)
        if self.for_owner:
            return _paragraphs([f"Was: {what}" if over else what, self._when(one), *self._to_owner([one])])
        if one.outbreak:
            return self._outbreak(one, one.outbreak)
        labels = self._list(f"{name}={value}" for name, value in one.labels.items())
        return _paragraphs(
            [f"Was: {what}" if over else what, self._cut(one.action), self._affected([one]), _FLAPS * one.flapping],
            [self._next(one), self._cut(one.ends)],
            [self._symptoms(one), *(f"Card: {self._cut(card)}" for card in one.cards)],
            [" · ".join(filter(None, (self._when(one), labels)))],
        )

    def _outbreak(self, one: Notification, outbreak: Outbreak) -> list[str]:
        if not outbreak.nodes:
            return _paragraphs([f"It is over on all of them. The last was {self._what(one)}"], [self._when(one)])
        lines = [
            f"{self._cut(action).removesuffix('.')} ({len(nodes):,}): {self._folded(nodes, len(outbreak.nodes))}"
            for action, nodes in sorted(outbreak.nodes.items())[:6]
        ]
        return _paragraphs(
            [*lines, f"It is over on {outbreak.over:,} more." * bool(outbreak.over)],
            [f"For example, {self._what(one)}", self._symptoms(one), self._affected([one])],
            [self._next(one)],
            [f"{self._when(one)} · {_SEE_STATUS}"],
        )

    def _group(self, group: list[Notification]) -> str:
        first = group[0]
        severity = "" if first.status == "resolved" else f" ({worst(group)})"
        lines = [f"{self._cut(first.rule)}{severity}: {len(group):,} {first.status}{_on_nodes(group)}"]
        by_action = _grouped(group, lambda each: each.action)
        # The rarest first: the 50 nodes that were cordoned matter more than the 950 that wait.
        shown = by_action[:3][::-1] if len(group) > 1 or first.action else []
        for same in shown:
            action = f"{self._action(same[0])} ({len(same):,})" if same[0].action or len(by_action) > 1 else "Nodes"
            lines.append(f"{action}: {self._nodes(same, len(shown))}")
        if others := [each for same in by_action[3:] for each in same]:
            lines.append(f"Other actions ({len(others):,}): {self._nodes(others, 4)}")
        lines.append(("For example, " if len(group) > 1 else "") + self._what(first))
        lines += self._to_owner(group) if self.for_owner else [self._affected(group), self._next(first)]
        return "\n".join(filter(None, lines))

    def _totals(self, batch: Sequence[Notification]) -> str:
        def tally(texts: Iterable[str]) -> str:
            counts = Counter(texts).most_common()
            return listing(((f"{text} ({count:,})", count) for text, count in counts), self.width * 2)

        rules = f"By rule: {tally(self._cut(each.rule) for each in batch)}"
        acted = any(each.action for each in batch)
        return f"{rules}\nBy action: {tally(map(self._action, batch))}" if acted else rules

    def _to_owner(self, group: Sequence[Notification]) -> list[str]:
        """`owners` is left out: it lists everybody's processes."""
        jobs = self._list(job for each in group for job in each.jobs)
        advice = "There is nothing more for you to do." if group[0].status == "resolved" else _VERDICTS[group[0].blame]
        requeued = self._list(job for each in group for job in each.requeued)
        if requeued and all(each.requeued == each.jobs for each in group):
            return [f"Your jobs: {jobs}", _REQUEUED]
        return [jobs and f"Your jobs: {jobs}", advice, requeued and f"Already requeued, so do not restart: {requeued}"]

    def _what(self, one: Notification) -> str:
        if (gpu := one.gpu) and one.message.startswith(f"GPU {gpu.index} "):
            card = ", ".join(filter(None, (gpu.sku, gpu.pci)))
            return f"{self._cut(_node(one))}: {self._cut(one.message)}" + (card and f" · {self._cut(card)}")
        place = f"{_node(one)}, {gpu.label()}" if gpu else _node(one)
        return f"{self._cut(place)}: {self._cut(one.message)}"

    def _when(self, one: Notification) -> str:
        since = stamp(one.opened)
        if one.status == "resolved":
            return f"Lasted {format_duration((one.time - one.opened).total_seconds())} from {since}"
        return f"{'At' if one.one_off else 'Since'} {since}"

    def _affected(self, group: Sequence[Notification]) -> str:
        work = self._list(_work(one, each.pods) for each in group if each.status != "resolved" for one in each.owners)
        return work and f"Affected: {work}"

    def _symptoms(self, one: Notification) -> str:
        symptoms = listing(((self._cut(text), 1) for text in one.symptoms), self.width, "; ")
        return symptoms and f"Symptoms: {symptoms}"

    def _next(self, one: Notification) -> str:
        return f"Next: {self._cut(one.next_step)}" if one.next_step and one.status != "resolved" else ""

    def _action(self, one: Notification) -> str:
        return self._cut(one.action).removesuffix(".") or "No action"

    def _nodes(self, group: Sequence[Notification], share: int) -> str:
        return self._folded([_node(each) for each in group], share)

    def _folded(self, nodes: Iterable[str], share: int) -> str:
        return listing(fold(one_line(node, 253) for node in nodes), self.width * 2 // share)

    def _list(self, texts: Iterable[str]) -> str:
        return listing(((self._cut(text), 1) for text in dict.fromkeys(texts)), self.width // 2)

    def _cut(self, text: str | None) -> str:
        return one_line(text or "", self.width)


def _without_missed_openings(batch: Sequence[Notification]) -> list[Notification]:
    """An incident that both opens and ends in the batch is left with its end alone."""
    ended = {each.incident for each in batch if each.status == "resolved"}
    missed = ended & {each.incident for each in batch if each.status == "opened"}
    kept = (each for each in batch if each.incident not in missed or each.status == "resolved")
    return [each.model_copy(update={"missed": True}) if each.incident in missed else each for each in kept]


def _grouped(batch: Sequence[Notification], key: Callable[[Notification], object]) -> list[list[Notification]]:
    """The largest group first."""
    groups = defaultdict(list)
    for each in batch:
        groups[key(each)].append(each)
    return sorted(groups.values(), key=len, reverse=True)


def _paragraphs(*paragraphs: list[str]) -> list[str]:
    return ["\n".join(filter(None, lines)) for lines in paragraphs if any(lines)]


def _node(one: Notification) -> str:
    return "the fleet" if one.node == FLEET else one.node


def _on_nodes(batch: Sequence[Notification]) -> str:
    nodes = {node for each in batch for node in each.nodes} - {FLEET}
    if len(nodes) == 1:
        return f" on {one_line(nodes.pop(), 64)}"
    return f" on {plural(len(nodes), 'node')}" if nodes else ""


def _work(owner: Owner, pods: dict[str, str]) -> str:
    if owner.slurm_job:
        what = f"Slurm job {owner.slurm_job}"
    elif owner.pod_uid:
        # A container's user does not identify a person.
        return f"pod {pods.get(owner.pod_uid, owner.pod_uid)}"
    else:
        what = f"{owner.process or 'process'} (pid {owner.pid})"
    return f"{what} of {owner.user}" if owner.user else what
