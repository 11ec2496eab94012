"""Decides whose drain a Slurm node has.

The state says whether a node is out, and the reason says who took it out. Our mark is in the reason, which Slurm
replaces when it refuses a node's registration, and for `scontrol reboot reason=...`. Slurm 22.05 erases it at a
power-up, and drops the drain itself when a reboot times out. None of these takes a drain from us.
"""

import re
from typing import Literal, NamedTuple

from gpu_watchdog.model.text import one_line
from gpu_watchdog.schedulers.slurm.nodes import OUT_OF_SERVICE, NodeRecord

_PREFIX = "gpu-watchdog: "
_ADDITIONS = re.compile(r"( : (not responding|reboot issued|reboot timed out))*\Z", re.IGNORECASE)
_COMPLAINT = (
    r"gres/\S+ (count reported lower than configured|count too low|(count|type) changed and jobs are using them"
    r"|type \S+ reported but not configured)( \(\d+ (<|!=) \d+\))?"
    r"|Low (socket\*core\*thread count|CPUs|TmpDisk|RealMemory( \(reported:[^()]*\))?)"
    r"|CoreSpec differ|Node unexpectedly rebooted"
)
# What Slurm finds wrong with a node that registers. The reason outlasts the INVALID_REG flag.
_COMPLAINTS = re.compile(rf"({_COMPLAINT})(, ({_COMPLAINT}))*")


class _Seen(NamedTuple):
    reason: str
    rebooting: bool


class Ownership:
    def __init__(self, fleet: str) -> None:
        self._fleet = fleet
        # Marked at both ends, so that a reason that a person has added to is theirs.
        self._mark = re.compile(rf"{_PREFIX}.* \[{re.escape(fleet)}\]")
        self._last_ours: dict[str, _Seen] = {}

    def mark(self, reason: str) -> str:
        # Scripts around Slurm split its output at | and =, and scontrol strips quotes.
        words = " ".join(re.sub(r"""[|="'\\\[\]]""", " ", one_line(reason, 120)).split())
        return f"{_PREFIX}{words} [{self._fleet}]"

    def is_marked(self, node: NodeRecord) -> bool:
        return bool(self._mark.fullmatch(_split(node.reason)[0]))

    def restored_mark(self, node: NodeRecord) -> str:
        """Our mark without what Slurm has added to it, or a new one if Slurm has replaced it."""
        return _split(node.reason)[0] if self.is_marked(node) else self.mark("see gpu-watchdog explain")

    def is_ours_or_slurms(self, node: NodeRecord) -> bool:
        """Whether no person wrote the reason. Nobody can set a node DOWN without writing one."""
        return not node.reason or self.is_marked(node) or bool(_COMPLAINTS.fullmatch(_split(node.reason)[0]))

    def of(self, node: NodeRecord, held: bool = False) -> Literal["free", "ours", "foreign"]:
        if not node.states & OUT_OF_SERVICE:
            self._last_ours.pop(node.name, None)
            return "free"
        timed_out = held and self.is_marked(node) and node.reason.endswith(" : reboot timed out")
        drained = "DRAIN" in node.states or timed_out
        if drained and (self.is_marked(node) or (held and self._slurm_replaced_our_mark(node))):
            self._last_ours[node.name] = _Seen(_split(node.reason)[0], node.rebooting)
            return "ours"
        return "foreign"

    def _slurm_replaced_our_mark(self, node: NodeRecord) -> bool:
        reason, additions = _split(node.reason)
        last = self._last_ours.get(node.name)
        # Nobody can drain a node without a reason.
        if not reason or _COMPLAINTS.fullmatch(reason) or (last and reason == last.reason):
            return True
        # Slurm ignores a second request to reboot, so a reason that is newer than the first one is a person's.
        if (last and last.rebooting) or _PREFIX in reason:
            return False
        return "REBOOT_REQUESTED" in node.states or "reboot issued" in additions.lower()


def _split(reason: str) -> tuple[str, str]:
    """The reason as it was set, and what Slurm has appended to it."""
    written = _ADDITIONS.sub("", reason)
    return written, reason[len(written) :]
