"""Every accelerator of this machine, from each source at its own pace, with the owners of its processes."""

import asyncio
import math
import time
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path

from gpu_watchdog.config.agent import AgentSettings
from gpu_watchdog.model.snapshot import FABRIC_JOINING, DriverProblem, GpuReading, Owner, Snapshot
from gpu_watchdog.probes.amdgpu import read_amdgpu
from gpu_watchdog.probes.components import ComponentProbe
from gpu_watchdog.probes.cuda import CudaProbe
from gpu_watchdog.probes.drivers import Binding, blocks_jobs, left_unbound, merge, missing_driver
from gpu_watchdog.probes.kfd import read_processes
from gpu_watchdog.probes.nvml.probe import NvmlProbe
from gpu_watchdog.probes.owners import Owners
from gpu_watchdog.probes.pci import PciDevice, scan
from gpu_watchdog.probes.sysfs import read_text
from gpu_watchdog.process import in_background

BOOT_GRACE = 300.0
_SCAN_EVERY = 5
# A device also stops responding for a moment while it is reset.
_SILENT_POLLS = 3
_OWNERS_EVERY = 60
_REATTACH = 60.0
# The kernel keeps 15 characters of "nvidia-cuda-mps-server".
MPS_SERVER = "nvidia-cuda-mps"


def read_boot_id(host_root: Path) -> str | None:
    return read_text(host_root / "proc/sys/kernel/random/boot_id")


class HostProbe:
    def __init__(
        self,
        settings: AgentSettings,
        lock: Path | None = None,
        debounce: bool = True,
        had_nvidia: Callable[[], bool] = lambda: False,
        slow_start: float = math.inf,
        components: ComponentProbe | None = None,
    ) -> None:
        """Unless `debounce`, a device that does not respond on the bus is lost at once.

        `slow_start` caps the extra time that the driver gets for starting.
        """
        self.devices: list[PciDevice] | None = None
        self._settings, self._debounce, self._had_nvidia = settings, debounce, had_nvidia
        self._components = components
        self._nvml = NvmlProbe(settings.timeout, lock, slow_start, settings.host_root)
        # Starting CUDA touches every GPU, and takes far longer than a reading.
        self._cuda = CudaProbe(3 * settings.timeout, lock, host_root=settings.host_root)
        self._needs_nvml = True
        self._reattach_at: float | None = None
        self._sysfs: asyncio.Future[tuple[list[PciDevice] | None, dict[str, GpuReading]]] | None = None
        self._on_amd: dict[str, dict[int, int]] = {}
        self._silent: dict[str, int] = {}
        self._binding = Binding(settings.host_root)
        self._attached = False
        self._search: asyncio.Future[bool | None] | None = None
        self._owners = Owners(settings.host_root)
        self._known: dict[int, Owner] = {}
        self._started: dict[int, int] = {}
        self._resource = lru_cache(settings.resource)
        self._completed: dict[int, tuple[GpuReading, object, GpuReading]] = {}
        self._booted = False
        self._polls = 0

    @property
    def library(self) -> str | None:
        """The file of NVIDIA's library, once one has been loaded."""
        return self._nvml.library

    async def read(self) -> Snapshot:
        if self._components:
            self._components.start_due()
        asked = self._needs_nvml
        amd: dict[str, GpuReading] | None = {}
        # NVML lists its GPUs when it starts, so one that has come back may be seen only by a new process.
        if self._reattach_at and time.monotonic() >= self._reattach_at:
            self._reattach_at, self._attached = None, False
            await self._nvml.close()
        if not self._attached:
            # Attaching may start the GPUs. Read after it, sysfs shows a reset in the same poll as NVML does.
            nvml, amd = await self._read_nvml(), await self._sysfs_result(self._start_sysfs())
        elif self._sysfs_is_due():
            deadline = self._start_sysfs()
            nvml, amd = await self._read_nvml(), await self._sysfs_result(deadline)
        else:
            nvml = await self._read_nvml()
        if self._needs_nvml and not asked:
            nvml = await self._read_nvml()
        devices = self.devices or []
        if nvml.driver and nvml.driver.reason == "not_loaded" and not self._expects_nvidia():
            self._needs_nvml, nvml.driver = False, None
        nvml.booting = self._is_booting()
        unsure = [pci for pci, polls in self._silent.items() if self._debounce and polls < _SILENT_POLLS]
        unsure += left_unbound(devices) if nvml.booting or self._binding.under_way else ()
        if amd is None:
            unsure = [device.pci for device in devices]
            # Only amdgpu answers through sysfs, so only then is it the driver that hangs.
            blocks = any(device.vendor == "amd" for device in devices)
            hung = DriverProblem(reason="hung", detail="sysfs gives no answer", blocks_jobs=blocks)
            nvml.driver = nvml.driver or hung
        snapshot = merge(nvml, self.devices, amd or {}, unsure)
        snapshot.driver = snapshot.driver or missing_driver(devices)
        self._attached = snapshot.driver is None
        if snapshot.driver:
            snapshot.driver = await self._with_blocks_jobs(snapshot.driver, devices)
        self._name_owners(snapshot)
        snapshot.gpus = [self._complete(place, reading) for place, reading in enumerate(snapshot.gpus)]
        if not snapshot.nameless and not any(each.lost and each.gpu.vendor == "nvidia" for each in snapshot.gpus):
            self._reattach_at = None
        elif self._reattach_at is None:
            self._reattach_at = time.monotonic() + _REATTACH
        if self._debounce:
            self._cuda.saw(snapshot)
        elif any(each.fabric in FABRIC_JOINING for each in snapshot.gpus):
            await self._cuda.ask_once()
        snapshot.cuda = self._cuda.view
        if self._components:
            snapshot.components = self._components.take()
        self._polls += 1
        return snapshot

    async def close(self) -> None:
        self._attached = False
        await asyncio.gather(self._nvml.close(), self._cuda.close())
        if self._components:
            await self._components.close()

    async def _with_blocks_jobs(self, problem: DriverProblem, devices: list[PciDevice]) -> DriverProblem:
        if problem.blocks_jobs is not None:
            return problem
        # It may search the host's file systems. As with sysfs, no second search is started behind a stuck one.
        if self._search is None or self._search.done():
            self._search = in_background(lambda: blocks_jobs(problem, self._settings.host_root, devices))
            if (await asyncio.wait([self._search], timeout=self._settings.timeout))[0]:
                return problem.model_copy(update={"blocks_jobs": self._search.result()})
        return problem

    async def _read_nvml(self) -> Snapshot:
        return await self._nvml.read() if self._needs_nvml else Snapshot()

    def _scan_is_due(self) -> bool:
        return self._polls % _SCAN_EVERY == 0 or bool(self._silent) or not self._attached

    def _sysfs_is_due(self) -> bool:
        stuck = self._sysfs is not None and not self._sysfs.done()
        return stuck or self._scan_is_due() or any(device.vendor == "amd" for device in self.devices or ())

    def _start_sysfs(self) -> float | None:
        """Returns the read's deadline, or None while an earlier one is stuck. No second one is started behind it."""
        if self._sysfs and not self._sysfs.done():
            return None
        rescan = self._scan_is_due()

        def read() -> tuple[list[PciDevice] | None, dict[str, GpuReading]]:
            devices = scan(self._settings.host_root) if rescan else self.devices
            ours = (device for device in devices or () if device.vendor == "amd" and not device.passed_through)
            readings = {device.pci: read_amdgpu(device) for device in ours}
            if readings and rescan:
                self._on_amd = read_processes(self._settings.host_root)
            for pci, memory in self._on_amd.items():
                if pci in readings and not readings[pci].lost:
                    readings[pci].owners = [Owner(pid=pid) for pid in memory]
                    readings[pci].process_memory = {pid: size for pid, size in memory.items() if size} or None
            return devices, readings

        self._sysfs = in_background(read)
        return time.monotonic() + self._settings.timeout

    async def _sysfs_result(self, deadline: float | None) -> dict[str, GpuReading] | None:
        """The AMD readings, or None if the read is stuck."""
        if deadline is None or self._sysfs is None:
            return None
        if not (self._sysfs.done() or (await asyncio.wait([self._sysfs], timeout=deadline - time.monotonic()))[0]):
            return None
        self.devices, amd = self._sysfs.result()
        devices = self.devices or []
        silent = [*(device.pci for device in devices if not device.answers), *left_unbound(devices)]
        self._binding.scanned(devices)
        self._silent = {pci: self._silent.get(pci, 0) + 1 for pci in silent}
        self._needs_nvml = self._needs_nvml or self._expects_nvidia()
        return amd

    def _name_owners(self, snapshot: Snapshot) -> None:
        known, self._known = self._known, {}
        for reading in snapshot.gpus:
            for listed in reading.owners or ():
                owner = self._known.get(listed.pid) or known.get(listed.pid)
                # Refreshed now and then: the lookup of its user's name may have been slow.
                if owner is None or self._polls % _OWNERS_EVERY == 0:
                    fresh = self._owners.of(listed.pid)
                    owner = fresh if fresh.process or owner is None else owner
                    if started := self._owners.started(listed.pid):
                        self._started[listed.pid] = started
                self._known[listed.pid] = owner
        self._started = {pid: started for pid, started in self._started.items() if pid in self._known}

    def _complete(self, place: int, reading: GpuReading) -> GpuReading:
        """A copy, with the fields that come from the host and the settings. It is the last one if nothing differs."""
        default = "nvidia.com/gpu" if reading.gpu.vendor == "nvidia" else reading.resource
        added: dict[str, object] = {"resource": self._resource(reading.gpu.vendor, reading.gpu.sku) or default}
        added["driver_binding"] = self._binding.of(reading.slot)
        if reading.owners:
            added["owners"] = owners = [self._owner(listed) for listed in reading.owners]
            added["process_started"] = {one.pid: at for one in owners if (at := self._started.get(one.pid))} or None
            # The server stays when its clients have gone.
            if reading.sharing != "mig" and any(owner.process == MPS_SERVER for owner in owners):
                added["sharing"] = "mps"
        if not (last := self._completed.get(place)) or last[0] is not reading or last[1] != added:
            last = self._completed[place] = reading, added, reading.model_copy(update=added)
        return last[2]

    def _owner(self, listed: Owner) -> Owner:
        known = self._known[listed.pid]
        return known.model_copy(update={"graphics": True}) if listed.graphics else known

    def _expects_nvidia(self) -> bool:
        """A node of other vendors' GPUs, or one that is meant to have none, does not lack NVIDIA's driver."""
        if cards := [each for each in self.devices or () if each.vendor == "nvidia"]:
            return not all(each.passed_through for each in cards)
        return self._had_nvidia() or (not self.devices and self._settings.expected_gpus != 0)

    def _is_booting(self) -> bool:
        if self._booted:
            return False
        try:
            uptime = float((read_text(self._settings.host_root / "proc/uptime") or "").partition(" ")[0])
        except ValueError:
            return False
        self._booted = uptime >= BOOT_GRACE
        return not self._booted
