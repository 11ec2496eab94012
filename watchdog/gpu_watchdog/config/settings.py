"""The whole configuration: defaults, overridden by one YAML file, overridden by the environment."""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import reduce
from pathlib import Path
from typing import Any, cast

from pydantic import Field, ValidationError

from gpu_watchdog.config.agent import AgentSettings
from gpu_watchdog.config.bus import BusSettings
from gpu_watchdog.config.document import Document, Place, explain
from gpu_watchdog.config.engine import EngineSettings
from gpu_watchdog.config.problems import ConfigError
from gpu_watchdog.config.section import Section
from gpu_watchdog.config.servers import MetricsSettings, WebSettings

ENV_PREFIX = "GPU_WATCHDOG_"


def _default_state_dir() -> Path:
    """The service's folder if this user may make or read it; else their own, so that `run` needs no root."""
    system = Path("/var/lib/gpu-watchdog")
    if os.geteuid() == 0 or system.exists():
        return system
    return Path(os.environ.get("XDG_STATE_HOME") or Path("~/.local/state").expanduser()) / "gpu-watchdog"


class Settings(Section):
    state_dir: Path = Field(default_factory=_default_state_dir)
    bus: BusSettings = BusSettings()
    agent: AgentSettings = Field(default_factory=AgentSettings)
    engine: EngineSettings = EngineSettings()
    web: WebSettings = WebSettings()
    metrics: MetricsSettings = MetricsSettings()


def load_settings(path: Path | None) -> Settings:
    document = Document(path) if path else None
    given = {} if document is None or document.data is None else document.data
    if not isinstance(given, dict):
        raise ConfigError(f"{path}:1: the file must be a mapping of keys to values")
    try:
        return Settings.model_validate(reduce(_merged, _overrides(), given))
    except ValidationError as error:
        problems = map(explain, error.errors())
        raise ConfigError(*(f"{_origin(place, document)}: {problem}" for place, problem in problems)) from None


def settings_for_url(url: str) -> Settings:
    """The environment's settings, on the bus at `url`. A login in the URL replaces theirs. No error shows the URL."""
    settings = load_settings(None)
    login = {"user", "password", "password_file", "token", "token_file", "credentials_file"} if "@" in url else ()
    try:
        urls = BusSettings.model_validate({"url": url}).url
    except ValidationError as error:
        raise ConfigError(f"the bus's URL: {explain(error.errors()[0])[1]}") from None
    return settings.model_copy(update={"bus": settings.bus.model_copy(update={"url": urls, **dict.fromkeys(login)})})


def _overrides() -> Iterator[Any]:
    """`GPU_WATCHDOG_BUS__URL=x` is `{bus: {url: x}}`. A whole section comes before its keys.

    The keys of one that is no mapping are left out. They would replace it, and so hide the mistake.
    """
    plain: tuple[str, ...] = ()
    for name, value in sorted((name.upper(), value) for name, value in os.environ.items()):
        keys = name.removeprefix(ENV_PREFIX).lower().split("__")
        if value and name.startswith(ENV_PREFIX) and keys[0] in Settings.model_fields and not name.startswith(plain):
            if not isinstance(_merged(None, value), dict):
                plain += (f"{name}__",)
            yield reduce(lambda inner, key: {key: inner}, reversed(keys), cast(Any, value))


def _merged(base: Any, override: Any) -> Any:
    if isinstance(override, str) and override.lstrip().startswith(("[", "{")):
        with suppress(ValueError):
            override = json.loads(override)
    if not isinstance(override, dict):
        return override
    merged = dict(base) if isinstance(base, dict) else {}
    # Variables' names arrive in lower case, and a receiver's name in the file need not be.
    spelling = {key.lower(): key for key in merged}
    for key, value in override.items():
        key = spelling.get(key, key)
        merged[key] = _merged(merged.get(key), value)
    return merged


def _origin(place: Place, document: Document | None) -> str:
    steps = [str(step).upper() for step in place]
    for name in os.environ:
        parts = name.upper().removeprefix(ENV_PREFIX).split("__")
        if name.upper().startswith(ENV_PREFIX) and parts == [step for step in steps if step in parts]:
            return name
    return document.where(place) if document else "environment"
