"""Cordons, releases and drains Kubernetes nodes. Every write is conditional on the node being as it was last read."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from typing import Any, Literal

from lightkube import ApiError
from lightkube.models.core_v1 import EventSource, ObjectReference
from lightkube.models.meta_v1 import ObjectMeta
from lightkube.resources.core_v1 import Event, Node

from gpu_watchdog.logs import log
from gpu_watchdog.model.actions import ActionError, CordonOwner, Diagnosis, DrainScope, Job, UnknownNodeError
from gpu_watchdog.model.remedies import GpuWork
from gpu_watchdog.model.snapshot import Owner
from gpu_watchdog.model.text import one_line
from gpu_watchdog.schedulers.kubernetes import Settings
from gpu_watchdog.schedulers.kubernetes.connection import connect, explained, is_gone
from gpu_watchdog.schedulers.kubernetes.deferred_writes import DeferredWrites
from gpu_watchdog.schedulers.kubernetes.free_nodes import FreeNodes
from gpu_watchdog.schedulers.kubernetes.marks import OPERANDS, Marks, Patch
from gpu_watchdog.schedulers.kubernetes.pods import Workload, evict, jobs_of, pods_on
from gpu_watchdog.schedulers.kubernetes.rights import check_rights

PAGE = 500
MAX_CONFLICTS = 5

# lightkube puts a name into the path and into selectors as it is.
_NAME = re.compile(r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?")


class Kubernetes:
    def __init__(
        self, settings: Settings, fleet: str, clock: Callable[[], datetime] = lambda: datetime.now(UTC)
    ) -> None:
        self._settings = settings
        self._clock = clock
        self._marks = Marks(settings, fleet)
        self.free_nodes = FreeNodes(self._marks)
        self._deferred = DeferredWrites()
        self._client = connect(settings, self._marks.manager)

    async def survey(self) -> dict[str, CordonOwner]:
        """The server does the filtering, so nodes in service are never sent."""
        owners: dict[str, CordonOwner] = {}
        with explained():
            for nodes in (
                self._client.list(Node, fields={"spec.unschedulable": "true"}, chunk_size=PAGE),
                self._client.list(Node, labels={self._marks.label: "true"}, chunk_size=PAGE),
            ):
                async for node in nodes:
                    if node.metadata and node.metadata.name:
                        owners[node.metadata.name] = self._marks.owner(node)
        return {name: owner for name, owner in owners.items() if owner != "free"}

    async def inspect(self, node: str, held: bool = False) -> CordonOwner:
        with explained():
            return self._marks.owner(await self._get(node))

    async def identify(self, node: str) -> str | None:
        with explained():
            return ((await self._get(node)).metadata or ObjectMeta()).uid

    async def cordon(
        self, node: str, cordon_id: str, reason: str, held: bool = False
    ) -> Literal["ours", "foreign", "lifted"]:
        reason = one_line(reason, 500)

        def plan(current: Node) -> Patch | None:
            owner = self._marks.owner(current)
            if owner == "foreign" or (owner == "lifted" and self._marks.read(current).id == cordon_id):
                return None
            return self._marks.cordon(current, cordon_id, reason)

        def plan_condition(current: Node) -> Patch | None:
            ours = self._marks.owner(current) == "ours"
            return self._marks.set_condition(current, reason, self._clock()) if ours else None

        with explained(), self._deferred.urgent():
            before, after = await self._change(Node, node, self.free_nodes.take(node) or await self._get(node), plan)
        if (owner := self._marks.owner(after)) == "free":
            raise ActionError("Kubernetes accepted the cordon but dropped it; is an admission webhook undoing it?")
        if owner != "ours":
            return owner

        async def write_status() -> None:
            if self._settings.condition:
                with _best_effort("condition", node):
                    await self._change(Node.Status, node, after, plan_condition)
            if self._marks.owner(before) != "ours":
                await self._announce(node, after, "Warning", "GPUWatchdogCordon", reason)

        await self._deferred.soon(node, write_status)
        return "ours"

    async def release(self, node: str, held: bool = False, rebooted: bool = False) -> Literal["free", "foreign"]:
        await self._deferred.finish(node)
        try:
            with explained():
                current = await self._get(node)
                self._marks.release(current)  # A mark that we cannot read stops the release before any of it is done.
                # The condition goes first: once the marks are gone, nothing would bring us back for it.
                _, current = await self._change(Node.Status, node, current, self._marks.remove_condition)
                before, after = await self._change(Node, node, current, self._marks.release)
        except UnknownNodeError:
            return "free"
        self.free_nodes.saw(after.to_dict())
        if self._marks.owner(before) == "ours":
            await self._announce(node, after, "Normal", "GPUWatchdogRelease", "Returned to service")
        return "foreign" if self._marks.owner(after) == "foreign" else "free"

    async def drain(self, node: str, scope: DrainScope) -> list[str] | None:
        return await self._evict(node, lambda pod: scope == "all" or pod.asks_for(self._settings.gpu_resources))

    async def drain_gpus(self, node: str, work: GpuWork) -> list[str] | None:
        uids = {owner.pod_uid for owner in work.owners}
        return await self._evict(node, lambda pod: pod.uid in uids)

    async def stop_clients(self, node: str) -> list[str] | None:
        with explained():
            _, after = await self._change(Node, node, await self._get(node), self._marks.stop_clients)
            if self._marks.owner(after) != "ours":
                return None
            pods = [pod for pod in await pods_on(self._client, node) if pod.runs_for.intersection(OPERANDS)]
        return [f"pod {pod.namespace}/{pod.name} ({'terminating' if pod.leaving else 'running'})" for pod in pods]

    async def restart_clients(self, node: str) -> None:
        with suppress(UnknownNodeError), explained():
            await self._change(Node, node, await self._get(node), self._marks.restart_clients)

    async def with_clients_stopped(self) -> list[str]:
        with explained():
            nodes = self._client.list(Node, labels={self._marks.paused: "true"}, chunk_size=PAGE)
            return [node.metadata.name async for node in nodes if node.metadata and node.metadata.name]

    async def reboot(self, node: str) -> bool:
        raise ActionError("Kubernetes cannot reboot a node", permanent=True)

    async def requeue(self, node: str, job: str, running: bool) -> bool:
        return False

    async def jobs(self, node: str, owners: Sequence[Owner]) -> list[Job]:
        if not (uids := {owner.pod_uid for owner in owners if owner.pod_uid}):
            return []
        with explained():
            return await jobs_of(self._client, _checked(node), uids, self._settings.owner_annotation)

    async def self_check(self) -> Diagnosis:
        return await check_rights(self._client, self._settings)

    async def close(self) -> None:
        await self._deferred.close()
        await self._client.close()

    async def _evict(self, node: str, chosen: Callable[[Workload], bool]) -> list[str] | None:
        if await self.inspect(node) != "ours":
            return None
        with explained():
            pods = [pod for pod in await pods_on(self._client, node) if pod.movable and chosen(pod)]
        failure, blocked = None, {}
        for pod in (pod for pod in pods if not pod.leaving):
            # Evictions cannot be conditional on the node, so this is how a person's uncordon stops the rest.
            if await self.inspect(node) != "ours":
                return None
            try:
                with explained():
                    if not await evict(self._client, pod):
                        blocked[pod.uid] = "kept by a disruption budget"
            except ActionError as error:
                if error.retry_after is not None:
                    raise
                # One pod that cannot be evicted must not keep the others on a broken GPU.
                failure = ActionError(f"cannot evict {pod.namespace}/{pod.name}: {error}")
        if failure:
            raise failure
        return [f"pod {pod.namespace}/{pod.name} ({blocked.get(pod.uid, 'terminating')})" for pod in pods]

    async def _get(self, name: str) -> Node:
        try:
            return await self._client.get(Node, _checked(name))
        except ApiError as error:
            raise UnknownNodeError("Kubernetes", name) if is_gone(error) else error from None

    async def _change(
        self, part: Any, name: str, node: Node, plan: Callable[[Node], Patch | None]
    ) -> tuple[Node, Node]:
        """Apply the plan, deciding afresh whenever someone else wrote first. Returns the node before and after."""
        for _ in range(MAX_CONFLICTS):
            if (patch := plan(node)) is None:
                return node, node
            try:
                return node, await self._client.patch(part, name, patch)
            except ApiError as error:
                if error.response.status_code != 409 and not is_gone(error):
                    raise
            node = await self._get(name)
        raise ActionError(f"the node changed {MAX_CONFLICTS} times between reading and writing it")

    async def _announce(self, name: str, node: Node, level: str, what: str, message: str) -> None:
        if not self._settings.events:
            return
        now = self._clock()
        uid = node.metadata.uid if node.metadata else None
        event = Event(
            # Events about a node, which has no namespace, belong in `default`.
            metadata=ObjectMeta(generateName="gpu-watchdog-", namespace="default"),
            involvedObject=ObjectReference(apiVersion="v1", kind="Node", name=name, uid=uid),
            source=EventSource(component=self._marks.manager),
            type=level,
            reason=what,
            message=message,
            count=1,
            firstTimestamp=now,
            lastTimestamp=now,
        )
        with _best_effort("Event", name):
            await self._client.create(event)


def _checked(name: str) -> str:
    if not _NAME.fullmatch(name):
        raise UnknownNodeError("Kubernetes", name)
    return name


@contextmanager
def _best_effort(what: str, node: str) -> Iterator[None]:
    """The node has already changed, and the caller must get that result, not this failure."""
    try:
        with explained():
            yield
    except ActionError as error:
        log.warning(f"could not write the node's {what}", node=node, error=str(error))
