"""The engine's state as sentences, for notifications and for `status`."""

import re
from collections.abc import Sequence

from gpu_watchdog.model.events.catalog import CATALOG, cleared_by
from gpu_watchdog.model.state import BY_HAND, HOLD, Cordon, Match, NodeState, State
from gpu_watchdog.model.subjects import FLEET
from gpu_watchdog.model.text import format_duration

FOREIGN = "cordoned by someone else"
OUTAGE = "network outage"
CORDONED = ("cordoned", FOREIGN, "cordoned, no incident", "release failing")
"""The words of `cordon_word` for a node that takes no jobs."""
NO_SCHEDULER = "The node is not cordoned: the watchdog has no scheduler."


def how_it_ends(matches: Sequence[Match], now: float) -> str:
    """What must still happen before all of them have ended, in order. It follows the word "ends"."""
    if manual := next((match for match in matches if match.policy.manual), None):
        if manual.policy.rule == BY_HAND:
            return f"once a remedy is verified, or when a person runs: gpu-watchdog release {manual.event.node}"
        return f"when a person runs: gpu-watchdog release {manual.event.node}"
    lasting = [match for match in matches if match.stage in ("waiting", "counted", "active")]
    cleared = [{_in_words(cleared_by(match.event.type)[0], match): 0} for match in lasting if match.condition_open]
    awaited = [{_in_words(kind, each): 0 for kind in each.policy.until} for each in lasting if each.awaits_event]
    # Whoever must reboot need not be told to reboot or reset.
    needed = [one for one in awaited + cleared if not any(other.keys() < one.keys() for other in awaited + cleared)]
    steps = list(dict.fromkeys(" or ".join(one) for one in needed))
    then = "; and then " if len(steps) > 1 else ", and then "
    steps = ["; ".join(steps)] if steps else []
    if probation := max((match.policy.probation for match in lasting), default=0):
        steps.append(f"the fault stays away for {format_duration(probation)}")
    elif dues := [match.due or now for match in matches if match.stage == "probation"]:
        steps.append(f"the fault stays away for {format_duration(max(dues) - now)} more")
    elif any(match.stage == "served" for match in matches):
        steps.append("the node's agent, and no other, is reading its GPUs")
    if any(match.overridden and match.check_failed for match in matches):
        steps.append("the node is cordoned again")
    checks = (each.policy.check for each in matches if each.check_failed or not each.overridden)
    steps += [f"the check {check} passes" for check in checks if check]
    return f"once {then.join(dict.fromkeys(steps))}" if steps else ""


def _in_words(event_type: str, match: Match) -> str:
    words = (event_type in CATALOG and CATALOG[event_type].ends_when) or f"the event {event_type} arrives"
    part = match.event.component
    return re.sub(f"the (GPU|{re.escape(part.kind)}|part)", lambda _: part.label(), words) if part else words


def service_word(node: NodeState) -> str | None:
    """What became of the cordon that the node's incidents ask for."""
    if node.is_missing:
        return "not in the scheduler" if node.presence == "deleted" else "created anew"
    if node.is_overridden and (node.cordon is None or node.cordon.phase == "releasing"):
        return "overridden"
    if node.cordon is None and (outages := {match.outage for match in node.matches if match.is_in_outage}):
        return OUTAGE if "confirmed" in outages else "waiting for other nodes"
    commands = {step.outcome for step in node.steps.values() if step.action == "run"}
    if node.cordon and node.cordon.phase == "reserved" and commands == {"dry_run"}:
        return "would run a command"
    return cordon_word(node.cordon) if node.cordon else None


def why_in_service(node: NodeState) -> str | None:
    """If the watchdog is not even trying to cordon the node."""
    if service_word(node) == "overridden" and {each.policy.rule for each in node.matches if each.overridden} == {HOLD}:
        return (
            "Someone put the node back in service, but it is still held. The watchdog cordons it again after its next"
            " reboot, driver reload or new fault. To end the hold, run gpu-watchdog release."
        )
    return {
        "overridden": "Someone put the node back in service, but its fault is still open. The watchdog cordons it"
        " again after its next reboot, driver reload or new fault. To overrule that, run gpu-watchdog release.",
        "waiting for other nodes": "The node is cordoned soon if its fault lasts, unless many nodes have the same.",
        OUTAGE: "The node is NOT cordoned: many nodes lost ports at once, so the fault is in the network, and the"
        " cordon budget is kept for other faults. To keep jobs off the node, run gpu-watchdog hold.",
        "not in the scheduler": "The node is NOT cordoned: the scheduler has deleted it.",
        "created anew": "The node is NOT cordoned: the scheduler has created it anew, and it may be another machine."
        " The watchdog has asked its agent.",
    }.get(service_word(node) or "")


def is_moot(state: State, cordon: Cordon | None) -> bool:
    """It waits for the budget, but there is no scheduler to carry it out anyway."""
    conditions = state.nodes[FLEET].conditions.values() if FLEET in state.nodes else ()
    return cordon is not None and cordon.phase == "waiting" and any(each.data.get("moot") for each in conditions)


def cordon_word(cordon: Cordon) -> str:
    if cordon.phase == "applying":
        return "cordoned" if cordon.announced else "cordon failing" if cordon.error else "cordoning"
    return {
        "waiting": "waiting for budget",
        "held": "cordoned",
        "releasing": "release failing" if cordon.error else "releasing",
        "simulated": "would cordon",
        "reserved": "running a command",
        "foreign": "cordoned by someone else",
        "failed": "cordon failed",
        "orphaned": "cordoned, no incident",
    }[cordon.phase]


def cordon_sentence(cordon: Cordon, resolved: bool, dry_run: bool = False) -> str:
    """No node is named, so that a message about many nodes can count equal sentences."""
    word = cordon_word(cordon)
    if dry_run and cordon.phase == "reserved":
        return "The watchdog would run the rule's command, but it is in a dry run."
    if dry_run and cordon.phase == "releasing":
        return "The node stays cordoned until the dry run is over."
    if resolved and word in ("cordoned", "would cordon"):
        return f"The node {'stays' if word == 'cordoned' else 'would stay'} cordoned for {cordon.rule}."
    if cordon.restored and word == "cordoned":
        return (
            "The node was put back in service soon after a reboot, power-down or driver reload, probably by a program,"
            " and is cordoned again. To overrule that, run gpu-watchdog release, or put it back once more."
        )
    return {
        "cordoned": "The node is cordoned and its jobs are asked to leave."
        if cordon.drain
        else "The node is cordoned: it gets no new jobs.",
        "cordoning": "The node is being cordoned.",
        "cordon failing": "The node is NOT cordoned yet: the scheduler failed; the watchdog is retrying.",
        "cordon failed": "The node is NOT cordoned: the scheduler does not know it.",
        "waiting for budget": "The node is NOT cordoned yet: the cordon budget is used up.",
        "releasing": "The node is being returned to service.",
        "release failing": "The node is still cordoned: the scheduler failed; the watchdog is retrying.",
        "would cordon": "The watchdog would cordon the node, but it is in a dry run or has no scheduler.",
        "running a command": "The rule's command was started. The node is not cordoned.",
        "cordoned by someone else": "Someone else already has the node out of service; that is left as it is.",
        "cordoned, no incident": "The node has an earlier watchdog cordon.",
    }[word]
