"""Follows the engine's stored state for a reader who asks often.

It fetches only the parts written since its last reading, and decodes only the nodes that are asked for and
have changed.
"""

import json

from gpu_watchdog.bus.port import Bus
from gpu_watchdog.model.state import NodeState
from gpu_watchdog.store.state_store import Head, Lines, decode_line, read_lines, state_from
from gpu_watchdog.store.views import EngineView, leader_of, read_backlog


class StateMirror:
    def __init__(self) -> None:
        self._head = Head()
        self._leader: str | None = None
        self._lines: Lines = {}
        self._decoded: dict[bytes, tuple[bytes, str, NodeState]] = {}
        """For each node's key: its line, name and state."""

    async def catch_up(self, bus: Bus) -> None:
        self._head, record = await read_lines(bus, self._head, self._lines)
        self._leader = leader_of(self._head, record)

    def view(self, *nodes: str) -> EngineView:
        """Of the state, it has only these nodes."""
        keys = [(b"nodes", json.dumps(node).encode()) for node in nodes]
        state = state_from({key: self._lines[key] for key in keys if key in self._lines}, self._head.format)
        return EngineView(state, self._leader, 0)

    async def read_engine(self, bus: Bus) -> EngineView:
        """A node that has not changed is the same object as in the last reading, so nobody may edit it."""
        await self.catch_up(bus)
        earlier, self._decoded, stored_format = self._decoded, {}, self._head.format
        state = state_from({key: line for key, line in self._lines.items() if key[0] != b"nodes"}, stored_format)
        for (table, key), line in self._lines.items():
            if line and table == b"nodes":
                if (node := earlier.get(key)) is None or node[0] != line:
                    node = line, *decode_line("nodes", NodeState, key, line, stored_format)
                self._decoded[key], state.nodes[node[1]] = node, node[2]
        return EngineView(state, self._leader, await read_backlog(bus, self._head))
