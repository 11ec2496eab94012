"""Which GPUs Kubernetes advertises, and which pods hold them. Only the nodes that changed are worked out again."""

from fnmatch import fnmatchcase
from functools import lru_cache

from lightkube.resources.core_v1 import Node, Pod

from gpu_watchdog.concurrent_calls import gather_all
from gpu_watchdog.model.allocations import Allocation
from gpu_watchdog.schedulers.kubernetes import Settings
from gpu_watchdog.schedulers.kubernetes.connection import connect, explained
from gpu_watchdog.schedulers.kubernetes.free_nodes import FreeNodes
from gpu_watchdog.schedulers.kubernetes.mirror import Json, Mirror
from gpu_watchdog.schedulers.kubernetes.pools import Holding, read_node, read_pod, with_claims

# A pod holds its GPUs from when it is bound until it has ended, also while it is starting or terminating.
_HOLDING = "spec.nodeName!=,status.phase!=Succeeded,status.phase!=Failed"


class KubernetesAllocations:
    def __init__(self, settings: Settings, free_nodes: FreeNodes | None = None) -> None:
        self._free_nodes = free_nodes
        self._client = connect(settings, "gpu-watchdog")
        self._is_gpu = lru_cache(1024)(lambda name: any(fnmatchcase(name, each) for each in settings.gpu_resources))
        self._owner_annotation = settings.owner_annotation
        self._node_labels = settings.node_labels
        self._node_mirror = Mirror(self._client, Node, None, self._node_changed)
        self._pod_mirror = Mirror(self._client, Pod, _HOLDING, self._pod_changed)
        self._nodes: dict[str, Allocation] = {}
        self._pods: dict[str, dict[str, Holding]] = {}
        self._joined: dict[str, Allocation] = {}

    async def read(self) -> dict[str, Allocation]:
        both = self._node_mirror.catch_up(self._forget_nodes), self._pod_mirror.catch_up(self._forget_pods)
        with explained():
            await gather_all(both)
        self._joined = {
            name: self._joined.get(name) or with_claims(node, self._pods.get(name, {}).values())
            for name, node in self._nodes.items()
        }
        return dict(self._joined)

    async def close(self) -> None:
        await self._client.close()

    def _node_changed(self, node: Json, exists: bool) -> None:
        name = node["metadata"]["name"]
        self._joined.pop(name, None)
        if self._free_nodes:
            self._free_nodes.saw(node, exists)
        if exists:
            self._nodes[name] = read_node(node, self._is_gpu, self._node_labels)
        else:
            self._nodes.pop(name, None)

    def _pod_changed(self, pod: Json, exists: bool) -> None:
        if not (holding := read_pod(pod, self._is_gpu, self._owner_annotation)):
            return
        self._joined.pop(holding.node, None)
        on_node = self._pods.setdefault(holding.node, {})
        on_node[uid := pod["metadata"]["uid"]] = holding
        if not exists:
            del on_node[uid]
        if not on_node:
            del self._pods[holding.node]

    def _forget_nodes(self) -> None:
        self._nodes.clear()
        if self._free_nodes:
            self._free_nodes.clear()

    def _forget_pods(self) -> None:
        self._pods.clear()
        self._joined.clear()
