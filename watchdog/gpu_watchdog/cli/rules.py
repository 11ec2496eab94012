"""`rules check`, `rules test` and `rules backtest`: try rules without touching the fleet."""

import asyncio
import sys
from datetime import UTC, datetime
from operator import itemgetter
from pathlib import Path
from tempfile import TemporaryFile
from typing import Annotated

import typer

from gpu_watchdog.cli.options import Config, Format, Output, on_bus
from gpu_watchdog.cli.output import Row, print_rows, print_table
from gpu_watchdog.cli.progress import progress_bar
from gpu_watchdog.config.engine import EngineSettings
from gpu_watchdog.config.problems import ConfigError
from gpu_watchdog.config.settings import load_settings
from gpu_watchdog.doctor.rules import review
from gpu_watchdog.model.events.base import Event
from gpu_watchdog.model.events.catalog import describe
from gpu_watchdog.model.text import format_duration, one_line, plural
from gpu_watchdog.replay.backtest import FIELDS, MEASURES, REMEDY_FIELDS, TOTAL, Trial, compare, replay
from gpu_watchdog.replay.case_runner import Outcome, Pair, judge, passed, subject_of
from gpu_watchdog.replay.coverage import COVERAGE
from gpu_watchdog.replay.history import History, read_bus, read_file
from gpu_watchdog.replay.simulation import Setup, setup_for
from gpu_watchdog.replay.suite import ReadyCase, cases_under, load_cases
from gpu_watchdog.rules.candidates import are_extra, with_candidate
from gpu_watchdog.rules.loading import enabled, written_rules

_DECISION_FIELDS = ("time", "node", "type", "rule", "summary")

Extra = Annotated[
    bool, typer.Option("--extra", help="Lay the paths over the engine's rules, as engine.extra_rules does.")
]

rules = typer.Typer(no_args_is_help=True, help="Work with rule files.")


@rules.command()
def backtest(
    paths: Annotated[
        list[Path] | None,
        typer.Argument(metavar="PATH...", help="The candidate rules, as files or folders. Default: the engine's."),
    ] = None,
    config: Config = None,
    output: Output = Format.TABLE,
    events: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Replay a file from `events --output json`, not the bus.")
    ] = None,
    decisions: Annotated[bool, typer.Option("--decisions", help="List the candidate's decisions instead.")] = False,
    extra: Extra = False,
) -> None:
    """Replay the history against other rules, and count what they would have done beside the current ones.

    It only reads: no node is cordoned, no command is run and nobody is notified.
    """
    settings = load_settings(config)
    new, old = setup_for(_candidate(settings.engine, paths, extra)), setup_for(settings.engine)
    listed: list[Row] = []
    with TemporaryFile() as spool:
        history = History(spool, settings.engine.scheduler.node_labels if settings.engine.scheduler else ())
        with progress_bar("Reading") as progress:
            if events:
                read_file(events, history, progress)
            else:
                on_bus(settings, lambda bus: read_bus(bus, history, progress))
        if history.start is None:
            raise ConfigError(f"{events or 'the bus'} holds no events to replay")
        candidate = Trial(new, history, (lambda event: listed.append(_as_row(event))) if decisions else None)
        current = Trial(old, history) if paths and not decisions else candidate
        with progress_bar("Replaying") as progress:
            replay(history, list(dict.fromkeys([candidate, current])), progress)
    _warn(history, candidate, from_file=bool(events))
    if decisions:
        columns = {name: itemgetter(name) for name in _DECISION_FIELDS}
        print_rows(listed, output, _DECISION_FIELDS, columns, "No decisions.")
    elif output is Format.TABLE:
        _print_comparison(history, candidate, current)
    else:
        fields = (*FIELDS, *REMEDY_FIELDS) if settings.engine.remediation else FIELDS
        print_rows(compare(candidate, current), output, fields, {}, "")


def _as_row(event: Event) -> Row:
    time = event.time.isoformat(timespec="milliseconds").replace("+00:00", "Z")
    values = (time, event.node, event.type, event.data.get("rule"), describe(event))
    return dict(zip(_DECISION_FIELDS, values, strict=True))


def _warn(history: History, candidate: Trial, from_file: bool) -> None:
    for rule, error in candidate.failures.items():
        print(one_line(f'rule "{rule}" failed on an event: {error}'), file=sys.stderr)
    if from_file and history.far_behind:
        print(
            f"{plural(history.far_behind, 'event')} came late, or after one from a clock that runs fast;"
            " each was replayed at the latest time before it in the file",
            file=sys.stderr,
        )


def _print_comparison(history: History, candidate: Trial, current: Trial) -> None:
    start, (nodes, limit) = history.start or 0, candidate.fleet
    print(
        f"{plural(history.length, 'event')} in {format_duration(history.end - start)}"
        f" from {datetime.fromtimestamp(start, UTC):%Y-%m-%d %H:%M %Z}, on {plural(nodes, 'node')},"
        f" of which {limit:,} may be out. Each cell is current -> candidate.\n"
    )
    rows = [row for row in compare(candidate, current) if row["rule"] == TOTAL or any(map(row.get, FIELDS[1:]))]
    heads = ["rule", "incidents", "cordons", "node-hours out", "notifications"]
    cells = [[row["rule"], *(_change(row[f"current_{name}"], row[name]) for name in MEASURES)] for row in rows]
    if "remedies" in rows[-1]:
        heads.append("remedies begun")
        for row, line in zip(rows, cells, strict=True):
            line.append(f"{_steps(row['current_remedies'])} -> {_steps(row['remedies'])}")
    print_table(heads, cells)
    if candidate.budget_ran_out or current.budget_ran_out:
        print(f"\nTimes that the budget ran out: {current.budget_ran_out} -> {candidate.budget_ran_out}")


def _steps(counts: dict[str, int] | None) -> str:
    return "-" if counts is None else ", ".join(f"{count:,} {step}" for step, count in counts.items()) or "0"


def _change(*figures: float | None) -> str:
    return " -> ".join("-" if figure is None else f"{figure:,}" for figure in figures)


@rules.command()
def check(
    paths: Annotated[
        list[Path] | None, typer.Argument(metavar="PATH...", help="Files or folders. Default: the engine's rules.")
    ] = None,
    config: Config = None,
    extra: Extra = False,
) -> None:
    """Look for mistakes in rules, as the engine does at start. With --config, receiver names are checked too.

    It warns of faults that no rule covers and of rules that cannot fire. Warnings do not change the exit status.
    """
    settings = load_settings(config)
    engine = _candidate(settings.engine, paths, extra)
    written = written_rules(engine, check_targets=bool(config or not paths))
    replaces = bool(paths) and engine.rules == paths
    counted = enabled([each for each in written if each.source != "fallback" or not replaces])
    print(f"{plural(len(counted), 'rule')}, no mistakes.")
    for warning in asyncio.run(review(settings.model_copy(update={"engine": engine}), written)):
        print(one_line(f"Warning: {warning.detail}"), one_line(f"  To fix: {warning.mend}"), sep="\n", file=sys.stderr)
        if replaces and warning.check == COVERAGE:
            print("  To check files as extra rules, add --extra.", file=sys.stderr)


def _candidate(engine: EngineSettings, paths: list[Path] | None, extra: bool) -> EngineSettings:
    if paths and not extra and (extra := are_extra(engine, paths)):
        print("Read as extra rules, as with --extra.", file=sys.stderr)
    return with_candidate(engine, paths or [], extra)


@rules.command()
def test(
    paths: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="PATH...", help="Cases, or rules with cases in tests/ beside them. Default: the engine's rules."
        ),
    ] = None,
    config: Config = None,
    extra: Extra = False,
) -> None:
    """Run cases in virtual time: events at given times, and what the rules should do. Exits with 1 if any fails."""
    engine = load_settings(config).engine
    cases, failed = load_cases(paths or [], engine, extra and bool(paths)), 0
    for ready in cases:
        if not passed(pairs := _judge(ready)):
            failed += 1
            print(one_line(f"{ready.where}: FAILED: {ready.case.name}"))
            print_table(["", "at", "node", "rule", "expected", "actual"], map(_side_by_side, pairs))
            print()
    print(f"{plural(len(cases), 'case')}, {f'{failed:,} failed' if failed else 'all passed'}.")
    setups = [ready.setup for ready in cases]
    if engine.extra_rules and not paths:
        setups.append(setup_for(EngineSettings(rules=engine.rules, extra_rules=engine.extra_rules)))
    if with_extra := [setup for setup in setups if setup.engine.extra_rules]:
        _print_changes(with_extra[-1])
    if all(path.is_dir() for path in paths or ()) and (untested := _untested(cases, setups)):
        print(f"No case is about: {', '.join(untested)}.")
    raise typer.Exit(1 if failed else 0)


def _judge(ready: ReadyCase) -> list[Pair]:
    try:
        return judge(ready)
    except ConfigError as error:
        raise ConfigError(f"{ready.where}: {error}") from None


def _print_changes(setup: Setup) -> None:
    """These are no failures: extra rules are there to change what the others do."""
    if changed := [ready.case for ready in cases_under(setup) if not passed(_judge(ready))]:
        print(f"The extra rules change the outcome of {plural(len(changed), 'case')} of the rules under them:")
        for case in changed:
            print(one_line(f"  {case.rule}: {case.name}" if case.rule else f"  {case.name}"))


def _untested(cases: list[ReadyCase], setups: list[Setup]) -> list[str]:
    """A case of a shipped rule does not count for that rule as the extra rules have changed it."""
    tested = [
        rule.spec
        for ready in cases
        for rule in ready.setup.rules
        if rule.spec.name in (ready.case.rule, *(each.rule for each in ready.case.expect))
    ]
    own = (rule.spec for setup in {id(each): each for each in setups}.values() for rule in setup.own_rules)
    return list(dict.fromkeys(spec.name for spec in own if spec not in tested))


def _side_by_side(pair: Pair) -> list[str]:
    about = subject_of(pair)
    return [" " if all(pair) else "!", _exactly(about.at), about.node, about.rule, *map(_in_words, pair)]


def _in_words(outcome: Outcome | None) -> str:
    return "" if outcome is None else f"{outcome.action}: {outcome.detail}" if outcome.detail else outcome.action


def _exactly(seconds: float) -> str:
    """Every unit, so that the time can be copied into the case."""
    rest, parts = round(seconds * 1000), []
    for unit, size in (("d", 86_400_000), ("h", 3_600_000), ("m", 60_000), ("s", 1000), ("ms", 1)):
        count, rest = divmod(rest, size)
        parts.append(f"{count}{unit}" if count else "")
    return "".join(parts) or "0s"
