"""`when`: a CEL expression over an event's data."""

import re
from collections.abc import Mapping, Sequence
from functools import cache
from itertools import pairwise
from typing import Any

from cel_expr_python import cel

from gpu_watchdog.config.problems import unknown
from gpu_watchdog.rules.fields import fields_of

_FUNCTIONS = ("contains", "startsWith", "endsWith", "matches", "size", "has", "exists", "all", "int", "string", "split")
# Not CEL's whole extension for strings, whose `replace` and `format` can make a text of any length.
_SPLIT = cel.FunctionDecl(
    "split",
    [cel.Overload("split", cel.Type.List(cel.Type.STRING), [cel.Type.STRING] * 2, is_member=True, impl=str.split)],
)
_TYPES = {
    "text": cel.Type.STRING,
    "flag": cel.Type.BOOL,
    "map": cel.Type.Map(cel.Type.STRING, cel.Type.DYN),
    "list": cel.Type.List(cel.Type.DYN),
    # Numbers too: declared as integers, `celsius > 85.5` would not compile.
    "other": cel.Type.DYN,
}
_QUOTED = r"""["']([^"']*)["']"""
_TOKEN = re.compile(
    r"""//[^\n]*"""
    r"""|[bB]?[rR](?P<raw>"{3}|'{3}|"|').*?(?P=raw)"""
    r"""|(?P<quote>"{3}|'{3}|"|')(?:\\.|[^\\])*?(?P=quote)"""
    r"""|\w+|\S""",
    re.DOTALL,
)
_LOOPS = ("all", "exists", "exists_one", "filter", "map")


class EvaluationError(Exception):
    """An expression or a message failed on one event."""


class Expression:
    def __init__(self, source: str, event_type: str) -> None:
        """Raises ValueError for a mistake."""
        checking, running = _environments(event_type)
        try:
            # `has()` misbehaves on a dotted declaration, so the check looks only at the name inside it.
            checked = checking.compile(re.sub(r"\bhas\(\s*([\w.]+)\s*\)", r"(\1 == \1)", source))
            self._program = running.compile(source)
        except RuntimeError as error:
            raise ValueError(_explain(str(error), source, event_type)) from None
        if checked.return_type() not in (cel.Type.BOOL, cel.Type.DYN) or _is_bare_number(source, event_type):
            raise ValueError(f'`when` must be true or false, and "{source}" is not; compare it with something')
        _check_loops(source)
        self.loops = not set(_LOOPS).isdisjoint(tokens_of(source))
        _check_constants(source, event_type)

    def holds(self, data: Mapping[str, Any]) -> bool:
        if not isinstance(result := _value(self._program, data), bool):
            raise EvaluationError(f"`when` gave neither true nor false: {result}")
        return result

    def may_hold(self, data: Mapping[str, Any]) -> bool:
        """False only if it is false whatever the fields that `data` leaves out are."""
        return _value(self._program, data) is not False


class Sieve:
    """Several checked expressions as one, since starting an evaluation costs as much as ten of them."""

    def __init__(self, sources: Sequence[str], event_type: str) -> None:
        self._all = range(len(sources))
        words = {token for source in sources for token in tokens_of(source)}
        self._fields = words & {name.partition(".")[0] for name in fields_of(event_type)}
        # A source may end in a comment.
        bits = [f"(({source}\n) ? {1 << number} : 0)" for number, source in enumerate(sources)]
        try:
            self._program = _environments(event_type)[1].compile(_sum_of(bits))
        except RuntimeError:  # Together they are nested too deeply.
            self._program = _environments(event_type)[1].compile("null")

    def passing(self, data: Mapping[str, Any]) -> Sequence[int]:
        """The numbers of those that are true. If any fails, all of them."""
        # CEL takes time for each field that it is given.
        bits = _value(self._program, {name: data[name] for name in self._fields if name in data})
        if not isinstance(bits, int):
            return self._all
        return [number for number in self._all if bits >> number & 1] if bits else ()


def _sum_of(terms: Sequence[str]) -> str:
    """Balanced, since CEL limits an expression's depth."""
    half = len(terms) // 2
    return f"({_sum_of(terms[:half])} + {_sum_of(terms[half:])})" if half else terms[0]


def _value(program: cel.Expression, data: Mapping[str, Any]) -> object:
    """For a failure, its text."""
    try:
        return program.eval(data=data).value()
    except RuntimeError as error:
        return str(error)


@cache
def _environments(event_type: str) -> tuple[cel.Env, cel.Env]:
    """One that declares `gpu.sku`, so that a misspelt field does not compile; one that takes the data as it comes."""
    fields = fields_of(event_type)
    return (
        cel.NewEnv(variables={name: _TYPES[field.kind] for name, field in fields.items()}, functions=[_SPLIT]),
        cel.NewEnv(variables={name.partition(".")[0]: cel.Type.DYN for name in fields}, functions=[_SPLIT]),
    )


def _is_bare_number(source: str, event_type: str) -> bool:
    field = fields_of(event_type).get(source.strip())
    return field is not None and field.kind == "other"


def tokens_of(source: str) -> list[str]:
    return [token[0] for token in _TOKEN.finditer(source) if not token[0].startswith("//")]


def _check_loops(source: str) -> None:
    """CEL counts a loop's turns but not its values' size, which each `map` or inner loop could double."""
    callers: list[str] = []
    for before, token in pairwise(["", *tokens_of(source)]):
        if token == "(":
            if before == "map" or (before in _LOOPS and any(caller in _LOOPS for caller in callers)):
                raise ValueError("`when` can use exists, exists_one, all and filter, but no map or loop inside a loop")
            callers.append(before)
        elif token == ")":
            del callers[-1:]


def _check_constants(source: str, event_type: str) -> None:
    """`level == "Critical"` compiles, and would never match."""
    for name, field in fields_of(event_type).items():
        if field.choices:
            compared = rf"(?<![\w.]){re.escape(name)}\s*(?:[!=]=\s*({_QUOTED})|in\s*(\[[^]]*]))"
            for found in re.finditer(compared, source):
                for value in re.findall(_QUOTED, found[1] or found[3]):
                    if value not in field.choices:
                        raise ValueError(unknown(name, value, field.choices, " in `when`"))
    tokens = tokens_of(source)
    for name, opening, pattern, closing in zip(tokens, tokens[1:], tokens[2:], tokens[3:], strict=False):
        if (name, opening, closing) == ("matches", "(", ")") and re.match("[rR]?[\"']", pattern):
            result = cel.NewEnv().compile(f'"".matches({pattern})').eval().value()
            if not isinstance(result, bool):
                raise ValueError(f"in `when`: {str(result).partition(': ')[2]}")


def _explain(error: str, source: str, event_type: str) -> str:
    fields = fields_of(event_type)
    if found := re.search(r"undeclared reference to '([^']*)'", error):
        word = found[1]
        if re.search(rf"{re.escape(word)}\s*\(", source):
            return unknown("function", word, _FUNCTIONS, " in `when`")
        if any(word in field.choices for field in fields.values()):
            return f'unknown field "{word}" in `when`; did you mean the text "{word}", in quotes?'
        return unknown("field", word, fields, " in `when`")
    if found := re.search(r"overload for '_?@?(.*?)_?' applied to '(.*)'", error):
        return f'"{found[1]}" in `when` does not work on {found[2]}'
    bare = re.sub(_QUOTED, "", source)
    for wrong, right in (("and", "&&"), ("or", "||"), ("not", "!"), ("=", "==")):
        if re.search(r"(?<![=!<>])=(?!=)" if wrong == "=" else rf"(?i)\b{wrong}\b", bare):
            return f'"{wrong}" in `when` is not CEL; did you mean "{right}"?'
    detail = re.sub(r".*<input>:-?\d+:-?\d+: ", "", error.splitlines()[0])
    return f'cannot read `when` "{source[:100]}": {detail}'
