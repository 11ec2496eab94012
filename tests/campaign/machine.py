"""A node's machine: its GPUs and their faults, its job, and what a reset, a reboot or a power cycle does to it."""

import asyncio
import os
import shutil
import threading
import time
import uuid
from itertools import count
from types import SimpleNamespace

from campaign.processes import Daemon
from campaign.record import STEPS, Act, Change, Job, Loss
from support.cuda import FakeCuda
from support.nvidia_smi import FakeSmi
from support.nvml import FakeNvml
from support.parts import eventually


class Node(Daemon):
    """An agent, with one GPU for each series of changes. Jobs run on the GPU that wears out."""

    def __init__(self, name, folder, record, plan, libraries):
        nvml_libraries, cuda_library = libraries
        self.nvml = FakeNvml(folder, nvml_libraries)
        self._gpus = {series: self.nvml.add("a100") for series in ("lost", "hot", "xid", "worn")}
        self.faulty = dict.fromkeys(plan.series, False)
        self.needs = None
        """The least step that cures the worn GPU. After the last comes a person."""
        self.has_changed_at = 0.0
        self.asked = folder / "asked"
        """A line for each reboot or power cycle that has been asked for."""
        self.asked.touch()
        self._changing, self._job, self._pids = threading.RLock(), None, count(100)
        # This nvidia-smi is first on the PATH, so no real one is ever run.
        (programs := folder / "bin").mkdir()
        self.nvml.smi = _Smi(self, programs / "nvidia-smi")
        shutil.copy(cuda_library, folder)
        self._cuda = FakeCuda(folder)
        self._cuda.follow(self.nvml)
        env = self._cuda.env | {"PATH": f"{programs}:{os.environ['PATH']}"}
        super().__init__(name, folder, record, "run" if plan.embedded else "agent", plan.window, env)

    def flip(self, series, needs=None):
        with self._changing:
            faulty = self.faulty[series] = not self.faulty[series]
            self.has_changed_at = time.time()
            self._record.changes.append(Change(self.name, series, self.has_changed_at, faulty))
            gpu = self._gpus[series]
            if series == "hot":
                gpu.set(celsius=95 if faulty else 40)
            elif series == "worn":
                self.needs = needs
                gpu.set(rows_pending=int(faulty))
            else:
                (gpu.lose if faulty else gpu.recover)()

    def repair(self):
        with self._changing:
            for series in [series for series, faulty in self.faulty.items() if faulty]:
                self.flip(series)

    def xid(self):
        """Each has a code of its own, so none is merged with another and each can be followed."""
        code = 1000 + sum(change.series == "xid" for change in self._record.changes)
        self._record.changes.append(Change(self.name, "xid", time.time(), code=code))
        self._gpus["xid"].xid(code, nvml=False)

    async def looked(self):
        """Wait until the agent has seen the GPUs as they are now: it has finished a look that began after this call."""
        before = self.nvml.looks

        def three_looks_by_one_process():
            readers = self.nvml.calls("count")[before:][-3:]
            return len(readers) == 3 and len(set(readers)) == 1

        await eventually(three_looks_by_one_process, 300)

    def undergo(self, step):
        """Returns whether the worn GPU is in order now."""
        with self._changing:
            self._record.acts.append(Act(self.name, step, time.time(), had_job=self._job is not None))
            if self.needs in STEPS[: STEPS.index(step) + 1]:
                self.flip("worn")
            return self.needs is None

    def take_new_cards(self, name):
        """While the agent is stopped, another machine takes this one's place."""
        self.repair()
        self.lose_job()
        self.name = name
        for gpu in self._gpus.values():
            gpu.set(uuid=f"GPU-{uuid.uuid4()}")
        self._cuda.follow(self.nvml)
        self.nvml.kernel_log.write_text("")
        self.nvml.reboot()
        shutil.rmtree(self.folder / "state")

    def lose_job(self):
        if self._job:
            self._job.record.lost_its_node = True
        self.run_job(None)

    def run_job(self, cgroup):
        """Put this job's process on the GPU, in place of any other's."""
        if self._job and self._job.cgroup != cgroup:
            self._job.record.end = time.time()
            self._gpus["worn"].set(pids=[])
            self.nvml.end_process(self._job.pid)
            self._job = None
        if cgroup and not self._job:
            self._record.jobs.append(job := Job(self.name, time.time()))
            self.nvml.process(pid := next(self._pids), cgroup=cgroup)
            self._gpus["worn"].set(pids=[pid])
            self._job = SimpleNamespace(cgroup=cgroup, pid=pid, record=job)

    async def live(self, scheduler):
        """Runs the scheduler's jobs, and goes down when it is told to."""
        asked = through_scheduler = 0
        while True:
            await asyncio.sleep(0.3)
            async with self.busy["scheduler"]:
                self.run_job(await scheduler.job_on(self))
            if steps := self.asked.read_text().split()[asked:]:
                asked += 1
                await self._boot(steps[0], scheduler)
            elif scheduler.reboots(self) > through_scheduler:
                through_scheduler += 1
                await self._boot("reboot", scheduler)

    async def _boot(self, step, scheduler):
        # The agent's outbox outlasts a boot, but not the lines of the log that it had yet to read.
        self._record.losses.append(loss := Loss("agent", time.time(), float("inf"), self.name))
        is_cured = self.undergo(step)
        async with self.busy["process"]:
            await self.kill()
            await asyncio.sleep(2)
            self.nvml.reboot()
            self._gpus["worn"].set(rows_pending=int(not is_cured and self.faulty["worn"]))
            await scheduler.booted(self)
            await self.start()
            await self.looked()
        loss.end = time.time()


class _Smi(FakeSmi):
    def __init__(self, node, program):
        super().__init__(node.nvml, program)
        self._node = node

    def _reset(self, gpus):
        self.cures = self._node.undergo("reset_gpu")
        return super()._reset(gpus)
