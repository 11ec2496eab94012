"""Whether the fans and power supplies can be read. The watchdog works without them, so nothing here is a failure."""

import asyncio
import shutil

from gpu_watchdog.config.settings import Settings
from gpu_watchdog.model.actions import Diagnosis
from gpu_watchdog.model.text import format_duration, plural
from gpu_watchdog.probes.bmc import Bmc
from gpu_watchdog.signals.sensors import FAN, SUPPLY

WAIT = 20.0
_TRY = "Try `ipmitool sdr elist`. If that hangs, restart the BMC."


async def check_bmc(settings: Settings) -> list[Diagnosis]:
    """For a machine that has one."""
    if not shutil.which("ipmitool"):
        return _warning("there is no ipmitool, so fans and power supplies are not watched", "Install ipmitool.")
    bmc = Bmc(settings, once=True)
    try:
        async with asyncio.timeout(WAIT):
            kinds = [each.component.kind for each in await bmc.read([])]
    except TimeoutError:
        return _warning(f"no answer in {format_duration(WAIT)}", f"A first reading can take minutes. {_TRY}")
    if bmc.problem and "Could not open device" in bmc.problem:
        # ipmitool gives the error of the last path that it tried, which is seldom the one that exists.
        mend = "Run as root, as the agent's unit does; in a container, pass in /dev/ipmi0."
        return _warning("ipmitool cannot open the BMC's device", mend)
    if bmc.problem:
        return _warning(bmc.problem, _TRY)
    counts = (plural(kinds.count(kind), f"{kind} sensor") for kind in (FAN, SUPPLY))
    return [Diagnosis("bmc", "ok", ", ".join(counts))]


def _warning(detail: str, mend: str) -> list[Diagnosis]:
    return [Diagnosis("bmc", "warning", detail, mend)]
