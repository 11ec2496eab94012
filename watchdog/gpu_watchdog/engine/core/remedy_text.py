"""A node's ladder as sentences, for notifications and views."""

from collections.abc import Sequence

from gpu_watchdog.model.remedies import Attempt
from gpu_watchdog.model.state import Ladder

MENDING = "Nothing for now. The watchdog is mending the node, and will say so if it needs a person."
REPAIR = "Have the machine checked, and replace the faulty part. To try the remedies again: gpu-watchdog remediate"


def word(ladder: Ladder) -> str:
    """The same for every node that has come as far."""
    if ladder.is_busy:
        return "being mended"
    return {
        "waiting": "waiting to be mended",
        "probation": "mended",
        "exhausted": "needs a person",
        "simulated": "would be mended",
    }[ladder.stage]


def progress(ladder: Ladder) -> str:
    """What has been tried, and what is happening now."""
    earlier = ladder.attempts[:-1] if ladder.is_busy or ladder.stage == "simulated" else ladder.attempts
    step = ladder.attempts[-1].in_words() if ladder.attempts else ""
    now = {
        "waiting": _waiting(ladder),
        "drain": f"The watchdog will {step}, once the jobs in the way have left.",
        "act": f"The watchdog has begun to {step}.",
        "boot": f"The watchdog has begun to {step}, and waits for the node to come back.",
        "verify": f"The watchdog is verifying the node, after the step to {step}.",
        "probation": "",
        "exhausted": f"The node needs a person: {ladder.waits_for}.",
        "simulated": f"The watchdog would {step}, but it is in a dry run.",
    }[ladder.stage]
    return " ".join(filter(None, (now, tried(earlier))))


def _waiting(ladder: Ladder) -> str:
    if ladder.hindered:
        return f"No remedy can start: {ladder.waits_for}."
    called_off = f"The remedy was called off: {ladder.called_off}. " * bool(ladder.called_off)
    return f"{called_off}The watchdog will try to mend the node if its fault lasts."


def tried(attempts: Sequence[Attempt]) -> str:
    return " ".join(map(_result, attempts))


def _result(attempt: Attempt) -> str:
    result = {"verified": "worked", "failed": "failed", None: "is not verified"}[attempt.outcome]
    detail = attempt.detail.removesuffix(".") if attempt.outcome else ""
    drained = f" Asked to leave for it: {attempt.drained}." * bool(attempt.drained)
    return f"The step to {attempt.in_words()} {result}{': ' * bool(detail)}{detail}.{drained}"
