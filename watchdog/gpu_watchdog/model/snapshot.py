"""What a node's devices look like at one moment. A reading that a device cannot give is None, never zero."""

from typing import Literal

from pydantic import Field

from gpu_watchdog.model.base import Model

FABRIC_JOINING = ("not_started", "in_progress")
Sensor = Literal["core", "memory"]

Sharing = Literal["whole", "exclusive", "mig", "mps", "prohibited"]

Repair = Literal["row_remap", "page_retirement", "channel", "tpc", "sram", "memory"]

Slowdown = Literal["software_thermal", "hardware_thermal", "power_brake", "hardware"]

ClockReason = (
    Slowdown | Literal["clock_setting", "sync_boost", "power_cap", "board_limit", "reliability", "idle", "none"]
)

NvlinkError = Literal["replay", "recovery", "failed_recovery", "crc", "integrity", "effective", "symbol"]

FabricProblem = Literal[
    "not_started", "in_progress", "failed", "misconfigured", "degraded", "route_unhealthy", "recovering"
]

RecoveryAction = Literal[
    "reset_gpu", "reboot_node", "drain_p2p", "drain_and_reset", "recover_imex", "reset_bus", "reboot_system", "unknown"
]

DriverReason = Literal["hung", "mismatch", "not_loaded", "no_permission", "not_ready", "failed"]


class CudaDevice(Model):
    pci: str
    memory_bytes: int


class CudaView(Model):
    """With neither field set, the node has no CUDA library, and nothing is known."""

    devices: list[CudaDevice] | None = Field(None, description="In the order of CUDA's own numbers")
    error: str | None = Field(None, description="Why CUDA does not start")


class Gpu(Model):
    """Which device. `pci` names the slot and `uuid` the card in it; `index` is for people and may shift."""

    uuid: str | None = None
    index: int | None = None
    pci: str | None = Field(None, description="In lower case with a four-digit domain: 0000:3b:00.0")
    vendor: str | None = None
    sku: str | None = None
    serial: str | None = None

    def label(self) -> str:
        name = "GPU" if self.index is None else f"GPU {self.index}"
        details = ", ".join(filter(None, (self.sku, self.pci)))
        return f"{name} ({details})" if details else name


class Component(Model):
    """A part of a node other than a GPU, such as a network port or a fan."""

    kind: str
    name: str
    pci: str | None = None

    def label(self) -> str:
        return f"{self.kind} {self.name}"

    @property
    def slot(self) -> str:
        """What identifies it. A card's name can change at a boot, so its address replaces the name up to a slash."""
        return f"{self.kind} {self.pci}{''.join(self.name.partition('/')[1:])}" if self.pci else self.label()


class ComponentReading(Model):
    """What every component has. Its signal's module adds the rest in a subclass."""

    component: Component
    state: str = Field(description="In a few words, with no figure that changes all the time")
    working: bool | None = Field(None, description="None if it cannot be read just now")
    watched: bool = Field(True, description="False for one that raises nothing, such as a port with no cable")


class Owner(Model):
    """A process on a GPU, and whose it is."""

    pid: int
    process: str | None = None
    user: str | None = None
    slurm_job: str | None = None
    pod_uid: str | None = None
    graphics: bool | None = Field(None, description="True if it only draws, and has no compute context")


class Temperature(Model):
    """One sensor and the device's own limits for it, all in absolute degrees Celsius."""

    celsius: float
    maximum: float | None = None
    slowdown: float | None = None
    shutdown: float | None = None


class EccCounts(Model):
    """Volatile counts restart with the driver; lifetime counts never do."""

    corrected: int | None = None
    uncorrected: int | None = None
    lifetime_corrected: int | None = None
    lifetime_uncorrected: int | None = None


class MigInstance(Model):
    profile: str | None = Field(None, description="Such as 1g.10gb")
    uuid: str | None = None
    memory_bytes: int | None = None


class GpuReading(Model):
    gpu: Gpu
    lost: str | None = Field(None, description="Why the device does not answer, if it does not")
    resource: str | None = Field(None, description="The scheduler's name for it, such as nvidia.com/gpu")
    sharing: Sharing | None = None
    mig_instances: list[MigInstance] | None = None
    driver_version: str | None = None
    driver_binding: int | None = Field(None, description="Changes each time that a driver starts the device")
    vbios_version: str | None = None
    memory_bytes: int | None = None
    memory_used_bytes: int | None = None
    utilization_percent: int | None = None
    clock_mhz: int | None = Field(None, description="Of the cores that compute")
    clock_reason: ClockReason | None = Field(None, description="The gravest of the driver's reasons for that clock")
    power_watts: int | None = None
    power_limit_watts: int | None = None
    performance_state: int | None = Field(None, description="From 0, the fastest, to 15")
    energy_joules: int | None = Field(None, description="Used since the driver started the GPU, rounded far down")
    temperatures: dict[Sensor, Temperature] = {}
    slowdowns: list[Slowdown] | None = None
    ecc: EccCounts = Field(default_factory=EccCounts)
    repairs_pending: dict[Repair, bool] = {}
    repairs_failed: dict[Repair, bool] = {}
    recovery_action: RecoveryAction | Literal["none"] | None = None
    pcie_width: int | None = None
    pcie_max_width: int | None = None
    pcie_speed: str | None = None
    pcie_replays: int | None = None
    nvlinks: dict[int, bool] = Field({}, description="Whether each link is up")
    nvswitch_links: int | None = Field(None, description="How many of its NVLinks lead to a switch")
    nvlink_errors: dict[NvlinkError, int] = Field({}, description="Summed over the links")
    fabric: FabricProblem | Literal["healthy"] | None = None
    has_fabric: Literal[False] | None = Field(None, description="False if the driver says that the GPU is in none")
    owners: list[Owner] | None = Field(None, description="None if the processes cannot be listed")
    # Not in `Owner`, which events carry, and which is compared to tell whether the processes have changed.
    process_memory: dict[int, int] | None = Field(None, description="The bytes that each pid has, where known")
    process_started: dict[int, int] | None = Field(None, description="The Unix time at which each pid started")

    @property
    def slot(self) -> str:
        return self.gpu.pci or self.gpu.uuid or "unknown"


class DriverProblem(Model):
    reason: DriverReason
    detail: str | None = None
    blocks_jobs: bool | None = Field(None, description="Whether a job would fail too; None if unknown")


class Snapshot(Model):
    gpus: list[GpuReading] = []
    driver: DriverProblem | None = Field(None, description="While set, an NVIDIA GPU that is not listed is not lost")
    nameless: list[str] = Field(
        default_factory=list, description="Why each GPU that the driver counts but cannot identify does not answer"
    )
    on_bus: list[str] | None = Field(None, description="Addresses of the accelerators on the PCI bus, if it is listed")
    unwatched: list[str] = Field(default_factory=list, description="Addresses that are neither read nor lost")
    unsure: list[str] = Field(default_factory=list, description="Those of `unwatched` that may yet turn out lost")
    contained: list[str] = Field(
        default_factory=list, description="Addresses at which the driver has just confined a memory error to one job"
    )
    xids: list[tuple[str, int]] = Field(default_factory=list, description="Address and code, since the last poll")
    booting: bool = Field(False, description="The machine came up so lately that links may still be training")
    cuda: CudaView | None = None
    components: dict[str, list[ComponentReading]] = Field(
        default_factory=dict, description="By topic, and only in the poll that follows a new reading of that topic"
    )
