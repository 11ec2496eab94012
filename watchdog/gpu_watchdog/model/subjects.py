"""Where an event goes on the bus: `<channel>.<node>.<type>`, below the fleet's prefix."""

import re
from typing import Literal
from urllib.parse import unquote

Channel = Literal["events", "decisions", "commands"]

FLEET = "_fleet"
"""Stands in for the node in events about no single node. No host name starts with an underscore."""
_UNSAFE = re.compile(r"[^A-Za-z0-9_-]")


def escape(node: str) -> str:
    """Make a node name one subject token. `=` marks an escape because record keys allow it and `%` they do not."""
    return _UNSAFE.sub(lambda found: "".join(f"={byte:02X}" for byte in found[0].encode()), node)


def unescape(token: str) -> str:
    return unquote(token.replace("=", "%"))


def subject_for(channel: Channel, node: str, event_type: str) -> str:
    return f"{channel}.{escape(node)}.{event_type}"
