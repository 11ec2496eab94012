"""Finds and requeues Slurm's jobs."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from gpu_watchdog.model.actions import ActionError, Job
from gpu_watchdog.model.hostlist import expand
from gpu_watchdog.model.remedies import GpuWork
from gpu_watchdog.model.snapshot import Owner
from gpu_watchdog.model.text import one_line
from gpu_watchdog.schedulers.slurm.allocations import indices_held
from gpu_watchdog.schedulers.slurm.commands import Commands, RefusedError

# From Slurm 26.05, a job's cgroup has its SLUID instead of its number.
_ID = re.compile("[1-9][0-9]{0,9}|s[0-9A-Z]{13}")
_FIELDS = (
    *("JobID", "JobArrayID", "UserName", "StateCompact", "BatchFlag", "Requeue", "RestartCnt", "NodeList"),
    *(f"tres-{kind}" for kind in ("alloc", "per-job", "per-node", "per-socket", "per-task")),
)
_LINE = re.compile(r"^(\d+)\|([0-9_+]+)\|([^|\n]*)\|(\w+)\|(\d+)\|(\d+)\|(\d+)\|([^|\n]*)\|(.*)$", re.MULTILINE)
_GPU = re.compile(r"gpu|\b(shard|mps)\b")
_UNKNOWN = "Invalid job id"


class JobRecord(NamedTuple):
    id: str
    """As in its cgroup. Each task of an array has its own, but the last one's also stands for the whole array."""
    name: str
    """Such as 12, 12_3 for a task of an array, or 12+1 for a part of a heterogeneous job."""
    user: str
    state: str
    allows_requeue: bool
    restarts: int
    nodes: str
    asks_for_gpus: bool

    @property
    def running(self) -> bool:
        return self.state in ("R", "S")

    @property
    def failed(self) -> bool:
        return self.state in ("F", "NF")

    @property
    def ended(self) -> bool:
        return self.failed or self.state in ("BF", "CA", "CD", "DL", "OOM", "PR", "RV", "TO")

    def is_on(self, node: str) -> bool:
        """Whether its latest run is or was there."""
        try:
            return self.state != "PD" and node in expand(self.nodes)
        except ValueError:
            raise ActionError(f"cannot understand squeue's node list: {one_line(self.nodes, 200)}") from None

    def in_words(self) -> str:
        return f"job {self.name} of {one_line(self.user, 80)}"


class Queue:
    def __init__(self, commands: Commands) -> None:
        self._commands = commands

    async def on(self, node: str) -> list[JobRecord]:
        return await self._list(f"--nodelist={node}")

    async def on_gpus(self, node: str, work: GpuWork, numbered: bool) -> list[JobRecord]:
        """Slurm numbers GPUs by device file, which need not be the driver's order, so a job's processes count first."""
        seen, elsewhere = await self._numbers(work.owners), await self._numbers(work.elsewhere)
        indices = set(work.indices if numbered else ())

        async def is_allocated(job: JobRecord) -> bool:
            return bool(indices and job.asks_for_gpus and indices & await self._indices(job, node))

        return [
            job
            for job in await self.on(node)
            if job.id in seen or (job.id not in elsewhere and await is_allocated(job))
        ]

    async def find(self, job: str) -> JobRecord | None:
        """Slurm remembers an ended job for a few minutes (MinJobAge)."""
        if not _ID.fullmatch(job):
            return None
        try:
            # Without --array, squeue merges the pending tasks of an array.
            found = await self._list("--states=all", "--array", f"--jobs={job}")
        except RefusedError as error:
            if _UNKNOWN in str(error):
                return None
            raise
        return next((each for each in found if each.id == job or not job.isdecimal()), None)

    async def requeue_running(self, jobs: list[JobRecord]) -> None:
        """Slurm skips those that have ended meanwhile, so that none comes back that its owner has just cancelled."""
        await self._commands.scontrol("requeue", "Incomplete", ",".join(dict.fromkeys(map(_requeued_as, jobs))))

    async def requeue_failed(self, job: JobRecord) -> None:
        await self._commands.scontrol("requeue", _requeued_as(job))

    async def jobs_of(self, owners: Sequence[Owner]) -> list[Job]:
        users: dict[str, str | None] = {}
        for owner in owners:
            if owner.slurm_job and _ID.fullmatch(owner.slurm_job):
                users[owner.slurm_job] = users.get(owner.slurm_job) or owner.user
        return [job for job_id, user in users.items() if (job := await self._named(job_id, user))]

    async def _named(self, job_id: str, process_user: str | None) -> Job | None:
        try:
            listed = await self._commands.squeue("--states=all", f"--jobs={job_id}", "--format=%u|%j")
        except ActionError as error:
            if not process_user and _UNKNOWN not in str(error):
                raise
            listed = ""
        # Only the first line: the name is free text, and the tasks of an array share it and their user.
        user, found, name = listed.partition("\n")[0].partition("|")
        if found:
            return Job(f"{one_line(name, 80)} (job {job_id})", user, job_id)
        return Job(f"job {job_id}", process_user, job_id) if process_user else None

    async def _numbers(self, owners: Sequence[Owner]) -> set[str]:
        ids = {owner.slurm_job for owner in owners if owner.slurm_job}
        return ids | {job.id for sluid in ids if not sluid.isdecimal() and (job := await self.find(sluid))}

    async def _indices(self, job: JobRecord, node: str) -> set[int]:
        try:
            shown = await self._commands.scontrol("--all", "--details", "show", "job", job.name)
        except RefusedError as error:
            if _UNKNOWN in str(error):
                return set()
            raise
        return indices_held(shown, job.id, node)

    async def _list(self, *options: str) -> list[JobRecord]:
        listed = await self._commands.squeue(*options, "--Format=" + ",".join(f"{field}:|" for field in _FIELDS))
        lines = _LINE.findall(listed)
        if len(lines) != len(listed.splitlines()):
            raise ActionError(f"cannot understand squeue's answer: {one_line(listed, 200)}")
        return [
            JobRecord(job, name, user, state, "0" not in (batch, allows), int(restarts), nodes, bool(_GPU.search(tres)))
            for job, name, user, state, batch, allows, restarts, nodes, tres in lines
        ]


def _requeued_as(job: JobRecord) -> str:
    """A heterogeneous job is requeued as a whole, through its first part."""
    return job.name.partition("+")[0]
