"""`gpus` and `wait`, which take the same filters."""

import asyncio
import re
import sys
from dataclasses import replace
from functools import lru_cache
from itertools import chain
from operator import itemgetter
from typing import Annotated, Literal

import typer

from gpu_watchdog.cli.options import Config, Format, NodeOption, Output, duration, node_names, on_bus, pairs
from gpu_watchdog.cli.output import Columns, Row, print_rows
from gpu_watchdog.config.problems import ConfigError, unknown
from gpu_watchdog.config.settings import load_settings
from gpu_watchdog.fleet import totals
from gpu_watchdog.fleet.inventory import Inventory, Source, read_inventory
from gpu_watchdog.fleet.rows import FIELDS
from gpu_watchdog.fleet.selection import Wanted, any_of, parse_memory
from gpu_watchdog.fleet.waiting import announce, remarks, wait_for
from gpu_watchdog.model.actions import ActionError
from gpu_watchdog.model.text import format_duration, one_line, plural
from gpu_watchdog.schedulers import resource

TIMED_OUT = 124
NOT_NOTIFIED = 3


Sku = Annotated[
    list[str] | None, typer.Option(metavar="TEXT", help="Part of the model's name, in any case: v100. Repeatable.")
]

User = Annotated[
    list[str] | None, typer.Option(metavar="NAME", help="Only the GPUs of this user or namespace. Repeatable.")
]

Vendor = Annotated[str | None, typer.Option(metavar="NAME", help="Such as nvidia or amd.")]

MinMemory = Annotated[str | None, typer.Option(metavar="SIZE", help="Such as 32GB. A card sold as that size matches.")]

Count = Annotated[int, typer.Option(min=1, metavar="N", help="At least this many such GPUs on one node.")]

Label = Annotated[list[str] | None, typer.Option(metavar="NAME=VALUE", help="A label of the node. Repeatable.")]

Device = Annotated[
    list[str] | None, typer.Option(metavar="RESOURCE=N", help="This many on one node: amd.com/gpu=2. Repeatable.")
]


def gpus(
    config: Config = None,
    output: Output = Format.TABLE,
    by: Annotated[
        Literal["gpu", "node", "sku", "process"], typer.Option(case_sensitive=False, help="What each row shows.")
    ] = "gpu",
    free: Annotated[bool, typer.Option("--free", help="Only what a job could have now.")] = False,
    sku: Sku = None,
    vendor: Vendor = None,
    min_memory: MinMemory = None,
    count: Count = 1,
    label: Label = None,
    device: Device = None,
    node: NodeOption = None,
    user: User = None,
    source: Annotated[Source, typer.Option(case_sensitive=False, help="Whose view to show.")] = "all",
) -> None:
    """List the fleet's GPUs, who has them, and which are free. For example: gpus --free --sku h100 --count 4"""
    wanted = replace(read_filters(sku, vendor, min_memory, count, label, device, node, free=free), users=any_of(user))
    if user and not wanted.users:
        raise typer.BadParameter("the name is empty", param_hint="--user")
    inventory = on_bus(config, lambda bus: read_inventory(bus, wanted))
    rows = inventory.select(wanted, source)
    first = next(rows, None)
    rows, empty = (chain([first], rows), "") if first else (rows, _why_none(inventory, source))
    if by == "gpu":
        print_rows(rows, output, FIELDS, _GPU_COLUMNS, empty)
    elif by == "node":
        print_rows(totals.by_node(rows), output, totals.NODE_FIELDS, _NODE_COLUMNS, empty)
    elif by == "sku":
        print_rows(totals.by_sku(rows), output, totals.SKU_FIELDS, _SKU_COLUMNS, empty)
    else:
        every = list(rows)
        empty = empty or f"No process or job is known on the {plural(len(every), 'GPU')}."
        print_rows(totals.by_process(every, wanted.users), output, totals.PROCESS_FIELDS, _PROCESS_COLUMNS, empty)
    for remark in filter(None, (inventory.misspelt(wanted.nodes), inventory.caveat(source))):
        _remark(remark)


def _why_none(inventory: Inventory, source: Source) -> str:
    if inventory.unread:
        return "No GPU fits."
    count = inventory.count(source)
    return f"None of the {plural(count, 'GPU')} fits." if count else "No GPU has been reported."


def read_filters(
    skus: list[str] | None,
    vendor: str | None,
    min_memory: str | None,
    count: int,
    labels: list[str] | None,
    devices: list[str] | None,
    nodes: list[str] | None,
    *,
    free: bool,
) -> Wanted:
    try:
        memory = None if min_memory is None else parse_memory(min_memory)
    except ValueError as error:
        raise typer.BadParameter(one_line(str(error)), param_hint="--min-memory") from None
    amounts = {}
    for given in devices or ():
        if not (found := re.fullmatch(r"([^=]+)(?:=([1-9][0-9]{0,8}))?", given)):
            raise typer.BadParameter(f"write {given!r} as RESOURCE=N, such as amd.com/gpu=2", param_hint="--device")
        amounts[found[1]] = int(found[2] or 1)
    names = frozenset(node_names(nodes or ()))
    return Wanted(any_of(skus), vendor, memory, free, count, pairs(labels, "--label"), amounts, names)


@lru_cache(256)
def _size(memory_bytes: int | None) -> str | None:
    return None if memory_bytes is None else f"{memory_bytes / 2**30:.1f}".removesuffix(".0") + " GiB"


_duration = lru_cache(256)(format_duration)


def _age(row: Row) -> str | None:
    return None if row["age_seconds"] is None else _duration(round(row["age_seconds"]))


def _sharing(row: Row) -> str | None:
    if not row["shares"]:
        return str(row["sharing"] or "")
    if row["sharing"] != "mig" and resource(row["resource"]).counts_memory:
        return f"{row['sharing']}: {_size(row['memory_left_bytes'])} left"
    parts = (f"{share['free']}/{share['count']} {share['profile'] or ''}".rstrip() for share in row["shares"])
    return f"{row['sharing']}: {', '.join(parts)} free"


def _used(memory_bytes: int | None) -> str | None:
    return f"{memory_bytes / 2**20:.0f} MiB" if memory_bytes and memory_bytes < 2**30 else _size(memory_bytes)


def _load(row: Row) -> str | None:
    return None if row["utilization_percent"] is None else f"{row['utilization_percent']}%"


def _time(holder: Row) -> str | None:
    return None if holder["seconds"] is None else _duration(holder["seconds"])


def _work(holder: Row) -> str | None:
    """The Slurm job or the pod. A pod that the scheduler has not named has only its UID."""
    pod: str | None = holder["pod"]
    return f"job {holder['job']}" if holder["job"] else f"pod {pod}" if pod and "/" not in pod else pod


def _holder(holder: Row) -> str:
    """Such as `ada (job 4711): python, 61.2 GiB, 3h12m`."""
    user, process = holder["user"], holder["process"] or (holder["pid"] and f"pid {holder['pid']}")
    what, process = (work, process) if (work := _work(holder)) else (process, None)
    who = f"{user} ({what})" if user and not str(what).startswith(f"{user}/") else str(what)
    details = ", ".join(filter(None, (process, _used(holder["memory_bytes"]), _time(holder))))
    return f"{who}: {details}" if details else who


def _holders_or_reason(row: Row) -> str:
    return "; ".join(filter(None, (_some([_holder(each) for each in row["holders"]], "; "), row["reason"])))


def _some(items: list[str], between: str = ", ") -> str:
    return between.join(items[:3]) + (f" and {len(items) - 3} more" if len(items) > 3 else "")


def _plain(*names: str) -> Columns:
    return {name.replace("_", " "): itemgetter(name) for name in names}


GPU_IDENTITY: Columns = {
    **_plain("node", "index", "uuid", "vendor", "sku"),
    "memory": lambda row: _size(row["memory_bytes"]),
    "sharing": _sharing,
    "resource": lambda row: ", ".join(share["resource"] or "?" for share in row["shares"]) or row["resource"],
}

_GPU_COLUMNS: Columns = {
    **GPU_IDENTITY,
    **_plain("health", "state"),
    "age": _age,
    "used": lambda row: _used(row["memory_used_bytes"]),
    "load": _load,
    "users or reason": _holders_or_reason,
}

_PROCESS_COLUMNS: Columns = {
    **_plain("node", "index", "user"),
    "job or pod": _work,
    **_plain("pid", "process"),
    "memory": lambda row: _used(row["memory_bytes"]),
    "gpu load": _load,
    "time": _time,
}

_SUMS: Columns = {
    **_plain("vendor", "sku"),
    "memory": lambda row: _size(row["memory_bytes"]),
    "sharing": lambda row: ", ".join(row["sharing"]),
    "resource": lambda row: ", ".join(row["resource"]),
    **_plain("gpus", "free", "partly_free", "in_use", "unavailable"),
}

_NODE_COLUMNS: Columns = {
    **_plain("node"),
    **_SUMS,
    "age": _age,
    "users or reason": lambda row: "; ".join(filter(None, (_some(row["users"]), *row["reasons"]))),
}

_SKU_COLUMNS: Columns = {**_SUMS, **_plain("nodes", "most_free_on_a_node"), "age": _age}


def wait(
    config: Config = None,
    output: Output = Format.TABLE,
    sku: Sku = None,
    vendor: Vendor = None,
    min_memory: MinMemory = None,
    count: Count = 1,
    label: Label = None,
    device: Device = None,
    node: NodeOption = None,
    timeout: Annotated[
        float | None, typer.Option(parser=duration, metavar="DURATION", help="Give up then, with exit status 124.")
    ] = None,
    notify: Annotated[str | None, typer.Option(metavar="RECEIVER", help="Also notify one of engine.receivers.")] = None,
) -> None:
    """Wait until such GPUs are free, and print where. Nothing is reserved. For example: wait --sku h100 --count 4"""
    wanted = read_filters(sku, vendor, min_memory, count, label, device, node, free=True)
    settings = load_settings(config)
    if notify is not None and notify not in settings.engine.receivers:
        raise ConfigError(f"--notify: {unknown('receiver', notify, settings.engine.receivers)}")
    receiver = None if notify is None else settings.engine.receivers[notify].open()

    rows = on_bus(settings, lambda bus: wait_for(bus, wanted, timeout, _remark))
    if not rows:
        _remark(f"Not free within {format_duration(timeout or 0)}.")
        raise typer.Exit(TIMED_OUT)
    print_rows(rows, output, FIELDS, GPU_IDENTITY, "")
    sys.stdout.flush()
    for remark in remarks(rows):
        _remark(remark)
    if receiver:
        try:
            asyncio.run(announce(receiver, rows))
        except ActionError as error:
            _remark(f"The GPUs are free, but {notify} was not notified: {error}")
            raise typer.Exit(NOT_NOTIFIED) from None


def _remark(text: str) -> None:
    print(one_line(text), file=sys.stderr)
