"""`events`: prints or follows the history, with filters."""

import json
import signal
import sys
import time
from contextlib import aclosing
from datetime import datetime
from typing import Annotated

import typer

from gpu_watchdog.bus.port import Bus
from gpu_watchdog.cli.options import Config, Format, NodeOption, Output, node_names, on_bus
from gpu_watchdog.cli.output import ignore_broken_pipe, print_csv, print_lines
from gpu_watchdog.config.problems import unknown_node
from gpu_watchdog.fleet.evidence import evidence as record_of
from gpu_watchdog.fleet.filters import Selection, find_card, parse_moment, parse_slot, parse_types
from gpu_watchdog.model.events.base import Event
from gpu_watchdog.model.events.catalog import describe
from gpu_watchdog.model.text import one_line, stamp
from gpu_watchdog.store.history import position_since, read_events
from gpu_watchdog.store.views import read_engine


def _moment(text: str) -> datetime:
    try:
        return parse_moment(text, time.time())
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None


Moment = Annotated[
    datetime | None,
    typer.Option(parser=_moment, metavar="WHEN", help="A time ago, such as 2h, or a date and time in UTC."),
]


def events(
    config: Config = None,
    output: Output = Format.TABLE,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep printing new events.")] = False,
    nodes: NodeOption = None,
    gpu: Annotated[
        str | None,
        typer.Option(help="Only one GPU's: a UUID or serial, on any node; a PCI address; or an index, with --node."),
    ] = None,
    types: Annotated[
        list[str] | None, typer.Option("--type", help="Such as device.lost, xid or '*.failed'. May be repeated.")
    ] = None,
    since: Moment = None,
    until: Moment = None,
    evidence: Annotated[
        bool, typer.Option("--evidence", help="With --gpu: print the card's record, for a warranty return.")
    ] = False,
) -> None:
    """Print the history: agents' events, the engine's decisions and operators' commands. JSON is one event a line."""
    if evidence and (gpu is None or follow or output is not Format.TABLE):
        raise typer.BadParameter("needs --gpu, and takes neither --follow nor --output", param_hint="--evidence")
    if until and (follow or (since and since > until)):
        raise typer.BadParameter("must come after --since, and cannot go with --follow", param_hint="--until")
    names = set(node_names(nodes or ()))
    node = min(names) if len(names) == 1 else None
    if evidence and len(names) > 1:
        raise typer.BadParameter("is about one card, so give at most one --node", param_hint="--evidence")
    slot = None if gpu is None else parse_slot(gpu, min(names, default=None))
    selection = Selection(parse_types(types or ()), since, until, slot)

    async def show(bus: Bus) -> None:
        if gpu is not None and (evidence or not selection.gpu):
            selection.gpu = card = await find_card(bus, gpu, node)
            if evidence:
                return print_lines(await record_of(bus, card, selection, time.time()))
        read = shown = 0
        if output is Format.CSV:
            print_csv(("time", "node", "type", "summary", "id", "data"))
        # Which events are about a GPU depends on the earlier ones.
        after = await position_since(bus, since) if since and not selection.gpu else 0
        async with aclosing(read_events(bus, node=node, follow=follow, after=after)) as history:
            async for event in history:
                read += 1
                if (not names or event.node in names) and selection.takes(event):
                    shown += 1
                    _print(event, output)
                    if follow:
                        sys.stdout.flush()
        if not shown and output is Format.TABLE:
            print(await _why_none(bus, None if read else node), file=sys.stderr)
        return None

    if follow:
        # A shell starts its background jobs with this signal ignored.
        signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with ignore_broken_pipe():
            on_bus(config, show)
    except KeyboardInterrupt:
        if not follow:
            raise


async def _why_none(bus: Bus, node: str | None) -> str:
    if node is None or node in (known := (await read_engine(bus)).state.nodes):
        return "No events match."
    return one_line(f"No events match: {unknown_node(node, known)}")


def _print(event: Event, output: Format) -> None:
    if output is Format.JSON:
        print(json.dumps(event.model_dump(mode="json"), separators=(",", ":")))
    elif output is Format.CSV:
        print_csv((event.time.isoformat(), event.node, event.type, describe(event), event.id, event.data))
    else:
        print(f"{stamp(event.time)}  {one_line(event.node):<14}  {event.type:<21}  {describe(event)}")
