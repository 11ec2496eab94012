"""The command line. Only the command that was asked for is imported, which keeps an agent small and a start quick."""

import sys
from collections.abc import Callable
from importlib import import_module
from typing import Annotated

import typer

from gpu_watchdog.bus.port import BusError
from gpu_watchdog.cli.options import Verdict
from gpu_watchdog.config.problems import ConfigError
from gpu_watchdog.logs import configure_logging

# Under the headings of the help: each command, and the module that has a function or a group of that name.
_COMMANDS = {
    "Watch": {"demo": "web", "run": "daemons", "agent": "daemons", "engine": "daemons"},
    "Ask": {"gpus": "gpus", "wait": "gpus"}
    | {name: name for name in ("status", "events", "explain", "report", "check", "selftest", "web")},
    "Operate": {name: name for name in ("doctor", "drill", "pause", "rejoin", "remediate", "rules")}
    | dict.fromkeys(("release", "hold", "forget", "silence"), "operate")
    | {"nats-config": "nats_config", "slurm-hook": "slurm_hook"},
}


def build_app(only: str | None = None) -> typer.Typer:
    help_options = {"help_option_names": ["-h", "--help"]}
    app = typer.Typer(
        no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, context_settings=help_options
    )
    app.callback()(_options)
    for panel, commands in _COMMANDS.items():
        for name in (name for name in commands if only in (None, name)):
            command = getattr(import_module(f"gpu_watchdog.cli.{commands[name]}"), name.replace("-", "_"))
            if isinstance(command, typer.Typer):
                app.add_typer(command, name=name, rich_help_panel=panel)
            else:
                app.command(name, rich_help_panel=panel)(command)
    return app


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(version("gpu-health-watchdog"))
        raise typer.Exit


def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Watch GPUs, take faulty nodes out of service, and notify people. Start with `gpu-watchdog demo`."""


def run(on_loaded: Callable[[str | None], None]) -> None:
    """`on_loaded` is given the command's name, between its imports and its start."""
    configure_logging()
    asked = next((word for word in sys.argv[1:] if any(word in each for each in _COMMANDS.values())), None)
    try:
        try:
            app = build_app(asked if [asked] == sys.argv[1:2] else None)
            on_loaded(asked)
            app()
        except ExceptionGroup as group:
            # Not `except*`: on Debian 12's Python, 3.11.2, what is raised there is put in a group again.
            if group.split((ConfigError, BusError))[1]:
                raise
            raise _first(group) from None
    except (ConfigError, BusError) as error:
        print(error, file=sys.stderr)
        sys.exit(2 if isinstance(error, ConfigError) else 1)
    except SystemExit as end:
        # The parser ends a mistake in usage with 2, which from these two would drain a node.
        if asked not in ("check", "selftest") or not end.code or isinstance(end, Verdict):
            raise
        print(f"GPU UNKNOWN: the {asked} was interrupted or wrongly called; see gpu-watchdog {asked} --help")
        sys.exit(3)


def _first(error: BaseException) -> BaseException:
    return _first(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error
