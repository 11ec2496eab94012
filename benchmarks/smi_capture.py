"""Reads what `nvidia-smi -q` or `-q -x` printed into the values that the fake NVML library takes.

Both formats become the same kind of tree, and each reading is looked up under the names that it has in either.
A reading that is absent or N/A is left out, which the library answers as "not supported".
"""

import codecs
import re
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

MIB = 2**20
IDLE = 0x1
_LARGEST_FILE = 32 * MIB
_REASONS = {
    IDLE: "gpu_idle|idle",
    0x2: "applications_clocks_setting",
    0x4: "sw_power_cap",
    0x8: "hw_slowdown",
    0x10: "sync_boost",
    0x20: "sw_thermal_slowdown",
    0x40: "hw_thermal_slowdown",
    0x80: "hw_power_brake_slowdown",
    0x100: "display_clocks?_setting",
}
# The library's key, and the reading's path in the XML and in the text.
_NUMBERS = {
    "celsius": "temperature/gpu_temp temperature/gpu_current_temp",
    "memory_celsius": "temperature/memory_temp temperature/memory_current_temp",
    "margin": "temperature/gpu_temp_tlimit temperature/gpu_tlimit_temp temperature/gpu_current_tlimit_temp",
    "utilization": "utilization/gpu_util utilization/gpu",
    "mhz": "clocks/sm_clock clocks/sm",
    "pstate": "performance_state",
    "width": "pci//current_link_width pci//link_width/current",
    "max_width": "pci//max_link_width pci//link_width/max",
    "replays": "pci/replay_counter pci/replays_since_reset",
}
_FLAGS = {
    "mig": "mig_mode/current_mig mig_mode/current",
    "rows_pending": "remapped_rows/remapped_row_pending remapped_rows/pending",
    "rows_failed": "remapped_rows/remapped_row_failure remapped_rows/remapping_failure_occurred",
    "pages_pending": "retired_pages/pending_retirement retired_pages/pending_blacklist "
    "retired_pages/pending_page_blacklist",
    "sram_exceeded": "ecc_errors/aggregate/sram_threshold_exceeded",
    "channel_pending": "ecc_errors/channel_repair_pending",
    "tpc_pending": "ecc_errors/tpc_repair_pending",
    "unrepairable": "ecc_errors/unrepairable_memory",
}
# Shutdown, slowdown, memory maximum and GPU maximum: the order of the library's `limits` and `t_limits`.
_LIMITS = (
    ("max", "gpu_shutdown"),
    ("slow", "gpu_slowdown"),
    ("max_mem", "memory_max_operating"),
    ("max_gpu", "gpu_max_operating"),
)
_AT_FULL_LOAD = {"mhz": "max_clock.1", "milliwatts": "max_milliwatts"}
_YES_NO = {"yes": 1, "enabled": 1, "no": 0, "disabled": 0}
_COMPUTE_MODES = {"default": 0, "exclusive_thread": 1, "prohibited": 2, "exclusive_process": 3}
_RECOVERIES = {"none": 0, "reset": 1, "gpu_reset": 1, "reboot": 2, "node_reboot": 2, "drain_p2p": 3}
_RECOVERIES |= {"drain_and_reset": 4}
_FABRIC_STATES = {"not_started": 1, "in_progress": 2, "completed": 3}
# Where each part of the fabric's health is in NVML's mask, and the words that mean true (1) and false (2).
_FABRIC_HEALTH = {
    "bandwidth": (0, {"degraded": 1, "full": 2}),
    "route_recovery_in_progress": (2, {"true": 1, "false": 2}),
    "route_unhealthy": (4, {"true": 1, "false": 2}),
    "access_timeout_recovery": (6, {"true": 1, "false": 2}),
}
_ABSENT = re.compile(r"|N/A|.*(deprecated|not supported|unknown error|insufficient permissions).*", re.IGNORECASE)
_ADDRESS = re.compile(r"([0-9a-f]{4,8}):([0-9a-f]{2}:[0-9a-f]{2}\.[0-7])", re.IGNORECASE)


class CaptureError(Exception):
    """The text names the file and says what is wrong with it."""


@dataclass
class Process:
    pid: int
    kind: str
    """As nvidia-smi has it: C for compute, G for graphics, M for MPS, or several, such as C+G."""
    name: str
    instance: tuple | None = None


@dataclass
class Instance:
    """A MIG device. `ids` are those of its GPU instance and its compute instance."""

    ids: tuple
    profile: str | None
    memory: int | None
    used: int | None


@dataclass
class Card:
    values: dict
    device_id: int
    pci_class: int
    processes: list[Process] = field(default_factory=list)
    instances: list[Instance] = field(default_factory=list)

    @property
    def has_job(self):
        """A desktop draws (G, or C+G), and an MPS server only waits for jobs."""
        return any("G" not in each.kind and "mps-server" not in each.name for each in self.processes)


@dataclass
class Capture:
    name: str
    driver: str
    idle: list[Card]
    load: list[Card]
    own_load: bool


def read_folder(folder):
    """Every capture in or below the folder. The error lists each file that cannot be used."""
    if not folder.is_dir():
        raise CaptureError(f"{folder}: not a folder")
    captures, problems = [], []
    for path in sorted(folder.rglob("*")):
        hidden = any(part.startswith(".") for part in path.relative_to(folder).parts)
        if path.is_file() and not hidden and not path.name.upper().startswith(("LICENSE", "README")):
            try:
                captures.append(read_capture(path))
            except CaptureError as error:
                problems.append(str(error))
    if problems or not captures:
        raise CaptureError("\n".join(problems) or f"{folder}: no captures; make one with `nvidia-smi -q -x > node.xml`")
    return captures


def read_capture(path: Path):
    """The first report in a file is the idle machine, and a second one is the same machine under load."""
    try:
        text = _text(path)
        logs = _xml_logs(text) if "<nvidia_smi_log" in text else _text_logs(text)
        if not logs:
            raise CaptureError("not the output of `nvidia-smi -q` or `nvidia-smi -q -x`")
        if len(logs) > 2:
            raise CaptureError(f"it holds {len(logs)} reports; give one, or an idle one and then one under load")
        idle, *load = (_cards(log, text) for log in logs)
        if load and [card.values["pci"] for card in idle] != [card.values["pci"] for card in load[0]]:
            raise CaptureError("its two reports list different GPUs")
        driver = _word(logs[0], "kmd_version") or _word(logs[0], "driver_version")
        if not driver:
            raise CaptureError("it has no driver version")
    except CaptureError as error:
        raise CaptureError(f"{path}: {error}") from None
    loaded = load[0] if load else [_with_job(card, 900_000 + number) for number, card in enumerate(idle)]
    return Capture(path.stem, driver.split()[0], idle, loaded, own_load=bool(load))


def warmed(values, degrees):
    """The readings that change when the core warms: what it gains, its T.Limit margin loses."""
    signs = {"celsius": 1, "margin": -1}
    return {name: values[name] + sign * degrees for name, sign in signs.items() if name in values}


def _with_job(card, pid):
    """Our own load, for a capture without one: a job at the power cap, with half the memory, and up to 15 °C more."""
    if card.has_job:
        return card
    values = card.values
    limits = [limit - values.get("celsius", 0) for limit in values["limits"] if limit]
    headroom = min([*limits, values.get("margin", 100)])
    load = {"utilization": 100, "pstate": 0, "reasons": values.get("reasons", 0) & ~IDLE | 0x4}
    load |= {"used": values.get("memory", 0) // 2} | warmed(values, max(min(15, headroom - 10), 0))
    load |= {key: values[most] for key, most in _AT_FULL_LOAD.items() if most in values}
    job = Process(pid, "C", "python3", card.instances[0].ids if card.instances else None)
    return replace(
        card, values={key: load.get(key, was) for key, was in values.items()}, processes=[*card.processes, job]
    )


def _text(path):
    try:
        with path.open("rb") as file:
            content = file.read(_LARGEST_FILE + 1)
    except OSError as error:
        raise CaptureError(f"cannot read it: {error.strerror}") from None
    if len(content) > _LARGEST_FILE:
        raise CaptureError("too large to be a capture")
    wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return content.decode("utf-16" if wide else "utf-8-sig", errors="replace").replace("\r\n", "\n")


def _xml_logs(text):
    logs = []
    for start in re.finditer("<nvidia_smi_log", text):
        body, end, _ = text[start.start() :].partition("</nvidia_smi_log>")
        try:
            # The empty lines make the parser's line numbers the file's.
            logs.append(ElementTree.fromstring("\n" * text.count("\n", 0, start.start()) + body + end))
        except ElementTree.ParseError as error:
            raise CaptureError(f"the XML is cut short or damaged ({error})") from None
    return logs


def _text_logs(text):
    """Indentation gives the tree. A report ends where a comment starts, since some files hold other commands too."""
    logs = []
    for report in re.split(r"(?m)^=+NVSMI LOG=+ *$", text)[1:]:
        parents = [(-1, Element("log"))]
        for line in filter(str.strip, report.partition("\n#")[0].splitlines()):
            depth = len(line) - len(line.lstrip())
            while parents[-1][0] >= depth:
                parents.pop()
            if depth == 0 and line.startswith("GPU ") and _ADDRESS.fullmatch(line[4:].strip()):
                element = SubElement(parents[-1][1], "gpu", id=line[4:].strip())
            else:
                label, _, value = line.partition(" :")
                element = SubElement(parents[-1][1], _slug(label))
                element.text = value
            parents.append((depth, element))
        logs.append(parents[0][1])
    return logs


def _slug(words):
    return re.sub(r"[^a-z0-9]+", "_", words.lower().replace(".", "")).strip("_")


def _word(element, paths):
    """The first of these paths that has a reading."""
    found = ((element.findtext(path) or "").strip() for path in paths.split())
    return next((text for text in found if not _ABSENT.fullmatch(text)), None)


def _number(element, paths, unit=1):
    found = re.fullmatch(r"P?(-?\d{1,20}) ?(x|%|C|MiB|MHz)?", _word(element, paths) or "")
    return found and int(found[1]) * unit


def _milliwatts(gpu, names):
    paths = (f"{section}/{name}" for name in names.split() for section in ("gpu_power_readings", "power_readings"))
    found = re.fullmatch(r"(\d{1,6}(\.\d+)?) W", _word(gpu, " ".join(paths)) or "")
    return found and round(float(found[1]) * 1000)


def _choice(element, paths, choices, other=None):
    word = _word(element, paths)
    return word and choices.get(_slug(word), other)


def _cards(log, text):
    gpus, attached = log.findall("gpu"), _number(log, "attached_gpus")
    if not gpus or len(gpus) != attached:
        raise CaptureError(f"it lists {len(gpus)} of {attached or 'no'} attached GPUs; is it cut short?")
    cards = [_card(gpu, number, text) for number, gpu in enumerate(gpus)]
    if len({card.values["pci"] for card in cards}) < len(cards):
        raise CaptureError("two of its GPUs have the same PCI address")
    return cards


def _card(gpu, number, text):
    address, name = _ADDRESS.fullmatch(gpu.get("id", "")), _word(gpu, "product_name")
    if not address or not name or gpu.find("processes") is None:
        raise CaptureError(f"GPU {number} lacks its address, name or processes; is it cut short, or made with -d?")
    values = {
        "name": name,
        "pci": f"{int(address[1], 16):04x}:{address[2].lower()}",
        # Masking may have made the UUIDs equal.
        "uuid": f"GPU-{number:08x}{(_word(gpu, 'uuid gpu_uuid') or '')[12:] or '-0000-0000-0000-000000000000'}",
        "serial": _word(gpu, "serial serial_number"),
        "vbios": _word(gpu, "vbios_version"),
        "memory": _number(gpu, "fb_memory_usage/total", MIB),
        "used": _number(gpu, "fb_memory_usage/used", MIB),
        "compute_mode": _choice(gpu, "compute_mode", _COMPUTE_MODES),
        "recovery": _choice(gpu, "gpu_recovery_action", _RECOVERIES, other=255),
        "reasons": _reasons(gpu),
        "max_clock.1": _number(gpu, "max_clocks/sm_clock max_clocks/sm"),
        # NVML gives the average where the card has one.
        "milliwatts": _milliwatts(gpu, "average_power_draw power_draw instant_power_draw instantaneous_power_draw"),
        "max_milliwatts": _milliwatts(gpu, "current_power_limit enforced_power_limit power_limit"),
        "limits": _limits(gpu, ""),
        "t_limits": _limits(gpu, "tlimit_"),
        "links": _links(_listed_under(text, number, r"Link (\d+): (.*)")),
    }
    values |= {key: _number(gpu, paths) for key, paths in _NUMBERS.items()}
    values |= {key: _choice(gpu, paths, _YES_NO) for key, paths in _FLAGS.items()} | _ecc(gpu) | _fabric(gpu)
    profiles = {int(index): name for name, index in _listed_under(text, number, r"MIG (\S+) +Device +(\d+):.*")}
    return Card(
        {key: value for key, value in values.items() if value is not None},
        device_id=_hex(gpu, "pci/pci_device_id pci/device_id", 0) >> 16 & 0xFFFF,
        pci_class=0x300 | _hex(gpu, "pci/pci_sub_class pci/sub_classcode", 2) & 0xFF,
        processes=_processes(gpu.find("processes")),
        instances=[_instance(each, profiles.get(index)) for index, each in enumerate(gpu.iter("mig_device"))],
    )


def _hex(gpu, paths, default):
    found = re.fullmatch(r"(0x)?[0-9A-Fa-f]+", _word(gpu, paths) or "")
    return int(found[0], 16) if found else default


def _limits(gpu, kind):
    paths = "temperature/gpu_temp_{0}_{2}threshold temperature/{1}_{2}temp temperature/{1}_{2}temp_specification"
    return tuple(_number(gpu, paths.format(xml, text, kind)) for xml, text in _LIMITS)


def _reasons(gpu):
    states = {
        bit: reason.text.strip() == "Active"
        for group in (*gpu.findall("clocks_event_reasons"), *gpu.findall("clocks_throttle_reasons"))
        for reason in group.iter()
        for bit, name in _REASONS.items()
        if re.fullmatch(rf"(clocks_\w+_reason_)?({name})", reason.tag) and "Active" in (reason.text or "")
    }
    return sum(bit for bit, active in states.items() if active) if states else None


def _ecc(gpu):
    """NVML gives totals, where nvidia-smi gives SRAM and DRAM apart, or on old cards single and double bits."""
    values = {}
    for prefix, span in (("", "volatile"), ("lifetime_", "aggregate")):
        for key, word, bits in (("corrected", "correctable", "single"), ("uncorrected", "uncorrectable", "double")):
            parts = [f"{memory}_{word}" for memory in ("dram", "sram")]
            parts += [f"sram_{word}_{kind}" for kind in ("parity", "secded", "sec_ded")] + [f"{bits}_bit/total"]
            counts = [count for part in parts if (count := _number(gpu, f"ecc_errors/{span}/{part}")) is not None]
            values[prefix + key] = sum(counts) if counts else None
    return values


def _fabric(gpu):
    if (state := _choice(gpu, "fabric/state", _FABRIC_STATES)) is None:
        return {}
    mask = sum(
        (_choice(gpu, f"fabric/health/{part}", words) or 0) << shift for part, (shift, words) in _FABRIC_HEALTH.items()
    )
    mask |= (_choice(gpu, "fabric/health/incorrect_configuration", {"none": 1}, other=2) or 0) << 8
    status = _choice(gpu, "fabric/status", {"success": 0}, other=999) or 0
    return {"fabric_state": state, "fabric_status": status, "fabric_mask": mask}


def _listed_under(text, number, pattern):
    """The matching lines under this GPU in the output of `nvidia-smi -L` or `nvlink -s`, if the file has that."""
    for block in re.findall(rf"(?m)^GPU {number}: .*\n((?:[ \t]+\S.*\n?)+)", text):
        if found := re.findall(rf"(?m)^[ \t]+{pattern}$", block):
            return found
    return []


def _links(listed):
    return [int("inactive" not in speed.lower()) for _, speed in listed] or None


def _ids(element):
    ids = _number(element, "gpu_instance_id"), _number(element, "compute_instance_id")
    return None if None in ids else ids


def _instance(device, profile):
    memory, used = (_number(device, f"fb_memory_usage/{n} shared_fb_memory_usage/{n}", MIB) for n in ("total", "used"))
    return Instance(_ids(device), profile, memory, used)


def _processes(section):
    records, record = section.findall("process_info"), Element("process_info")
    # In the text, a process's instance ids come before its `Process ID`, and the rest is under that.
    for line in section:
        if line.tag in ("gpu_instance_id", "compute_instance_id"):
            record.append(line)
        elif line.tag == "process_id":
            record.extend([line, *line])
            records.append(record)
            record = Element("process_info")
    return [
        Process(pid, _word(each, "type") or "C", _command(_word(each, "process_name name") or ""), _ids(each))
        for each in records
        if (pid := _number(each, "pid process_id"))
    ]


def _command(line):
    """The name that the kernel gives a process: 15 characters of its program's."""
    return PurePosixPath(line.partition(" ")[0]).name[:15] or "unknown"
