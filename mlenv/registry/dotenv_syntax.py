"""What the lines of a `.env` file say, or were meant to say."""

from __future__ import annotations

import io
import os
import re
from collections import ChainMap
from collections.abc import Iterator, Mapping
from typing import Final, NamedTuple

from mlenv.core.fields import Field, T
from mlenv.core.values import Value
from mlenv.errors import ConfigError

SIZE_LIMIT = 1 << 20
OPT_OUT = "or set MLENV_DOTENV to another file (empty for none)"
_MOST_BLANKS = 1000  # python-dotenv's time grows with the square of a run's length

_REFERENCE = r"\$\{([^${}:]*)(?::-([^}]*))?\}"
_ONLY_A_COMMENT = r"[^=]*=[^\S\n]+#"  # which python-dotenv before 1.2.4 takes for the value
_BROKEN = r"(?:export\s+)?(\w+)(?:\s*[=:]\s*|\s+(?=[^#\s]))(.*)"
_WORD = r"""(?:"[^"]*"|'[^']*'|[^\s;])+"""
# How shells, Dockerfiles and YAML lists begin an assignment.
_KEYWORD = r"(?i)@?set|setx|setenv|export|env|declare|typeset|readonly|local|&&|-\w*"
_ASSIGNMENT = r"""(?i)["']?(?P<powershell>\$\{?env:)?(?P<key>\w+)\}?(?P<equals>=|$)"""


class Entry:
    """A key's text. A broken one stands on a line that does not parse, and raises when read."""

    def __init__(self, key: str, text: str, source: str, *, is_broken: bool = False) -> None:
        self.key: Final = key
        self.text: Final = text
        self.source: Final = source
        self.is_broken: Final = is_broken

    def value(self, field: Field[T]) -> Value[T]:
        def parse(text: str) -> T:
            if self.is_broken:
                raise ValueError(f"is on a line that does not parse. Write it as {self.key}=value")
            if "\0" in text:
                raise ValueError("holds a NUL character, which no variable can. Remove it")
            return field.parse(text)

        return Value(field, self.key, self.text.strip(), self.source, parse)


class Contents(NamedTuple):
    entries: list[Entry]  # in the file's order
    missed: list[tuple[str, str]]  # a key that a line means to set but does not, and its source


def parse(text: str, name: str, *, override: bool) -> Contents:
    """With `override`, a reference prefers the file's own keys to the environment's."""
    if any(len(run) > _MOST_BLANKS for run in re.findall(r"[^\S\n]{16,}", text)):
        raise ConfigError(f"{name} has over {_MOST_BLANKS} blanks in a row. Trim them, {OPT_OUT}.")
    texts: dict[str, str] = {}
    scope = ChainMap(texts, os.environ) if override else ChainMap(os.environ, texts)
    contents, room = Contents([], []), SIZE_LIMIT
    for line, first_line, key, value in _statements(text):
        source, reached = f"{name}:{line}" if line else name, None
        if key is not None and value is not None:
            parts = list(_expanded(value, scope))
            room -= sum(map(len, parts))
            if room < 0:
                problem = "brings the expanded values to over 1 MiB in all"
                raise ConfigError(f"{source} {problem}. Shorten them, {OPT_OUT}.")
            reached, texts[key] = key, "".join(parts)
            contents.entries.append(Entry(key, texts[key], source))
        elif broken := re.fullmatch(_BROKEN, first_line):
            reached = broken[1]
            contents.entries.append(Entry(reached, broken[2] or first_line, source, is_broken=True))
        contents.missed.extend((k, source) for k in _keys_meant(first_line) if k != reached)
    return contents


class _Statement(NamedTuple):
    line: int | None
    first_line: str
    key: str | None
    value: str | None


def _statements(text: str, first_line: int = 1) -> Iterator[_Statement]:
    """The one use of python-dotenv's parser, which is not public but alone tells the lines."""
    try:
        from dotenv.parser import parse_stream
    except ImportError:
        from dotenv import dotenv_values

        values = dotenv_values(stream=io.StringIO(text), interpolate=False)
        yield from (_Statement(None, "", key, value) for key, value in values.items())
        return

    for binding in parse_stream(io.StringIO(text)):
        statement = binding.original.string.lstrip()
        blank_lines = binding.original.string.removesuffix(statement).count("\n")
        line = first_line + binding.original.line - 1 + blank_lines
        first, _, rest = statement.partition("\n")
        value = "" if binding.value and re.match(_ONLY_A_COMMENT, first) else binding.value
        yield _Statement(line, first.rstrip(), binding.key, value)
        if binding.error and rest:
            yield from _statements(rest, line + 1)  # an unclosed quote ran over these lines


def _expanded(value: str, scope: Mapping[str, str]) -> Iterator[str]:
    """Expand `${A}` and `${A:-b}` as python-dotenv does, but in linear time."""
    position = 0
    for reference in re.finditer(_REFERENCE, value[: value.rfind("}") + 1]):
        yield value[position : reference.start()]
        yield scope.get(reference[1], reference[2] or "")
        position = reference.end()
    yield value[position:]


def _keys_meant(line: str) -> Iterator[str]:
    """Yield the keys that the line would set in some shell."""
    words, after_command = re.findall(_WORD, line), False
    for position, word in enumerate(words, 1):
        if re.fullmatch(_KEYWORD, word):
            after_command = after_command or word not in ("export", "-", "&&")
            continue
        match = re.match(_ASSIGNMENT, word)
        if match and match["equals"]:
            yield match["key"]
            continue
        if match and (after_command or match["powershell"]) and position < len(words):
            yield match["key"]  # as in `setenv KEY value`
        return
