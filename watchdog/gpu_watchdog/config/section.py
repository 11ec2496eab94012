"""The base class of every mapping in a configuration or rule file, and helpers to validate one."""

from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import BeforeValidator, ConfigDict, GetJsonSchemaHandler, SecretStr, model_validator
from pydantic_core import PydanticCustomError, PydanticKnownError, core_schema

from gpu_watchdog.config.problems import ConfigError, unknown
from gpu_watchdog.model.base import Model

MAX_FILE_BYTES = 256 * 1024
T = TypeVar("T")


def as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


OneOrMore = Annotated[list[T], BeforeValidator(as_list)]


def mistake(problem: str, *at: str | int) -> PydanticCustomError:
    """An error to raise in a validator. `at` leads from the value being validated to the line to blame."""
    return PydanticCustomError("mistake", "{problem}", {"problem": problem, "at": at})


class Section(Model):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True, hide_input_in_errors=True)
    switches: ClassVar[dict[str, str]] = {}
    """The keys that turn something on, each with an example. One left blank reads as if it were on, and is refused."""

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        keys = [field.alias or name for name, field in cls.model_fields.items()]
        for key in given:
            if key not in keys:
                raise mistake(unknown("key", key, keys), key)
            if given[key] is None and key in cls.switches:
                raise mistake(
                    f'"{key}" has no value; remove it, or to turn it on write {key}: {cls.switches[key]}', key
                )
        # A key with nothing after it, such as a section whose lines are all commented out, counts as unset.
        return {key: value for key, value in given.items() if value is not None}

    def has_secret(self, name: str) -> bool:
        return getattr(self, name) is not None or getattr(self, f"{name}_file") is not None

    def secret(self, name: str) -> str | None:
        """The secret in `name`, or in the file `<name>_file`.

        Files are read on use, so that an agent can share a configuration that names the engine's secrets.
        """
        value: SecretStr | None = getattr(self, name)
        path: Path | None = getattr(self, f"{name}_file")
        if value is not None or path is None:
            return value.get_secret_value() if value else None
        if secret := read_text(path).strip():
            return secret
        raise ConfigError(f"{path}: the file for {name}_file is empty")


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
        if len(content) > MAX_FILE_BYTES:
            raise ConfigError(f"{path}: larger than the limit of {MAX_FILE_BYTES // 1024} KiB")
        return content.decode("utf-8-sig")
    except OSError as error:
        raise ConfigError(f"{path}: cannot be read: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{path}: not UTF-8 text; save it as UTF-8") from None


class ByKind:
    """Marks a section whose `kind` names the module that has its `Settings`. Only that module is imported."""

    def __init__(self, package: str, kinds: tuple[str, ...], adapt: Callable[[Any], Any] = lambda model: model) -> None:
        self._package, self._kinds, self._adapt = package, kinds, adapt

    def __get_pydantic_core_schema__(self, source: Any, handler: object) -> core_schema.CoreSchema:
        return core_schema.no_info_plain_validator_function(
            lambda given: given if isinstance(given, source) else self._validate(given)
        )

    def __get_pydantic_json_schema__(self, schema: object, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        return {"oneOf": [handler(self._model(kind).__pydantic_core_schema__) for kind in self._kinds]}

    def _validate(self, given: Any) -> Any:
        if not isinstance(given, dict):
            raise PydanticKnownError("dict_type")
        if "kind" not in given:
            raise ValueError('the key "kind" is missing')
        if given["kind"] not in self._kinds:
            raise mistake(unknown("kind", given["kind"], self._kinds), "kind")
        return self._adapt(self._model(given["kind"])).model_validate(given)

    def _model(self, kind: str) -> Any:
        return import_module(f"gpu_watchdog.{self._package}.{kind}").Settings
