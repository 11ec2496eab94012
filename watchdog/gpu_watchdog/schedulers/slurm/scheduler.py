"""Drains, reboots and undrains Slurm nodes through `scontrol`.

Slurm has no conditional update and a drain overwrites the reason, so nothing is written without a read just before it.
"""

import os
import re
from collections.abc import Sequence
from typing import Literal

from gpu_watchdog.model.actions import ActionError, CordonOwner, Diagnosis, DrainScope, Job, UnknownNodeError
from gpu_watchdog.model.remedies import GpuWork
from gpu_watchdog.model.snapshot import Owner
from gpu_watchdog.model.text import one_line
from gpu_watchdog.schedulers.slurm import Settings
from gpu_watchdog.schedulers.slurm.allocations import has_mig
from gpu_watchdog.schedulers.slurm.commands import Commands, RefusedError
from gpu_watchdog.schedulers.slurm.jobs import JobRecord, Queue
from gpu_watchdog.schedulers.slurm.nodes import OUT_OF_SERVICE, NodeRecord, parse_nodes
from gpu_watchdog.schedulers.slurm.ownership import Ownership

# Slurm expands ALL, ranges and lists, and takes a leading dash for an option.
_NAME = re.compile(r"(?!all$)[a-z0-9_][a-z0-9_.-]{0,254}", re.ASCII | re.IGNORECASE)
# Slurm accepts a request to reboot such a node, and drops it.
_OFF = {"POWER_DOWN", "POWERING_DOWN", "POWERED_DOWN", "FUTURE"}
_REBOOT_CURES = {
    "RebootProgram isn't defined": "Slurm has no RebootProgram; set one in slurm.conf, here and on the nodes",
    "Permission denied": "Slurm denies the reboot; run the engine as root, SlurmUser or a Slurm administrator",
}


class Slurm:
    def __init__(self, settings: Settings, fleet: str) -> None:
        self._requeue = settings.requeue
        self._ownership = Ownership(fleet)
        self._commands = Commands(settings)
        self._queue = Queue(self._commands)

    async def survey(self) -> dict[str, CordonOwner]:
        owners = {node.name: self._ownership.of(node) for node in await self._show()}
        return {name: owner for name, owner in owners.items() if owner != "free"}

    async def inspect(self, node: str, held: bool = False) -> CordonOwner:
        current = await self._read(node)
        owner = self._ownership.of(current, held)
        if held and owner == "free" and self._ownership.is_marked(current):
            # From 23.11, Slurm without slurmdbd keeps the reason, even through its own next drain, which would then
            # pass for ours. No command erases a reason.
            await self._update(node, "reason=drained earlier by gpu-watchdog, then returned to service")
        elif owner == "ours" and not current.reason:
            await self._update(node, f"reason={self._ownership.restored_mark(current)}")
        elif owner == "ours" and "DRAIN" not in current.states:
            # With ReturnToService=2, the node would take jobs as soon as it is up.
            await self._update(node, "state=drain", f"reason={current.reason}")
        return owner

    async def identify(self, node: str) -> None:
        """Slurm knows a node by its name alone."""

    async def cordon(self, node: str, cordon_id: str, reason: str, held: bool = False) -> Literal["ours", "foreign"]:
        """Never `lifted`: the mark does not say which cordon it is from."""
        current = await self._read(node)
        if self._ownership.of(current, held) == "foreign":
            return "foreign"
        marked = self._ownership.mark(reason)
        if "DRAIN" not in current.states or not current.reason.startswith(marked):
            await self._update(node, "state=drain", f"reason={marked}")
        return "ours"

    async def release(self, node: str, held: bool = False, rebooted: bool = False) -> Literal["free", "foreign"]:
        try:
            current = await self._read(node)
            if self._ownership.of(current, held) == "ours":
                if "INVALID_REG" in current.states:
                    problem = f"Slurm refuses the node's registration ({one_line(current.reason, 200)})"
                    raise ActionError(f"{problem}; repair the node, then restart its slurmd")
                if current.rebooting:
                    # `scontrol reboot ASAP` counts on the drain that it found.
                    raise ActionError("Slurm is to reboot the node; it stays drained until that is done or cancelled")
                down = "DOWN" in current.states
                resume = down and rebooted and self._ownership.is_ours_or_slurms(current)
                if resume and "NOT_RESPONDING" in current.states:
                    raise ActionError("the node's slurmd has not answered since the reboot; check that it is running")
                # Only `resume` clears DOWN.
                await self._update(node, "state=resume" if resume else "state=undrain")
                if down and not resume:
                    return "foreign"
            elif current.states & OUT_OF_SERVICE:
                return "foreign"
            owner = await self.inspect(node, held=True)
        except UnknownNodeError:
            return "free"
        if owner == "ours":
            raise ActionError("Slurm accepted the undrain, but the node is still drained")
        return "free" if owner == "free" else "foreign"

    async def drain(self, node: str, scope: DrainScope) -> list[str] | None:
        """`scope` limits what is requeued, not what is waited for: a job can use GPUs without asking Slurm for them."""
        if await self.inspect(node, held=True) != "ours":
            return None
        jobs = await self._queue.on(node)
        await self._move(node, [job for job in jobs if scope == "all" or job.asks_for_gpus])
        return [job.in_words() for job in jobs]

    async def drain_gpus(self, node: str, work: GpuWork) -> list[str] | None:
        if self._ownership.of(current := await self._read(node), held=True) != "ours":
            return None
        # On a node with MIG, Slurm numbers instances, not cards.
        jobs = await self._queue.on_gpus(node, work, numbered=not has_mig(current))
        await self._move(node, jobs)
        return [job.in_words() for job in jobs]

    async def stop_clients(self, node: str) -> list[str] | None:
        """Slurm runs nothing of its own on the GPUs."""
        return [] if await self.inspect(node, held=True) == "ours" else None

    async def restart_clients(self, node: str) -> None:
        pass

    async def with_clients_stopped(self) -> list[str]:
        return []

    async def reboot(self, node: str) -> bool:
        """With neither `ASAP` nor `nextstate`, which would have Slurm lift the drain afterwards."""
        if self._ownership.of(current := await self._read(node), held=True) != "ours":
            return False
        if current.rebooting:
            return True
        if current.states & _OFF:
            raise ActionError("Slurm does not reboot a node that it has powered down; power it up", permanent=True)
        if "DRAIN" not in current.states:
            await self.inspect(node, held=True)
        try:
            # Slurm 22.05 would replace a reason that still says "reboot issued" from the last time.
            await self._commands.scontrol("reboot", f"reason={self._ownership.restored_mark(current)}", node)
        except RefusedError as error:
            cure = next((cure for words, cure in _REBOOT_CURES.items() if words in str(error)), None)
            raise ActionError(cure, permanent=True) if cure else error from None
        return True

    async def requeue(self, node: str, job: str, running: bool) -> bool | None:
        if (found := await self._queue.find(job)) is None:
            return False
        # While a job is completing, Slurm hides how it ended, and lists only the nodes that have yet to finish.
        if found.state != "CG" and not found.is_on(node):
            return found.restarts > 0
        if not found.allows_requeue or await self.inspect(node, held=True) != "ours":
            return False
        if found.failed:
            await self._queue.requeue_failed(found)
            return True
        if running and found.running:
            await self._queue.requeue_running([found])
            after = await self._queue.find(found.id)
            return True if after and after.restarts > found.restarts else None
        return False if found.ended else None

    async def jobs(self, node: str, owners: Sequence[Owner]) -> list[Job]:
        return await self._queue.jobs_of(owners)

    async def self_check(self) -> Diagnosis:
        """Slurm has no trial run, so this reads who its administrators are."""
        uid, config = os.geteuid(), await self._commands.scontrol("show", "config")
        can_reboot = re.search(r"^RebootProgram\s*= (?!\(null\))\S", config, re.MULTILINE)
        note = "" if can_reboot else "; it has no RebootProgram, so it cannot reboot a node"
        if uid == 0 or re.search(rf"^SlurmUser\s*= .*\({uid}\)$", config, re.MULTILINE):
            user = "SlurmUser" if uid else "root"
            return Diagnosis("scheduler", "ok", f"Slurm answers, and {user} may drain nodes{note}")
        users = await self._commands.scontrol("show", "assoc_mgr", "flags=users")
        if re.search(rf"^UserName=\S+\({uid}\) .*AdminLevel=Administrator", users, re.MULTILINE):
            return Diagnosis("scheduler", "ok", f"Slurm answers, and this user is one of its administrators{note}")
        mend = "Run the engine, and doctor, as root, as SlurmUser, or as a user with AdminLevel=Administrator."
        return Diagnosis("scheduler", "failed", f"Slurm answers, but would not let uid {uid} drain a node", mend)

    async def close(self) -> None:
        pass

    async def _move(self, node: str, jobs: list[JobRecord]) -> None:
        movable = [job for job in jobs if job.running and job.allows_requeue]
        if self._requeue and movable and await self.inspect(node, held=True) == "ours":
            await self._queue.requeue_running(movable)

    async def _read(self, name: str) -> NodeRecord:
        if not _NAME.fullmatch(name):
            raise UnknownNodeError("Slurm", name)
        try:
            nodes = await self._show(name)
        except RefusedError as error:
            raise UnknownNodeError("Slurm", name) if f"Node {name} not found" in str(error) else error from None
        # A NodeHostname or a node set reads back under other names.
        if [node.name for node in nodes] != [name]:
            raise UnknownNodeError("Slurm", name)
        return nodes[0]

    async def _update(self, node: str, *settings: str) -> None:
        await self._commands.scontrol("update", f"nodename={node}", *settings)

    async def _show(self, *name: str) -> list[NodeRecord]:
        return list(parse_nodes(await self._commands.scontrol("--all", "show", "node", *name)))
