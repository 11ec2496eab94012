"""The whole configuration: defaults, overridden by one YAML file, overridden by the environment."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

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


_SECTIONS = Settings.model_fields.keys() - {"state_dir"}


def load_settings(path: Path | None) -> Settings:
    document = Document(path) if path else None
    given = {} if document is None or document.data is None else document.data
    if not isinstance(given, dict):
        raise ConfigError(f"{path}:1: the file must be a mapping of keys to values")
    try:
        return Settings.model_validate(_merged(given, _overrides()))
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


class _Variable(NamedTuple):
    name: str
    value: Any


def _variables() -> dict[tuple[str, ...], _Variable]:
    """The environment's variables that count, by their keys: `GPU_WATCHDOG_BUS__URL` has `("bus", "url")`.

    One variable hides those for the keys below it, unless it is a whole section as a JSON object. So a mistyped
    section is refused, and not replaced. A section that is `null` changes nothing.
    """
    found: dict[tuple[str, ...], _Variable] = {}
    for name, value in os.environ.items():
        if not (value and name.upper().startswith(ENV_PREFIX)):
            continue
        keys = tuple(name[len(ENV_PREFIX) :].lower().split("__"))
        if keys == ("state_dir",) or keys[0] in _SECTIONS:
            found[keys] = _Variable(name, value)
            if len(keys) == 1 and keys[0] in _SECTIONS:
                with suppress(ValueError):
                    found[keys] = _Variable(name, json.loads(value))
    hiding = {keys for keys, variable in found.items() if not isinstance(variable.value, dict)}
    return {
        keys: variable
        for keys, variable in found.items()
        if variable.value is not None and not any(keys[:length] in hiding for length in range(len(keys)))
    }


def _overrides() -> dict[str, Any]:
    """The variables as one mapping. A key's variable replaces what its section's has for that key."""
    overrides: dict[str, Any] = {}
    for (*parents, key), variable in sorted(_variables().items(), key=lambda item: len(item[0]) > 1):
        mapping = overrides
        for parent in parents:
            if not isinstance(mapping.get(parent), dict):
                mapping[parent] = {}
            mapping = mapping[parent]
        mapping[key] = variable.value
    return overrides


def _merged(base: Any, override: Any) -> Any:
    if isinstance(override, str) and override.startswith(("[", "{")):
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
    steps = [str(step).lower() for step in place]
    for keys, variable in _variables().items():
        if list(keys) == [step for step in steps if step in keys]:
            return variable.name
    return document.where(place) if document else "environment"
