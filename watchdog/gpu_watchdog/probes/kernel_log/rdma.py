"""The messages with which an RDMA card's driver says that the card, or the module in its port, has failed.

Working cards print many alarming lines, on refused commands, the slot's power and their firmware's asserts. Those are
left out.
"""

from gpu_watchdog.probes.kernel_log.records import PCI, Form, Message, Record, first_match, pattern

_MLX5 = rf"mlx5_core {PCI}: (?:\w{{1,80}}:\d{{1,6}}:\(pid \d{{1,9}}\): )?"
_COMMAND = r"(?:cmd\[\d{1,3}\]: )?[\w ]{1,80}\(0x[0-9a-f]{1,8}\)(?: Async,)?"


def _mlx5(form: Form, level: str, text: str) -> Message:
    return Message("rdma", form, level, pattern(f"{_MLX5}(?:{text})"))


_MESSAGES = (
    _mlx5("line", "card", r"Fatal error \d{1,3} detected"),
    _mlx5("echo", "card", "device's health compromised"),
    _mlx5("detail", "card", "health recovery (?:failed|flow aborted)|Driver is in error state"),
    # Every command that is under way times out.
    _mlx5("detail", "card", rf"{_COMMAND} timeout\. Will cause a leak of a command resource"),
    _mlx5("line", "cable", r"Port module event\[error\]: module \d{1,3}, Cable error"),
    Message("rdma", "detail", "card", pattern(rf"efa {PCI}(?: \S{{1,64}})?: The device didn't send any completion")),
)


def record_of(message: str) -> Record | None:
    return first_match(_MESSAGES, message)
