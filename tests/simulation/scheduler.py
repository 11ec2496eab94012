"""A scheduler's nodes. On Kubernetes our mark outlasts an uncordon and a node has an id; on Slurm neither is so."""

from dataclasses import dataclass

from gpu_watchdog.model.actions import UnknownNodeError
from gpu_watchdog.model.allocations import FORMAT, Allocation, Pool


@dataclass
class Node:
    id: str | None
    owner: str = "free"
    mark: str | None = None
    jobs: int = 2
    presence: str = "up"
    put_back: int = 0
    """How often someone has undone our cordon."""
    clients_stopped: bool = False


class Scheduler:
    def __init__(self, new_id, like_kubernetes):
        self.nodes, self._new_id, self.like_kubernetes = {}, new_id, like_kubernetes

    def create(self, name):
        self.nodes[name] = Node(self._new_id() if self.like_kubernetes else None)

    def uncordon(self, name):
        if (node := self.nodes.get(name)) and node.owner in ("ours", "foreign"):
            node.put_back += node.owner == "ours" or node.mark is not None
            node.owner, node.jobs = "lifted" if node.mark and self.like_kubernetes else "free", 2

    def power_down(self, name):
        """Returns the node, if that was done. Only Slurm does it, and it lifts any drain on the way."""
        if self.like_kubernetes or not (node := self.nodes.get(name)):
            return None
        node.owner, node.presence = "free", "off"
        return node

    def take_out(self, name):
        if (node := self.nodes.get(name)) and node.owner != "ours":
            node.owner = "foreign"

    def listed(self):
        pools = [Pool("gpu", 2, 2)]
        return {
            name: Allocation(FORMAT, node.owner in ("ours", "foreign"), pools=pools, id=node.id, presence=node.presence)
            for name, node in self.nodes.items()
        }

    def _node(self, name):
        if name not in self.nodes:
            raise UnknownNodeError("The scheduler", name)
        return self.nodes[name]

    # What the engine calls, as in model/actions.py.

    async def inspect(self, name, held=False):
        return self._node(name).owner

    async def identify(self, name):
        return self._node(name).id

    async def cordon(self, name, cordon_id, reason, held):
        node = self._node(name)
        if node.owner != "foreign" and (node.owner, node.mark) != ("lifted", cordon_id):
            node.owner, node.mark = "ours", cordon_id
        return node.owner

    async def release(self, name, held, rebooted):
        if (node := self.nodes.get(name)) is None:
            return "free"
        node.owner, node.mark, node.jobs = "foreign" if node.owner == "foreign" else "free", None, 2
        return node.owner

    async def drain(self, name, scope):
        node = self._node(name)
        left, node.jobs = node.jobs, max(node.jobs - 1, 0)
        return ["a job"] * left

    async def with_clients_stopped(self):
        return []
