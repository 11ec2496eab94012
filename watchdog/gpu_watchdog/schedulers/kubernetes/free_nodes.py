"""Remembers the nodes that are in service, so that a cordon needs no read of its own.

What is remembered may be out of date. The write names the version that it was planned on, so the server then refuses
it, and the node is read.
"""

import msgspec
from lightkube.resources.core_v1 import Node

from gpu_watchdog.schedulers.kubernetes.marks import Marks
from gpu_watchdog.schedulers.kubernetes.mirror import Json


class FreeNodes:
    def __init__(self, marks: Marks) -> None:
        self._marks = marks
        self._outlines: dict[str, bytes] = {}

    def saw(self, node: Json, exists: bool = True) -> None:
        name = node["metadata"]["name"]
        if exists and (outline := self._marks.outline(node)):
            self._outlines[name] = msgspec.json.encode(outline)
        else:
            self._outlines.pop(name, None)

    def take(self, name: str) -> Node | None:
        outline = self._outlines.pop(name, None)
        return msgspec.json.decode(outline, type=Node) if outline else None

    def clear(self) -> None:
        self._outlines.clear()
