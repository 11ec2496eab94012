"""`check`. Its exit status can drain a node, so only a fault may exit with 2."""

import asyncio
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from gpu_watchdog.agent.reset_lock import ResetUnderWayError
from gpu_watchdog.cli.options import Answer, Config, Form, Verdict, duration
from gpu_watchdog.cli.output import hard_timeout, ignore_broken_pipe, print_json, print_lines, print_table
from gpu_watchdog.config.problems import ConfigError
from gpu_watchdog.config.settings import load_settings
from gpu_watchdog.fleet.check import Finding, judge_poll, not_yet_judged, poll_once
from gpu_watchdog.fleet.components import COMPONENT_HEADS, ComponentView, component_rows, view_components
from gpu_watchdog.fleet.excuses import apply_excuses
from gpu_watchdog.fleet.health import WORST_FIRST
from gpu_watchdog.fleet.readings import GPU_HEADS, gpu_cells
from gpu_watchdog.model.snapshot import GpuReading
from gpu_watchdog.model.text import format_duration, one_line, plural
from gpu_watchdog.rules.loading import rules_in_force

UNKNOWN = 3
_NAGIOS = {
    "healthy": ("ok", 0),
    "warning": ("warning", 1),
    "critical": ("critical", 2),
    "unknown": ("unknown", UNKNOWN),
}
# Time to end the poll's children, which the hard timeout cannot do.
_TO_CLEAN_UP = 3.0


def check(
    config: Config = None,
    output: Answer = Form.TABLE,
    timeout: Annotated[
        float | None, typer.Option(parser=duration, metavar="DURATION", help="Give up after this; 50s if not given.")
    ] = None,
    fail_unusable: Annotated[
        bool,
        typer.Option("--fail-unusable", help="Exit with 2 at once if the driver or the fabric would stop a job."),
    ] = False,
) -> None:
    """Read this machine's GPUs, ports and sensors once and judge them by the rules, with no need of a daemon or bus.

    Exits 0 if all is well, 1 for a warning, 2 for what is critical or would cordon, and 3 if unknown.
    """
    seconds = 50.0 if timeout is None else timeout
    late = f"no result in {format_duration(seconds)}"
    with hard_timeout(seconds + _TO_CLEAN_UP, lambda: _unknown(output, late), UNKNOWN):
        try:
            status = _check(config, output, time.monotonic() + seconds, fail_unusable)
        except TimeoutError:
            status = _unknown(output, late)
        except ResetUnderWayError as error:
            status = _unknown(output, str(error))
        except ConfigError as error:
            status = _unknown(output, *error.problems)
        except Exception as error:  # A traceback would end with 1, which reads as a mere warning.
            status = _unknown(output, f"the check itself failed: {error!r}")
    raise Verdict(status)


def _check(config: Path | None, output: Form, deadline: float, fail_unusable: bool) -> int:
    settings = load_settings(config)
    rules, seconds = rules_in_force(settings.engine), deadline - time.monotonic()
    report, events = asyncio.run(asyncio.wait_for(poll_once(settings, seconds), seconds))
    gpus = report.gpus
    findings, health = judge_poll(events, settings.engine, rules, settings.agent.node)
    findings += not_yet_judged(report, health)
    for finding in findings if fail_unusable else ():
        # The rules give these time to clear, since they often do.
        if finding.event and finding.event.data.get("blocks_jobs"):
            finding.status = "critical"
    apply_excuses(findings, settings)
    none_found = not gpus and settings.agent.expected_gpus != 0
    if none_found and all(each.status in ("warning", "healthy") for each in findings):
        findings.append(Finding(status="unknown", message="no GPU was found"))
    cells = [gpu_cells(each, health.of_gpu(each.slot, bool(each.lost))) for each in gpus]
    # They have just been read, whatever is wrong with the GPUs' driver.
    components = view_components(report.components, replace(health, known=True))
    return _print(output, findings, settings.agent.node, gpus, cells, components)


def _unknown(output: Form, *problems: str) -> int:
    return _print(output, [Finding(status="unknown", message=problem) for problem in problems])


def _print(
    output: Form,
    findings: list[Finding],
    node: str | None = None,
    gpus: Sequence[GpuReading] = (),
    cells: Sequence[list[object]] = (),
    components: Sequence[ComponentView] = (),
) -> int:
    """Returns the exit status, whether or not anybody reads the output."""
    findings.sort(key=lambda finding: WORST_FIRST.index(finding.status))
    name, status = _NAGIOS[findings[0].status if findings else "healthy"]
    if status:
        others = sum(each.status != "healthy" for each in findings) - 1
        summary = findings[0].message + (f" (and {others} more)" if others else "")
    else:
        models = ", ".join(f"{count} x {sku}" for sku, count in Counter(each.gpu.sku or "GPU" for each in gpus).items())
        summary = f"{plural(len(gpus), 'GPU')}, no faults" + (f" ({models})" if models else "")
    with ignore_broken_pipe():
        if output is Form.JSON:
            listed = [each.model_dump(mode="json") | {"status": _NAGIOS[each.status][0]} for each in findings]
            readings = [each.model_dump(mode="json") for each in gpus]
            result = {"node": node, "status": name, "summary": summary, "findings": listed, "gpus": readings}
            print_json(result | {"components": [each.model_dump() for each in components]})
        else:
            _print_text(f"GPU {name.upper()}: {one_line(summary, 300)}", gpus, cells, components, findings)
    return status


def _print_text(
    headline: str,
    gpus: Sequence[GpuReading],
    cells: Sequence[list[object]],
    components: Sequence[ComponentView],
    findings: list[Finding],
) -> None:
    figures = f"gpus={len(gpus)} lost={sum(bool(each.lost) for each in gpus)}"
    if degrees := [core.celsius for each in gpus if (core := each.temperatures.get("core"))]:
        figures += f" hottest={max(degrees):g}"
    if watched := [each.health for each in components if each.health != "not watched"]:
        figures += f" components={len(watched)} components_faulty={watched.count('faulty')}"
    print(_no_bar(headline) + (f" | {figures}" if gpus or watched else ""))
    _print_table(GPU_HEADS, cells)
    _print_table(COMPONENT_HEADS, component_rows(components))
    for each in findings:
        about = ", ".join(filter(None, (each.rule and f"rule {each.rule}", each.action)))
        level = "INFO" if each.status == "healthy" else each.status.upper()
        lines = ["", f"{level}: {each.message}" + (f" [{about}]" if about else "")]
        print_lines(map(_no_bar, [*lines, *([f"  {each.next_step}"] if each.next_step else [])]))


def _print_table(heads: Sequence[str], rows: Sequence[Iterable[object]]) -> None:
    if rows:
        print()
        print_table(heads, ([_no_bar(cell) if isinstance(cell, str) else cell for cell in row] for row in rows))


def _no_bar(text: str) -> str:
    """Nagios reads what follows a bar, on any line, as performance data."""
    return text.replace("|", "¦")
